"""Checks of every paired dataset in the options, before a run creates anything."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from mat_arch.data.hold_out import HELD_OUT, HELD_OUT_KEY, MIN_SOURCES
from mat_arch.data.layout import prepare_command
from mat_arch.data.pairs import Pairs
from mat_arch.data.stores import INDEX
from mat_arch.errors import InputError

PAIRED_TYPES = ("PairedImageDataset", "MATPairedDataset")
DEGRADED_TYPE = "MATDegradedDataset"
_ROOTS = ("dataroot_gt", "dataroot_lq")


def check_datasets(opt: dict[str, Any]) -> list[str]:
    """Raise InputError for data that would fail or mislead later, and drop absent benchmarks from `opt`.

    Returns lines for the log. Datasets of other types are left alone.
    """
    datasets = opt["datasets"]
    paired = {
        key: {"phase": key.split("_")[0], "scale": opt.get("scale"), "name": key} | dataset
        for key, dataset in datasets.items()
        if dataset.get("type") in (*PAIRED_TYPES, DEGRADED_TYPE)
    }
    for key, dataset in paired.items():
        _check_keys(key, dataset)

    benchmarks = [key for key in datasets if key.split("_")[0] != "train"]
    absent = [key for key in benchmarks if key in paired and not any(root.exists() for root in _roots(paired[key]))]
    skipped = {key: paired.pop(key) for key in absent} if absent != benchmarks else {}
    if lacks := [lack for key, dataset in paired.items() if (lack := _lack(key, dataset))]:
        enough = ["One benchmark is enough: the others are then skipped."] if len(absent) > 1 and not skipped else []
        help_ = "HR_DIR is a folder of the set's HR images. docs/data.md says where to get them."
        raise InputError("\n".join(["data is missing.", *lacks, help_, *enough]))

    notes = [note for dataset in paired.values() for note in _check_images(dataset)]
    if (train := datasets.get("train", {})).get("hold_out") and "train" in paired and Pairs(paired["train"]).held_out:
        opt["datasets"] = datasets = {
            "train": train,
            HELD_OUT_KEY: train | {"name": HELD_OUT, "phase": "val"},
        } | datasets
    for key in skipped:
        del datasets[key]
    return (
        notes
        + [f"Skipping {each['name']}: {each['dataroot_gt']} does not exist." for each in skipped.values()]
        + [
            f"Reading {each['name']} from its files, without memcached."
            for each in paired.values()
            if (each.get("io_backend") or {}).get("type") == "memcached"
        ]
    )


def _roots(dataset: dict[str, Any]) -> list[Path]:
    return [Path(dataset[key]) for key in _ROOTS if dataset.get(key)]


def _check_keys(key: str, dataset: dict[str, Any]) -> None:
    training = dataset["phase"] == "train"
    roots = _ROOTS[:1] if dataset["type"] == DEGRADED_TYPE else _ROOTS
    for needed in (*roots, "scale", *(("gt_size", "use_hflip", "use_rot") if training else ())):
        if dataset.get(needed) is None:
            raise InputError(f"datasets.{key} has no `{needed}`. Add it to the option file.")
    size, scale = dataset.get("gt_size"), dataset["scale"]
    if training and (not isinstance(size, int) or size < 1 or size % scale):
        raise InputError(
            f"datasets.{key}.gt_size is {size!r}. Make it a multiple of the scale, {scale}, such as {64 * scale}."
        )
    if "{}" not in str(dataset.get("filename_tmpl") or "{}"):
        raise InputError(f"datasets.{key}.filename_tmpl needs `{{}}` for the HR image's name, as in '{{}}x{scale}'.")


def _lack(key: str, dataset: dict[str, Any]) -> str | None:
    """What is missing of a dataset, and how to make it."""
    for root in (roots := _roots(dataset)):
        if not root.is_dir():
            cause = "is not a folder" if root.exists() else "does not exist"
        elif (root / "data.mdb").exists() and not (root / INDEX).exists():
            cause = f"is unfinished (it has no {INDEX})"
        else:
            continue
        if command := prepare_command(roots, dataset["scale"]):
            return f"{dataset['name']}: {root} {cause}. Run\n    {command}"
        kind = "train" if dataset["phase"] == "train" else "benchmark"
        return (
            f"{dataset['name']}: {root} {cause}. Correct the paths in datasets.{key}, or point them at the output of\n"
            f"    python -m mat_arch.prepare {kind} HR_DIR OUT"
        )
    return None


def _check_images(dataset: dict[str, Any]) -> list[str]:
    """Benchmarks are small enough to decode. Of a training set, only pairs with doubtful headers are."""
    pairs, training, notes = Pairs(dataset), dataset["phase"] == "train", []
    doubtful = [index for index in range(len(pairs)) if not training or (pairs.lq and not pairs.looks_sound(index))]
    with ThreadPoolExecutor() as pool:
        for _ in pool.map(pairs.images if pairs.lq else pairs.gt_image, doubtful):
            pass
    if pairs.too_small:
        example = pairs.gt.path(min(pairs.too_small))
        notes.append(f"Skipping images that are too small for a patch: {len(pairs.too_small)}, such as {example}.")
    if dataset.get("hold_out") and not pairs.held_out:
        notes.append(f"{dataset['name']} has fewer than {MIN_SOURCES} images: training on all, with none held out.")
    return notes
