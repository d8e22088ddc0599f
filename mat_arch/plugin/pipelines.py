"""BasicSR's two pipelines, called with our parts in place of those that lose a run or mislead."""

import logging
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import yaml
from basicsr.utils import get_root_logger, set_random_seed
from basicsr.utils.logger import initialized_logger

from mat_arch.data.hold_out import HELD_OUT
from mat_arch.data.preflight import check_datasets
from mat_arch.errors import InputError
from mat_arch.files import atomic_write
from mat_arch.models.choice import build_model, uses_our_model
from mat_arch.models.scores import score_table, write_scores
from mat_arch.models.weights import fitted_weights
from mat_arch.plugin.launch import from_first_rank, launched
from mat_arch.plugin.option_files import Options
from mat_arch.plugin.options import checked_options, for_basicsr
from mat_arch.plugin.runs import claimed
from mat_arch.plugin.training import Training


def train(arguments: Namespace) -> None:
    """Check everything, then run `basicsr.train.train_pipeline` under the working directory."""
    resolved, net = checked_options(arguments, is_train=True)
    opt = for_basicsr(resolved, is_train=True) | {"auto_resume": arguments.auto_resume}
    notes = check_datasets(opt)
    with launched(opt, arguments.launcher), ExitStack() as cleanup:
        root = Path(opt["path"]["experiments_root"])
        if opt["rank"] == 0:
            cleanup.enter_context(claimed(root))
        run = Training(opt, net, notes, cleanup)
        resolved["manual_seed"] = opt["manual_seed"]
        if uses_our_model(opt):
            resolved["train"]["effective_batch"] = run.plan.batch
        set_random_seed(opt["manual_seed"] + opt["rank"])
        for folder in ("models", "training_states") if run.state else ():  # The state may be another run's.
            Path(opt["path"][folder]).mkdir(parents=True, exist_ok=True)

        def open_board(_: Options) -> Any:
            board = run.progress.open_board()
            return board and cleanup.enter_context(board)

        with _pipeline(
            "train",
            notes,
            parse_options=lambda *_, **__: (opt, arguments),
            load_resume_state=lambda _: run.state,
            copy_opt_file=lambda *_: _save_options(resolved, root, opt["rank"]),
            init_tb_loggers=open_board,
            create_train_val_dataloader=run.loaders,
            build_model=run.build_model,
            MessageLogger=lambda *_: run.progress,
        ) as pipeline:
            pipeline(str(Path.cwd()))
        if run.stop.number:  # In the last validation.
            sys.exit(128 + run.stop.number)
        if HELD_OUT in getattr(run.model, "scores", {}) and "pretrain_network_g" in resolved["path"]:
            start_paths = {"param_key_g": "params"} | resolved["path"]
            start = build_model(opt | {"is_train": False, "path": start_paths})
            start.validation(run._val_loaders[0], "start", None)
            if opt["rank"] == 0:
                print(score_table({"Before": start.scores[HELD_OUT], "After": run.model.scores[HELD_OUT]}))


def test(arguments: Namespace) -> str:
    """Check everything, run `basicsr.test.test_pipeline`, write each image's scores, and return the table of means."""
    resolved, net = checked_options(arguments, is_train=False)
    opt = for_basicsr(resolved, is_train=False)
    paths = opt["path"]
    if "pretrain_network_g" not in paths:
        raise InputError(
            f"{arguments.opt}: path.pretrain_network_g is missing, and an untrained network is not worth scoring. "
            "Add it, or --force_yml path:pretrain_network_g=WEIGHTS.pth"
        )
    weights = Path(paths["pretrain_network_g"])
    fitted, _ = fitted_weights(net, weights, paths.get("param_key_g"), paths["strict_load_g"], whole=True)
    paths["param_key_g"] = fitted.key  # BasicSR's own models would take `params`.
    notes = check_datasets(opt)
    set_random_seed(opt.setdefault("manual_seed", 0))
    root, models = Path(paths["results_root"]), []

    def build(opt: Options) -> Any:
        _save_options(resolved, root, opt["rank"])
        models.append(build_model(opt))
        return models[0]

    with launched(opt, arguments.launcher), ExitStack() as cleanup:
        if opt["rank"] == 0:
            cleanup.enter_context(claimed(root))
        with _pipeline("test", notes, parse_options=lambda *_, **__: (opt, arguments), build_model=build) as pipeline:
            pipeline(str(Path.cwd()))
    scores = getattr(models[0], "scores", None)
    if opt["rank"] or not scores or "metrics" not in opt["val"]:
        return ""
    in_order = {dataset["name"]: scores[dataset["name"]] for dataset in opt["datasets"].values()}
    write_scores(root / "scores.csv", in_order)
    return "\n".join([score_table(in_order), *notes, f"Each image's scores are in {root / 'scores.csv'}"])


@contextmanager
def _pipeline(command: str, notes: list[str], **parts: Any) -> Iterator[Any]:
    """BasicSR's pipeline for `command`, while `parts` replace the names that it looks up in its module."""
    module = import_module(f"basicsr.{command}")

    def make_exp_dirs(opt: Options) -> None:
        # BasicSR takes every key of `path` that it does not know for a folder to make.
        folders = ("experiments_root", "results_root", "models", "training_states")
        with redirect_stdout(sys.stderr):  # Standard output is for the table.
            before["make_exp_dirs"](opt | {"path": {key: opt["path"][key] for key in folders if key in opt["path"]}})
        from_first_rank(None)  # No rank may write into a folder that is about to be archived.

    def open_log(**options: Any) -> logging.Logger:
        initialized_logger.clear()  # Any earlier call, such as in a fork's constructor, would silence the log.
        logging.getLogger("basicsr").handlers.clear()
        logger = get_root_logger(**options)
        logger.addFilter(lambda record: "*only* supported by SRModel" not in str(record.msg))  # Ours is one.
        return logger

    def versions() -> str:
        return "\n".join([f"BasicSR {import_module('basicsr').__version__}, torch {torch.__version__}", *notes])

    parts |= {"make_exp_dirs": make_exp_dirs, "get_root_logger": open_log, "get_env_info": versions}
    before = {name: getattr(module, name) for name in parts}
    vars(module).update(parts)
    try:
        yield getattr(module, f"{command}_pipeline")
    finally:
        vars(module).update(before)


def _save_options(resolved: Options, root: Path, rank: int) -> None:
    if rank == 0:
        command = " ".join(shlex.join(sys.argv[1:]).splitlines())
        text = f"# Resolved from: {command}\n" + yaml.safe_dump(resolved, allow_unicode=True, sort_keys=False)
        with atomic_write(root / "options.yml") as file:
            file.write(text.encode(errors="replace"))
