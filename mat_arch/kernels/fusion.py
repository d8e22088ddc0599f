"""Recognises the layers that a back end may fuse: those that compute what the published network does."""

from collections.abc import Sequence
from operator import index
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules import module as hooks

from mat_arch.kernels.published import PUBLISHED_FORWARDS, dispatches_as_published

# The torch layers that kernels replace or feed, each with the function that its `forward` calls.
TORCH_LAYERS: dict[type[nn.Module], tuple[Any, str]] = {
    nn.Conv2d: (F, "conv2d"),
    nn.LayerNorm: (F, "layer_norm"),
    nn.Linear: (F, "linear"),
    nn.GELU: (F, "gelu"),
    nn.SiLU: (F, "silu"),
    nn.LeakyReLU: (F, "leaky_relu"),
    nn.Sigmoid: (torch, "sigmoid"),
    nn.AdaptiveAvgPool2d: (F, "adaptive_avg_pool2d"),
    nn.PixelShuffle: (F, "pixel_shuffle"),
    nn.Sequential: (nn.Sequential, "__iter__"),
}


def _if_torchs_own(function: Any, name: str) -> Any:
    """Return `function`, or None if a program has put another in the place of torch's function `name`."""
    is_own = str(getattr(function, "__module__", "")).startswith("torch") and not hasattr(function, "__wrapped__")
    return function if is_own and getattr(function, "__name__", None) == name else None


_CONV_FORWARD = _if_torchs_own(nn.Conv2d._conv_forward, "_conv_forward")
_FORWARDS = {cls: _if_torchs_own(cls.forward, "forward") for cls in TORCH_LAYERS}
_FUNCTIONS = {cls: _if_torchs_own(getattr(owner, name), name) for cls, (owner, name) in TORCH_LAYERS.items()}
_LISTS = {"MA": "rpb", "MSConv": "widths", "RMAG": "mabs"}  # What each `forward` iterates over.
LAB_LAYERS = ["Pointwise", "GELU", "Depthwise", "GELU", "ChannelAttention", "Pointwise"]
GATE_LAYERS = ["Mean", "Pointwise", "SiLU", "Pointwise", "Sigmoid"]


def kind(layer: Any) -> str | None:
    """Name what `layer` and its sub-layers compute, such as "LAB" or "Pointwise". None means that it must be called."""
    name = _own_kind(layer)
    return None if name in PUBLISHED_FORWARDS and not _has_published_parts(name, layer) else name


def has_layers_of(name: str, layer: Any) -> bool:
    """Return whether `layer` derives from the published layer `name` and has its sub-layers, whatever its `forward`."""
    is_derived = isinstance(layer, nn.Module) and _published_name(layer) == name and not is_intercepted(layer)
    return is_derived and _has_published_parts(name, layer)


def why_not_fused(layers: Any) -> str:
    """Return the reason why `layers` cannot run on the fused kernels, for a message."""
    for part in [part for layer in layers if isinstance(layer, nn.Module) for part in layer.modules()]:
        name = type(part).__name__
        if is_intercepted(part):
            return f"{name} has a hook, or its own way of being called"
        if not isinstance(part, nn.ModuleList | nn.ParameterList) and _own_kind(part) is None:
            known = type(part) in TORCH_LAYERS or _published_name(part)
            return f"{name} does not compute what the published layer does" if known else f"no kernel computes {name}"
    return "the layers are not arranged as in the published network"


def position_biases(attn: Any) -> list[Tensor]:
    """Return the position bias tables of an MA layer as a list."""
    return list(attn.rpb)


def attention_config(
    channels: int, heads: int, sizes: Sequence[int], dilations: Sequence[int], biases: Any
) -> tuple[Any, ...]:
    """Return what the attention kernels are compiled for. The last entry says whether there are position biases."""
    return *_constants([channels, heads]), _constants(sizes), _constants(dilations), len(biases) > 0


def ma_config(attn: Any) -> tuple[Any, ...]:
    """Return the `attention_config` of an MA layer, and whether its qkv layer has a bias."""
    config = attention_config(attn.proj.in_features, attn.heads, attn.sizes, attn.dilations, attn.rpb)
    return *config, attn.qkv.bias is not None


def star_config(ffn: Any) -> tuple[Any, ...]:
    """Return the channels, the hidden channels and the depth-wise kernel sizes of an MSConvStar layer."""
    sizes = [layer.kernel_size[0] for layer in ffn.dwconv.proj]
    return *_constants([ffn.fc1.in_channels, ffn.fc1.out_channels]), _constants(sizes)


def lab_config(lab: Any) -> tuple[Any, ...]:
    """Return the channels and the hidden channels of a LAB layer."""
    return _constants([lab.net[0].in_channels, lab.net[0].out_channels])


def _constants(numbers: Sequence[int]) -> tuple[int, ...]:
    return tuple(index(number) for number in numbers)  # `index` keeps a compiler from making a number symbolic.


def _own_kind(layer: Any) -> str | None:
    """Name what `layer`'s own `forward` computes, without looking at its sub-layers."""
    if not isinstance(layer, nn.Module) or is_intercepted(layer):
        return None
    if type(layer) in TORCH_LAYERS:
        return _torch_kind(layer)
    if name := _published_name(layer):
        list_length = len(getattr(layer, _LISTS[name], ())) if name in _LISTS else 2  # MSConvStar has two halves.
        return name if dispatches_as_published(name, type(layer).forward, list_length) else None
    return None


def _published_name(layer: nn.Module) -> str | None:
    """Return the name of the arch file's class that `layer` is or derives from. A fork has its own copy."""
    for cls in type(layer).__mro__:
        if cls.__name__ in PUBLISHED_FORWARDS:
            return cls.__name__
    return None


def _torch_kind(layer: Any) -> str | None:
    cls = type(layer)
    owner, function = TORCH_LAYERS[cls]
    if cls.forward is not _FORWARDS[cls] or getattr(owner, function) is not _FUNCTIONS[cls]:
        return None
    if cls is nn.Conv2d:
        is_plain = cls._conv_forward is _CONV_FORWARD and "_conv_forward" not in layer.__dict__
        return _conv_kind(layer) if is_plain else None
    if cls is nn.LayerNorm:
        return "LayerNorm" if len(layer.normalized_shape) == 1 and layer.bias is not None else None
    if cls is nn.GELU:
        return "GELU" if layer.approximate == "none" else None
    if cls is nn.AdaptiveAvgPool2d:
        return "Mean" if layer.output_size == 1 else None
    return cls.__name__


def _has_published_parts(name: str | None, layer: Any) -> bool:
    """Return whether the sub-layers of a published layer are of the kinds that its kernel expects."""

    def are(layers: Any, *kinds: str) -> bool:
        return [kind(part) for part in layers] == list(kinds)

    if name in ("MAB", "RMAG"):  # These hand each of their parts to `chain`, which looks at it then.
        return True
    if name == "MA":
        linear = are([layer.qkv, layer.proj], "Linear", "Linear") and layer.proj.bias is not None
        return linear and layer.qkv.out_features == 3 * layer.proj.in_features == 3 * layer.qkv.in_features
    if name == "MSConvStar":
        return are(
            [getattr(layer, part, None) for part in ("fc1", "dwconv", "fc2")], "Pointwise", "MSConv", "Pointwise"
        )
    if name == "MSConv":
        return are(layer.proj, *["Depthwise"] * len(layer.widths))
    inner, kinds = (layer.net, LAB_LAYERS) if name == "LAB" else (layer.attention, GATE_LAYERS)
    return are([inner], "Sequential") and are(inner, *kinds)


def _conv_kind(layer: nn.Conv2d) -> str | None:
    size = layer.kernel_size[0]
    keeps_size = size % 2 == 1 and layer.kernel_size == (size, size) and layer.padding == (size // 2, size // 2)
    simple = layer.stride == layer.dilation == (1, 1) and layer.padding_mode == "zeros" and layer.bias is not None
    if not (keeps_size and simple):
        return None
    if layer.groups == 1:
        return "Pointwise" if size == 1 else "Conv2d"
    return "Depthwise" if layer.groups == layer.in_channels == layer.out_channels else None


def is_intercepted(layer: nn.Module) -> bool:
    """Return whether calling `layer` runs more than its class's `forward`, such as a hook."""
    return bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
        or "forward" in layer.__dict__
        or type(layer).__call__ is not nn.Module.__call__
    )
