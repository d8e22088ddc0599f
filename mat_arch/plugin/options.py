"""From a command line to options that are checked and complete, before a run creates anything."""

import warnings
from argparse import Namespace
from copy import deepcopy
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

from basicsr.utils.registry import ARCH_REGISTRY, DATASET_REGISTRY, LOSS_REGISTRY, METRIC_REGISTRY, MODEL_REGISTRY
from torch import nn

from mat_arch.data.paired_dataset import KEYS, MATPairedDataset
from mat_arch.data.preflight import DEGRADED_TYPE, PAIRED_TYPES
from mat_arch.errors import InputError
from mat_arch.models.choice import uses_our_model
from mat_arch.models.interpolating import start_by_interpolating
from mat_arch.models.mat_model import MATModel
from mat_arch.models.optimizers import OPTIMIZERS, build_optimizers
from mat_arch.models.schedules import SCHEDULERS, build_scheduler
from mat_arch.plugin import schema
from mat_arch.plugin.components import built, check_component, component, keys_read_by
from mat_arch.plugin.option_files import Options, read_options
from mat_arch.plugin.schema import REQUIRED, checked, checked_section


def checked_options(arguments: Namespace, is_train: bool) -> tuple[Options, nn.Module]:
    """Options that are themselves a valid option file, and an untrained copy of their network."""
    opt = read_options(arguments.opt, arguments.force_yml)
    try:
        opt = _check_sections(opt, is_train)
        _check_datasets(opt, is_train)
        _check_metrics(opt)
        net = _check_network(opt)
        if is_train:
            _check_training(opt, net)
        elif "metrics" not in opt["val"] and not opt["val"]["save_img"]:
            raise InputError("a test would give neither scores nor images. Add val.metrics, or set val.save_img.")
    except InputError as error:
        raise InputError(f"{arguments.opt}: {error}") from None
    if arguments.debug:
        opt["name"] = opt["name"] if opt["name"].startswith("debug") else f"debug_{opt['name']}"
        opt["val"]["val_freq"] = 8
        opt["logger"] |= {"print_freq": 1, "save_checkpoint_freq": 8}
    return opt, net


def for_basicsr(opt: Options, is_train: bool) -> Options:
    """A copy with what BasicSR's `parse_options` adds to a file, but for the devices."""
    opt = deepcopy(opt) | {"is_train": is_train}
    for key, dataset in opt["datasets"].items():
        dataset |= {"phase": key.split("_")[0], "scale": opt["scale"]}
        for unused in ("prefetch_mode", "persistent_workers"):
            dataset.pop(unused, None)
    opt["val"].setdefault("suffix", None)  # BasicSR's own models expect the key.
    root = Path.cwd() / ("experiments" if is_train else "results") / opt["name"]
    folders = {"log": root, "visualization": root / "visualization"}
    if is_train:
        folders |= {"experiments_root": root, "models": root / "models", "training_states": root / "training_states"}
    else:
        folders["results_root"] = root
    opt["path"] |= {key: str(folder) for key, folder in folders.items()}
    return opt


def _check_sections(opt: Options, is_train: bool) -> Options:
    if opt.get("model_type") in (None, "SRModel"):
        opt["model_type"] = "MATModel"
    model = component("model_type", opt["model_type"], dict(iter(MODEL_REGISTRY)))
    others = None if model is MATModel else keys_read_by(model)
    opt = checked_section("", schema.TOP, opt, others)
    if is_train and "train" not in opt:
        raise InputError("has no `train` section. Give a file for training, such as those under options/train.")
    if not is_train:
        opt.pop("train", None)
    for name, keys in schema.SECTIONS.items():
        if is_train or name != "train":
            opt[name] = checked_section(f"{name}.", keys, opt.get(name, {}), others)
    wandb = checked_section("logger.wandb.", schema.WANDB, opt["logger"].get("wandb", {}))
    if is_train and "project" in wandb and not find_spec("wandb"):
        raise InputError("logger.wandb.project is set, but wandb is not installed. Run `pip install wandb`.")
    for name, key in [] if uses_our_model(opt) else schema.MODEL_KEYS:
        value, default = (opt.get(name, {}), schema.SECTIONS[name]) if name else (opt, schema.TOP)
        if value.get(key) not in (None, default[key].default) and key not in (others or ()):
            raise InputError(f"`{key}` has no effect on {opt['model_type']}. Remove it, or use SRModel.")
    return opt


def _check_datasets(opt: Options, is_train: bool) -> None:
    given, opt["datasets"] = opt["datasets"], {}
    for key, dataset in given.items():
        if dataset is None or (key == "train" and not is_train):
            continue
        if key != "train" and key.split("_")[0] not in (("val",) if is_train else ("val", "test")):
            rule = "train, val, val_1, val_2" if is_train else "test, test_1, test_2"
            raise InputError(f"datasets.{key} is not a known key. Call the datasets {rule} and so on.")
        where = f"datasets.{key}"
        dataset = checked(where, schema.SECTION, dataset)
        keys = (schema.TRAIN_DATASET if key == "train" else schema.DATASET) | {"name": schema.NAME(key)}
        if dataset.get("type") in (None, *PAIRED_TYPES):
            dataset["type"] = MATPairedDataset.__name__
            dataset = checked_section(f"{where}.", dict.fromkeys(KEYS, schema.ANY) | keys, dataset)
        elif dataset["type"] == DEGRADED_TYPE:
            keys |= {"degradation": schema.SECTION({})}
            dataset = checked_section(f"{where}.", dict.fromkeys(KEYS, schema.ANY) | keys, dataset)
            dataset["degradation"] = checked_section(
                f"{where}.degradation.", schema.DEGRADATION, dataset["degradation"]
            )
        else:
            others = keys_read_by(component(f"{where}.type", dataset["type"], dict(iter(DATASET_REGISTRY))))
            dataset = dataset | checked_section(f"{where}.", keys, dataset, others)  # It may expect its nulls.
        opt["datasets"][key] = dataset
    if not ("train" in opt["datasets"] if is_train else opt["datasets"]):
        raise InputError(f"datasets.{'train' if is_train else 'test_1'} is missing. Add it.")
    names = [dataset.get("name") for key, dataset in opt["datasets"].items() if key != "train"]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"two datasets are named {twice[0]}, so their results would mix. Rename one.")


def _check_metrics(opt: Options) -> None:
    metrics = {name: metric for name, metric in opt["val"].pop("metrics", {}).items() if metric is not None}
    for name, metric in metrics.items():
        where = f"val.metrics.{name}"
        check_component(where, checked(where, schema.SECTION, metric), dict(iter(METRIC_REGISTRY)), ("img", "img2"))
        checked(f"{where}.better", schema.one_of("higher", "lower"), metric.get("better"))
        if "crop_border" in metric:
            metric["crop_border"] = checked(f"{where}.crop_border", schema.whole(0), metric["crop_border"])
    if metrics:
        opt["val"]["metrics"] = metrics


def _keys(section: Options) -> Options:
    return {key: value for key, value in section.items() if key != "type"}


def _check_network(opt: Options) -> nn.Module:
    section, scale = opt["network_g"], opt["scale"]
    network = check_component("network_g", section, dict(iter(ARCH_REGISTRY)))
    ours = section["type"] in ("MAT", "MATVariant")
    if ours and section.get("upscale") is None:
        section["upscale"] = scale
    if section.get("upscale", scale) != scale:
        raise InputError(f"network_g.upscale is {section['upscale']!r}, but scale is {scale}. Make them equal.")
    net = built("network_g", lambda: network(**_keys(section)))
    if ours:
        section |= getattr(net, "config", {})
        for key, dataset in opt["datasets"].items():
            channels = 1 if dataset.get("color") == "y" else 3
            ends = section.get("num_in_ch", channels), section.get("num_out_ch", channels)
            if dataset["type"] == MATPairedDataset.__name__ and ends != (channels, channels):
                raise InputError(
                    f"datasets.{key} gives {channels}-channel images, but num_in_ch and num_out_ch are {ends}. "
                    "Make both 3, or make both 1 and give every dataset `color: y`."
                )
    if opt["val"]["self_ensemble"] and not hasattr(net, "self_ensemble"):
        raise InputError(f"val.self_ensemble is true, but {section['type']} has no self-ensemble. Make it false.")
    return net


def _check_training(opt: Options, net: nn.Module) -> None:
    train = opt["train"]
    for key in ("pixel_opt", "perceptual_opt"):
        if key in train:
            check_component(f"train.{key}", train[key], dict(iter(LOSS_REGISTRY)))
    if "pixel_opt" in train:
        built("train.pixel_opt", lambda: LOSS_REGISTRY.get(train["pixel_opt"]["type"])(**_keys(train["pixel_opt"])))
    if not uses_our_model(opt):
        return
    if "pixel_opt" not in train and "perceptual_opt" not in train:
        raise InputError("train.pixel_opt is missing, so there is no loss. Add `pixel_opt: {type: L1Loss}`.")
    if train.get("pixel_opt", {}).get("reduction") == "none":
        raise InputError("train.pixel_opt.reduction is none, but training needs one number. Make it mean or sum.")
    check_component("train.optim_g", train["optim_g"], OPTIMIZERS, ("params", "net"))
    if (train["optim_g"]["type"], train["precision"]) == ("LBFGS", "fp16"):
        raise InputError("train.precision is fp16, whose scaled gradients LBFGS cannot take. Use bf16.")
    rate = schema.number("a positive number", lambda lr: lr > 0)(REQUIRED)
    train["optim_g"]["lr"] = checked("train.optim_g.lr", rate, train["optim_g"].get("lr"))
    check_component("train.scheduler", train["scheduler"], SCHEDULERS, ("optimizer", "total_iter", "warmup_iter"))
    _check_schedule(train["scheduler"], train["total_iter"])
    optimizers = built("train.optim_g", lambda: build_optimizers(net, train["optim_g"]))
    with warnings.catch_warnings(action="ignore"):
        built("train.scheduler", lambda: build_scheduler(optimizers[0], train))
    if train["init"] == "interpolate":
        built("train.init", lambda: start_by_interpolating(net))
    elif "init_gain" in train:
        raise InputError("train.init_gain has no effect without `init: interpolate`. Add that, or remove it.")


def _check_schedule(scheduler: dict[str, Any], total: int) -> None:
    for key in scheduler.keys() & {"milestones", "restarts", "periods"}:
        where, values = f"train.scheduler.{key}", scheduler[key]
        iteration = schema.whole(0 if key == "restarts" else 1)(REQUIRED)
        values = values if isinstance(values, list) else [values]
        scheduler[key] = [checked(f"an entry of {where}", iteration, value) for value in values]
        if key != "periods" and any(first > second for first, second in pairwise(scheduler[key])):
            raise InputError(f"{where} is {scheduler[key]}. Make it ascending, with no commas inside a number.")
    if (covered := sum(scheduler.get("periods", [total]))) < total - 1:
        raise InputError(f"train.scheduler.periods add up to {covered}. Make them cover total_iter, which is {total}.")
