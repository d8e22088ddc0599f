"""The best validation scores so far, and which way each metric is better."""

import json
from pathlib import Path
from typing import Any

from mat_arch.errors import InputError
from mat_arch.metrics.scores import better_direction
from mat_arch.weights.checkpoints import read_file

BEST_KEY = "best"  # The entry of net_g_best.pth that says how it was chosen.


class BestScores:
    """`records` is BasicSR's `best_metric_results`: the best `val` and its `iter`, by dataset and metric."""

    def __init__(self, opt: dict[str, Any]) -> None:
        self.metrics = (opt.get("val") or {}).get("metrics") or {}
        self.records: dict[str, Any] = {}
        keys = "name", "dataroot_gt", "dataroot_lq", "scored_images", "degradation", "color"
        datasets = [each for each in opt["datasets"].values() if each["phase"] != "train"]
        settings = [[[each.get(key) for key in keys] for each in datasets], self.metrics]
        self._settings = json.dumps([*settings, bool((opt.get("val") or {}).get("self_ensemble"))], sort_keys=True)

    def update(self, dataset: str, scores: dict[str, float], iteration: int) -> bool:
        """Record each of `scores` that is at least as good as the best so far. Return whether the first one is."""
        earlier, self.records[dataset] = self.records.get(dataset, {}), {}
        for name, score in scores.items():
            better, best = better_direction(self.metrics[name]) or "higher", earlier.get(name)
            if best is None or (score >= best["val"] if better == "higher" else score <= best["val"]):
                best = {"better": better, "val": score, "iter": iteration}
            self.records[dataset][name] = best
        first = next(iter(scores))
        return self.records[dataset][first] is not earlier.get(first)

    def to_json(self) -> str:
        return json.dumps({"settings": self._settings, "records": self.records})

    def resume(self, records: dict[str, Any], file: Path, rank: int) -> None:
        """Continue from a state's `records`, unless `file`, which is net_g_best.pth, shows them to be out of date.

        If the validation data or metrics have changed, scores cannot be compared, and that file gets another name.
        """
        try:
            stored = json.loads(read_file(file).get(BEST_KEY, "null"))
        except InputError:  # A run that branches off has no such file yet.
            return
        if stored is None:
            self.records = records
        elif stored["settings"] == self._settings:  # The file may be newer than the state.
            self.records = records | dict(list(stored["records"].items())[:1])
        elif rank == 0:
            file.rename(file.with_stem(f"{file.stem}_before_{len(list(file.parent.glob(f'{file.stem}*')))}"))
