"""Exporting weights as ONNX, safetensors or the authors' `.pth`."""

from pathlib import Path

from mat_arch.archs.mat_arch import MAT
from mat_arch.errors import InputError, is_out_of_memory
from mat_arch.weights import locate
from mat_arch.weights.checkpoints import PARAM_KEYS, Config, State, write_checkpoint, write_safetensors
from mat_arch.weights.fitting import load
from mat_arch.weights.other_networks import OtherNetwork
from mat_arch.weights.shapes import shapes_show

SUFFIXES = (".onnx", ".safetensors", ".pth")


def export(weights: Path, output: Path, key: str | None = None, half: bool = False, overwrite: bool = False) -> str:
    """Write the entry `key` of `weights` in the format of `output`'s suffix, and return a one-line summary."""
    suffix = output.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{output}: cannot tell the format from this suffix. Use one of {', '.join(SUFFIXES)}.")
    if half and suffix != ".safetensors":
        raise InputError(f"{output}: --half is for .safetensors only. Leave it out.")
    net = load(weights, key, backend="torch")
    if output.exists() and output.samefile(locate(weights)):
        raise InputError(f"{output} is the file being exported. Give another -o.")
    if output.exists() and not overwrite:
        raise InputError(f"{output} exists. Give --overwrite, or another -o.")
    if suffix == ".onnx":
        return _export_onnx(net, output)
    if suffix == ".pth":
        return _export_pth(net, output)
    state, *record = _contents(net.half() if half else net)
    if not all(value.isfinite().all() for value in state.values()):
        raise InputError(f"{weights}: has values too large for 16 bits. Leave out --half.")
    write_safetensors(output, state, *record)
    return f"×{net.upscale}, with its configuration"


def _contents(net: MAT) -> tuple[State, Config | None, Config | None]:
    """Return the state dict, MAT's configuration, and the `network_g` of a user's own network."""
    if isinstance(net, OtherNetwork):
        return net.net.state_dict(), None, net.network_g
    return net.state_dict(), net.config, getattr(net, "network_g", None)


def _export_onnx(net: MAT, output: Path) -> str:
    try:
        from mat_arch.export.onnx_model import write_onnx
    except ImportError as error:
        raise InputError(f"ONNX export needs more packages ({error}): pip install onnx onnxscript") from None
    try:
        write_onnx(net, output)
    except RuntimeError as error:  # A user's own layer may branch on the image, or use an operator that ONNX lacks.
        if is_out_of_memory(error):
            raise
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{output}: torch cannot export this network ({cause}). Change it, or export .pth.") from None
    return f"×{net.upscale}, from (batch, {net.config['num_in_ch']}, height, width) in [0, 1]"


def _export_pth(net: MAT, output: Path) -> str:
    """Write the weights as both params and params_ema, so that the result is the same whichever a tool reads."""
    state, config, network_g = _contents(net)
    published = not network_g and shapes_show(state, net.config)
    write_checkpoint(output, dict.fromkeys(PARAM_KEYS, state), None if published else config, network_g)
    note = "" if published else ". The configuration is stored too, as it cannot be inferred from the shapes"
    return f"×{net.upscale}, as params and params_ema{note}"
