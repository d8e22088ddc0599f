"""Read and write weights. Nothing in a file is ever run as code."""

import json
import pickle
import re
from collections import OrderedDict
from collections.abc import Mapping
from copy import copy
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch

from mat_arch.archs.mat_arch import RECORD_KEY
from mat_arch.errors import InputError, is_out_of_memory
from mat_arch.utils.files import atomic_write
from mat_arch.weights import NAMES_HINT, locate
from mat_arch.weights.pickles import read_pickle
from mat_arch.weights.shapes import shapes_show

FORMAT_VERSION = 1
PARAM_KEYS = ("params_ema", "params")  # BasicSR's names, the preferred one first.
METADATA_KEY = "mat_arch"  # The key of our JSON metadata, in a checkpoint or a safetensors file.
_WRAPPER_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+")  # Added to keys by DDP and torch.compile.

State = dict[str, torch.Tensor]
Config = dict[str, Any]


class Weights(NamedTuple):
    """A state dict, the network's constructor arguments if stored, and its key in the file (None if at top level)."""

    state: State
    config: Config | None
    key: str | None
    class_name: str | None = None  # Of the network that was saved, if the file records it.
    network_g: Config | None = None  # The options that built it, if it is not one of ours.


def read_file(path: str | PathLike[str]) -> dict[str, Any]:
    """Return the dictionary in a `torch.save` or safetensors file, with its tensors on the CPU."""
    path = Path(path)
    if not path.is_file():
        raise InputError(f"{path}: no such file. Check the path.")
    try:
        content = _read_safetensors(path) if path.suffix.lower() == ".safetensors" else read_pickle(path)
    except Exception as error:  # The exception type depends on where the file is damaged.
        if isinstance(error, PermissionError) or is_out_of_memory(error):
            raise
        if isinstance(error, pickle.UnpicklingError) and (name := re.search(r"GLOBAL (\S+)", str(error))):
            raise InputError(
                f"{path}: refused, because reading it would run pickled code ({name[1]}). "
                "Ask its author for a plain state dict or a safetensors file."
            ) from None
        raise InputError(
            f"{path}: cut off, damaged or not a checkpoint ({path.stat().st_size:,} bytes). Download or copy it again."
        ) from error
    if not isinstance(content, dict):
        raise InputError(f"{path}: holds a {type(content).__name__}, not a dictionary. Give a checkpoint.")
    return content


def read_weights(path: str | PathLike[str], key: str | None = None) -> Weights:
    """Read the state dict under `key` (by default `params_ema`), without the prefixes of DDP and torch.compile.

    If the file has only one of `params_ema` and `params`, or is a bare state dict, that is returned for either key.
    """
    if not locate(path).is_file():
        raise InputError(f"{path}: no such file. Check the path. {NAMES_HINT}")
    return extract_weights(path, read_file(locate(path)), key)


def extract_weights(path: object, content: dict[str, Any], key: str | None = None) -> Weights:
    """Return the weights in `content`, which is a checkpoint or a state dict. Messages name `path`."""
    content = copy(content)  # Unlike dict(), this keeps a state dict's `_metadata`.
    record = _stored_record(path, content.pop(METADATA_KEY, None))
    if key is not None and key not in (*content, *PARAM_KEYS):
        raise InputError(f"{path}: has no entry {key!r}. Ask for 'params_ema' or 'params'.")
    key = next((name for name in (key, *PARAM_KEYS) if name in content), None)
    state = content if key is None else content[key]
    if not (state and isinstance(state, dict) and all(isinstance(value, torch.Tensor) for value in state.values())):
        raise InputError(
            f"{path}: holds no weights (its entries are {', '.join(map(str, list(content)[:5])) or 'none'}). "
            "Give a file with 'params_ema', 'params' or a bare state dict, such as models/net_g_latest.pth."
        )
    record = record or _record_in(state)
    state = {_WRAPPER_PREFIXES.sub("", str(name)): value for name, value in state.items()}
    return Weights(state, record.get("config"), key, record.get("class"), record.get("network_g"))


def write_checkpoint(
    path: str | PathLike[str],
    entries: Mapping[str, State],
    config: Config | None,
    network_g: Config | None = None,
    **extras: str,
) -> None:
    """Save state dicts as BasicSR does, atomically. `config`, `network_g` and `extras` are stored beside them."""
    content: dict[str, Any] = {key: _portable_state(state, network_g) for key, state in entries.items()}
    if config is not None or network_g:
        content |= _metadata(config, network_g, *entries.values())
    with atomic_write(Path(path)) as file:
        torch.save(content | extras, file)


def write_safetensors(
    path: str | PathLike[str], state: State, config: Config | None, network_g: Config | None = None
) -> None:
    """Save one state dict and its configuration, atomically.

    spandrel and ComfyUI drop a file's metadata. So if the shapes would describe another MAT, a tensor repeats it.
    """
    tensors, metadata = _portable_state(state), _metadata(config, network_g, state)
    if config and (_record_in(state).get("class", "MAT") != "MAT" or not shapes_show(tensors, config)):
        tensors[METADATA_KEY] = torch.tensor(list(metadata[METADATA_KEY].encode()), dtype=torch.uint8)
    with atomic_write(Path(path)) as file:
        file.write(safetensors.torch.save(tensors, metadata=metadata))


def _record_in(state: State) -> dict[str, Any]:
    """Return what `MAT.describe` has put in the `_metadata` of a state dict, perhaps under a wrapper, or else {}."""
    for name, entry in getattr(state, "_metadata", {}).items():
        if RECORD_KEY in entry and not _WRAPPER_PREFIXES.sub("", name and f"{name}."):
            return json.loads(entry[RECORD_KEY])
    return {}


def _portable_state(state: State, network_g: Config | None = None) -> State:
    """Return `state` on the CPU and without wrappers' prefixes. It keeps its record, which forks and spandrel read."""
    portable: Any = OrderedDict()
    for name, value in state.items():
        portable[_WRAPPER_PREFIXES.sub("", name)] = value.detach().cpu().contiguous()
    if record := _record_in(state):
        record |= {"network_g": network_g} if network_g else {}
        portable._metadata = {"": {RECORD_KEY: json.dumps(record, default=str)}}
    return portable


def _metadata(config: Config | None, network_g: Config | None, state: State, *_: State) -> dict[str, str]:
    record = {"format_version": FORMAT_VERSION, "class": _record_in(state).get("class"), "config": config or {}}
    return {METADATA_KEY: json.dumps(record | ({"network_g": network_g} if network_g else {}), default=str)}


def _stored_record(path: object, metadata: str | torch.Tensor | None) -> dict[str, Any]:
    if metadata is None:
        return {}
    try:
        stored = json.loads(bytes(metadata.byte().tolist()) if isinstance(metadata, torch.Tensor) else metadata)
        if stored["format_version"] <= FORMAT_VERSION:
            return stored | {key: dict(stored[key]) for key in ("config", *stored.keys() & {"network_g"})}
    except (LookupError, TypeError, ValueError):
        raise InputError(f"{path}: its stored configuration is damaged. Download or copy it again.") from None
    raise InputError(f"{path}: written by a newer mat_arch (format {stored['format_version']}). Upgrade mat_arch.")


def _read_safetensors(path: Path) -> dict[str, Any]:
    with safetensors.safe_open(path, "pt") as file:
        metadata = {name: text for name, text in (file.metadata() or {}).items() if name == METADATA_KEY}
        return {name: file.get_tensor(name) for name in file.keys()} | metadata  # noqa: SIM118 (not a dict)
