"""The keys that an option file may have, with the kind and the default of each."""

import math
from collections.abc import Callable, Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from mat_arch.data.degradation import CODECS, FILTERS, Degradation
from mat_arch.errors import InputError
from mat_arch.plugin.option_files import Options

REQUIRED = object()


class Key(NamedTuple):
    """`convert` gives the value to use, or None if it is not `rule`."""

    rule: str
    convert: Callable[[Any], Any]
    default: Any = None

    def __call__(self, default: Any) -> "Key":
        return self._replace(default=default)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def whole(least: int, below: float = math.inf) -> Key:
    rule = f"a whole number, at least {least}" + (f" and below {below}" if below < math.inf else "")
    return Key(
        rule, lambda value: int(value) if _is_number(value) and value % 1 == 0 and least <= value < below else None
    )


def number(rule: str, holds: Callable[[float], bool]) -> Key:
    return Key(rule, lambda value: value if _is_number(value) and holds(value) else None)


def one_of(*choices: str) -> Key:
    return Key(f"one of {', '.join(choices)}", lambda value: value if value in choices else None)


def _folder_name(value: Any) -> str | None:
    return value if isinstance(value, str) and value.strip(". ") and not {"/", "\\"} & set(value) else None


def _path(value: Any) -> str | None:
    return str(Path(value).expanduser()) if isinstance(value, str) and value else None


ANY = Key("anything", lambda value: value)
FLAG = Key("true or false", lambda value: bool(value) if value in (True, False) else None)
TEXT = Key("text", lambda value: value if isinstance(value, str) else None)
NAME = Key("a name that a folder can have, without slashes", _folder_name)
PATH = Key("a path", _path)
SECTION = Key("a section of indented `key: value` lines", lambda value: value if isinstance(value, dict) else None)
COUNT = whole(1)
DEVICES = Key("auto or a whole number", lambda value: value if value == "auto" else whole(0).convert(value))
PRECISION = one_of("fp32", "tf32", "bf16", "fp16")("fp32")

TOP = {
    "name": NAME(REQUIRED),
    "model_type": TEXT("SRModel"),
    "scale": COUNT(REQUIRED),
    "num_gpu": DEVICES("auto"),
    "manual_seed": whole(0, 2**31),
    "channels_last": FLAG(False),
    "find_unused_parameters": FLAG(False),
    "datasets": SECTION(REQUIRED),
    "network_g": SECTION(REQUIRED),
} | dict.fromkeys(("path", "train", "val", "logger", "dist_params"), SECTION)

SECTIONS = {
    "path": {
        "pretrain_network_g": PATH,
        "param_key_g": TEXT,
        "strict_load_g": FLAG(True),
        "resume_state": PATH,
        "ignore_resume_networks": ANY,
    },
    "train": {
        "total_iter": COUNT(REQUIRED),
        "warmup_iter": whole(-1)(-1),
        "optim_g": SECTION(REQUIRED),
        "scheduler": SECTION(REQUIRED),
        "pixel_opt": SECTION,
        "perceptual_opt": SECTION,
        "ema_decay": number("at least 0 and below 1", lambda decay: 0 <= decay < 1)(0),
        "effective_batch": COUNT,
        "grad_clip": number("a positive number", lambda norm: norm > 0),
        "init": one_of("default", "interpolate")("default"),
        "init_gain": number("a positive number", lambda gain: gain > 0),
        "precision": PRECISION,
        "compile": FLAG(False),
    },
    "val": {
        "val_freq": COUNT(5000),
        "save_img": FLAG(False),
        "suffix": NAME,
        "pbar": FLAG,
        "self_ensemble": FLAG(False),
        "precision": PRECISION,
        "compile": FLAG(False),
        "metrics": SECTION,
    },
    "logger": {
        "print_freq": COUNT(100),
        "save_checkpoint_freq": COUNT(5000),
        "use_tb_logger": FLAG(False),
        "wandb": SECTION,
    },
    "dist_params": {"backend": one_of("nccl", "gloo"), "port": whole(1, 2**16)},
}
MODEL_KEYS = [  # (section, key) of what MATModel does and BasicSR's other models do not.
    *(("train", key) for key in ("effective_batch", "grad_clip", "init", "init_gain", "precision", "compile")),
    *(("val", key) for key in ("self_ensemble", "precision", "compile")),
    ("", "channels_last"),
]
WANDB = {"project": TEXT, "resume_id": ANY}

DATASET = {
    "type": TEXT("PairedImageDataset"),
    "dataroot_gt": PATH,
    "dataroot_lq": PATH,
    "meta_info_file": PATH,
    "filename_tmpl": TEXT,
    "io_backend": SECTION,
    "gt_size": COUNT,
    "use_hflip": FLAG,
    "use_rot": FLAG,
    "color": one_of("y", "rgb"),
    "batch_size_per_gpu": COUNT,
    "num_worker_per_gpu": whole(0),
    "pin_memory": FLAG,
    # These four tune BasicSR's own loader. Ours never ends an epoch early, always shuffles and always reads ahead.
    "prefetch_mode": one_of("cpu", "cuda"),
    "dataset_enlarge_ratio": ANY,
    "num_prefetch_queue": ANY,
    "persistent_workers": ANY,
} | dict.fromkeys(("use_shuffle", "mean", "std", "phase", "scale"), ANY)
TRAIN_DATASET = DATASET | {
    "batch_size_per_gpu": COUNT(REQUIRED),
    "num_worker_per_gpu": whole(0)(0),
    "use_hflip": FLAG(True),
    "use_rot": FLAG(True),
    "detail_draws": COUNT,
    "hold_out": whole(0),
}


def _range(rule: str, holds: Callable[[float], bool]) -> Key:
    def convert(value: Any) -> Any:
        pair = isinstance(value, list) and len(value) == 2 and all(_is_number(end) and holds(end) for end in value)
        return value if pair and value[0] <= value[1] else None

    return Key(f"a range such as [low, high], of {rule}", convert)


def _weights(names: Collection[str]) -> Key:
    def convert(value: Any) -> Any:
        known = isinstance(value, dict) and all(n in names and _is_number(w) and w >= 0 for n, w in value.items())
        return value if known and any(value.values()) else None

    return Key(f"weights for any of {', '.join(names)}, not all 0", convert)


DEGRADATION = (
    {name: number("from 0 to 1", lambda p: 0 <= p <= 1) for name in vars(Degradation()) if name.endswith("_prob")}
    | {"resize": _weights(FILTERS), "compression": _weights(CODECS)}
    | {"blur_sigma": _range("0 to 10", lambda s: 0 <= s <= 10), "noise_sigma": _range("0 up", lambda s: s >= 0)}
    | dict.fromkeys(("jpeg_quality", "webp_quality"), _range("1 to 100", lambda quality: quality in range(1, 101)))
)


def checked(where: str, key: Key, value: Any) -> Any:
    """`value` as `key` converts it. `where` is its dotted name."""
    if value is None:
        if key.default is REQUIRED:
            raise InputError(f"{where} is missing. Add it: {key.rule}.")
        return key.default
    converted = key.convert(value)
    if converted is None:
        raise InputError(f"{where} is {value!r}. Make it {key.rule}.")
    return converted


def checked_section(
    where: str, keys: dict[str, Key], section: Options, others: Collection[str] | None = None
) -> Options:
    """`section` with its values converted, its defaults filled in and its nulls left out.

    `others` is given if code that is not ours reads the section too, and has the keys which that is known to read.
    """
    check_names(where, section, {*keys, *(others or ())}, open_ended=others is not None)
    values = section | {name: checked(f"{where}{name}", key, section.get(name)) for name, key in keys.items()}
    return {name: value for name, value in values.items() if value is not None or name not in keys}


def check_names(where: str, names: Collection[str], known: Collection[str], open_ended: bool = False) -> None:
    """Refuse a key that is not `known`. If the list is `open_ended`, refuse only what looks like a slip."""
    for name in names:
        if name not in known and (not open_ended or get_close_matches(name.lower(), known, cutoff=0.75)):
            homes = [f"{section}.{name}" for section, keys in SECTIONS.items() if name in keys]
            homes = [f"{name}, not indented"] if name in TOP else homes
            hint = f"Did you mean {' or '.join(homes)}?" if homes else nearest(name, known, where)
            raise InputError(f"{where}{name} is not a known key. {hint}")


def nearest(name: str, known: Collection[str], prefix: str = "") -> str:
    """A sentence that offers the closest of `known`, or all of them if none is close."""
    by_lower = {each.lower(): each for each in known}
    if matches := get_close_matches(name.lower(), by_lower, n=1, cutoff=0.5):
        return f"Did you mean {prefix}{by_lower[matches[0]]}?"
    return f"Use one of {', '.join(sorted(known))}." if known else "Remove it."
