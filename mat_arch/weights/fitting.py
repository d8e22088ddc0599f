"""Checking whether a file's weights fit a network, and building the network that they belong to."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from mat_arch.archs.mat_arch import MAT, compare_networks
from mat_arch.errors import InputError
from mat_arch.studies.variant import MATVariant, accepted_keys, named_parameters
from mat_arch.weights import NAMES_HINT, locate
from mat_arch.weights.checkpoints import Config, State, Weights, read_weights
from mat_arch.weights.other_networks import OtherNetwork
from mat_arch.weights.shapes import config_from_shapes, published_dilations

_PUBLISHED_WINDOW_SIZES = [7, 9, 11], [13, 15, 17]


def load(path: str | PathLike[str], key: str | None = None, strict: bool = True, **options: Any) -> MAT:
    """Return the network in a checkpoint or safetensors file, on the CPU and in eval mode.

    `path` may also name the package's own weights, such as `MAT_light_x4`. `key` is the checkpoint's entry, by default
    `params_ema`. `options` are constructor arguments that override the file's, such as `backend`, `self_ensemble`, or
    the `dilations` of a file that stores no configuration. A network of your own must be in BasicSR's registry by now.
    Without `strict`, a subclass's weights load as plain MAT.
    """
    return build_network(path, read_weights(path, key), options, strict)


def build_network(path: object, weights: Weights, options: Config, strict: bool = True) -> MAT:
    """Return the network that `weights` belong to, with them loaded and in eval mode. Messages name `path`."""
    is_own = (strict and weights.class_name != "MAT") if weights.class_name else weights.network_g
    net = (_build_registered if is_own else _build_mat)(path, weights, options)
    inner = net.net if isinstance(net, OtherNetwork) else net
    if differences := _compare_shapes(path, weights.state, inner.state_dict())[1]:
        raise InputError(
            f"{path}: these weights do not fit {type(inner).__name__}: {_summarise(differences)}. If they belong to an "
            "edited network, build that and load them into it."
        )
    inner.load_state_dict(weights.state)
    return net.eval()


def _build_mat(path: object, weights: Weights, options: Config) -> MAT:
    try:
        config = weights.config or config_from_shapes(weights.state)
    except (LookupError, ValueError, ZeroDivisionError) as error:
        raise InputError(
            f"{path}: these are not the weights of a Multi-Range Attention Transformer, or their shapes do not show "
            f"its configuration ({error!r}; the first key is {next(iter(weights.state))!r}). Give a MAT checkpoint."
        ) from None
    network = MATVariant if "ffn" in config else MAT
    with _report_build_errors(path):
        if weights.class_name not in (None, "MAT"):  # A subclass may have added keys of its own.
            config = {key: config[key] for key in config.keys() & accepted_keys(network, config)}
        return network(**config | options)


def _build_registered(path: object, weights: Weights, options: Config) -> MAT:
    """Build a user's network. This never imports BasicSR: whatever registered the network has done that."""
    section = weights.network_g or {"type": weights.class_name, **(weights.config or {})}
    arguments, name = {key: value for key, value in section.items() if key != "type"}, str(section.get("type"))
    if name == "VGGFeatureExtractor" or any(value and str(key).endswith("path") for key, value in arguments.items()):
        raise InputError(f"{path}: building its {name} would read or download another file. Use an option file for it.")
    registered = dict(iter(getattr(sys.modules.get("basicsr.utils.registry"), "ARCH_REGISTRY", ())))
    if not (network := registered.get(name) or registered.get(f"{name}_basicsr")):
        plain = ", or strict=False to `mat_arch.load` to run them as plain MAT" if weights.class_name else ""
        raise InputError(
            f"{path} holds the weights of {name}, which is not in BasicSR's ARCH_REGISTRY. Give --import the file or "
            f"module that registers it (basicsr, for one of BasicSR's own){plain}."
        )
    with _report_build_errors(path):
        not_taken = {"backend", "self_ensemble"} - named_parameters(network).keys()  # Commands give these to any.
        net = network(**arguments | {key: value for key, value in options.items() if key not in not_taken})
        if not isinstance(net, MAT):
            return OtherNetwork(net, section, options.get("self_ensemble", False))
    net.self_ensemble = options.get("self_ensemble", False)
    net.network_g = section  # type: ignore[assignment]
    return net


@contextmanager
def _report_build_errors(path: object) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, LookupError, AssertionError, RuntimeError) as error:
        raise InputError(f"{path}: cannot build its network: {error}") from None


def fitted_weights(
    net: nn.Module,
    path: Path,
    key: str | None,
    strict: bool,
    complete: bool = False,
    resuming: bool = False,
    letter: str = "g",
) -> tuple[Weights, list[str]]:
    """Return the weights in `path` that fit `net`, and a line for each difference between the two.

    `strict` allows no difference, and `complete` no layer without weights. `resuming` means that the file is the run's.
    `letter` ends the option keys that messages name: g for the generator, and d for the discriminator.
    """
    if not locate(path).is_file():
        raise InputError(
            f"{path}: no such file. Point path.pretrain_network_{letter} at the weights, or first train the run that "
            f"makes them. {NAMES_HINT} docs/weights.md says where the authors' are."
        )
    weights, expected = read_weights(path, key), net.state_dict()
    fitting, differences = _compare_shapes(path, weights.state, expected)
    if weights.config or not resuming:
        differences = _compare_configs(weights, net) + differences
    if not fitting:
        fix = "None of its weights fit. Give the weights of this network."
    elif complete and len(fitting) < len(expected):
        fix = "Part of the network would stay random. Make network_g and scale those of the weights."
    elif strict and differences and resuming:
        fix = f"Put network_{letter} back as it was, or start a run under another name."
    elif strict and differences:
        fix = f"Make network_{letter} match, or set path.strict_load_{letter} to false to load what fits."
    else:
        return weights._replace(state=fitting), differences
    raise InputError(f"{path} contradicts the options: {_summarise(differences)}. {fix}")


def _compare_shapes(path: object, state: State, expected: State) -> tuple[State, list[str]]:
    """Return the tensors of `state` that fit `expected`, and a line for each other. Raise InputError for a NaN."""
    fitting, differences = {}, []
    for name, wanted in expected.items():
        if name not in state:
            differences.append(f"{name} is missing from the file")
        elif state[name].shape != wanted.shape:
            shapes = f"{list(state[name].shape)}, not {list(wanted.shape)}"
            differences.append(f"{name} is not loaded, as the file's {name.rpartition('.')[2]} is {shapes}")
        elif not state[name].isfinite().all():
            raise InputError(
                f"{path}: {name} is not finite (NaN or infinity), so its training diverged. Use an earlier checkpoint."
            )
        else:
            fitting[name] = state[name]
    return fitting, differences + [f"{name} has no place in the network" for name in state if name not in expected]


def _compare_configs(weights: Weights, net: Any) -> list[str]:
    """Return a line for the class, and for each constructor argument, that differs between a file and `net`."""
    config = getattr(net, "config", {})
    if weights.config:
        wanted = net.describe() if hasattr(net, "describe") else {"class": weights.class_name, "config": config}
        return compare_networks({"class": weights.class_name, "config": weights.config}, wanted)
    # Dilations leave no trace in a state dict, and the authors' files hold nothing else.
    published = config.get("kernel_sizes") in _PUBLISHED_WINDOW_SIZES and published_dilations(config["kernel_sizes"])
    if published and config["dilations"] != published:
        return [f"dilations is {config['dilations']} in network_g, and a file without a record has {published}"]
    return []


def _summarise(differences: list[str]) -> str:
    return "; ".join(differences[:3]) + (f", and {len(differences) - 3} more" if len(differences) > 3 else "")
