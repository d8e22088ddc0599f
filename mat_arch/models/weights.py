"""Fitting a file's weights to the network that the options describe."""

from pathlib import Path

from torch import nn

from mat_arch.checkpoints import Weights, read_weights
from mat_arch.errors import InputError
from mat_arch.shapes import published_dilations
from mat_arch.weights import NAMES_HINT, locate

_PUBLISHED_RANGES = [7, 9, 11], [13, 15, 17]


def fitted_weights(
    net: nn.Module, path: Path, key: str | None, strict: bool, whole: bool = False, resuming: bool = False
) -> tuple[Weights, list[str]]:
    """The weights in `path` that fit `net`, and a line for each difference, of which `strict` allows none.

    With `whole`, no layer may be left as it is. With `resuming`, the file is the run's own.
    """
    if not locate(path).is_file():
        raise InputError(
            f"{path}: no such file. Point path.pretrain_network_g at the weights, or first train the run that makes "
            f"them. {NAMES_HINT} docs/weights.md says where the authors' are."
        )
    weights = read_weights(path, key)
    wanted, stored, config = net.state_dict(), weights.config or {}, getattr(net, "config", {})
    fitting = {
        name: value for name, value in weights.state.items() if name in wanted and value.shape == wanted[name].shape
    }
    differences = [
        f"{name} is {stored[name]} in the file and {value} in network_g"
        for name, value in config.items()
        if stored.get(name, value) != value
    ]
    # Dilations leave no trace in a state dict, and the authors' files hold nothing else.
    published = config.get("kernel_sizes") in _PUBLISHED_RANGES and published_dilations(config["kernel_sizes"])
    if not stored and not resuming and published and config["dilations"] != published:
        differences.append(
            f"dilations is {config['dilations']} in network_g, and a file that records none is taken to have the "
            f"published {published}"
        )
    for name in [name for name in wanted if name not in fitting]:
        found = list(weights.state[name].shape) if name in weights.state else "nothing"
        differences.append(f"{name} is not loaded: it needs {list(wanted[name].shape)}, and the file has {found}")
    differences += [f"{name} of the file has no place in the network" for name in weights.state if name not in wanted]

    if not fitting:
        cure = "None of its weights fit. Give the weights of this network."
    elif whole and len(fitting) < len(wanted):
        cure = "Part of the network would stay random. Make network_g and scale those of the weights."
    elif strict and differences:
        cure = "Make network_g match, or set path.strict_load_g to false to load what fits."
        cure = "Put network_g back as it was, or start a run under another name." if resuming else cure
    elif broken := [name for name, value in fitting.items() if not value.isfinite().all()]:
        raise InputError(f"{path}: {broken[0]} is not finite, so its training diverged. Use an earlier checkpoint.")
    else:
        return weights._replace(state=fitting), differences
    more = f", and {len(differences) - 3} more" if len(differences) > 3 else ""
    raise InputError(f"{path} contradicts the options: {'; '.join(differences[:3])}{more}. {cure}")
