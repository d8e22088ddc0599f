"""Recognises the layers that a back end may fuse: those that nobody has edited, replaced or hooked."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as hooks

Published = list[tuple[str, Callable[..., Any]]]

TORCH_LAYERS = (nn.Conv2d, nn.LayerNorm, nn.GELU, nn.AdaptiveAvgPool2d, nn.Linear, nn.Sequential, nn.SiLU, nn.Sigmoid)
# Torch's own methods, to notice when a program puts others in their place.
TORCH_METHODS = [
    method
    for method in (nn.Conv2d._conv_forward, *(cls.forward for cls in TORCH_LAYERS))
    if method.__globals__["__name__"].startswith("torch.nn.")
]
LAB_LAYERS = ["Pointwise", "GELU", "Depthwise", "GELU", "ChannelAttention", "Pointwise"]
GATE_LAYERS = ["Mean", "Pointwise", "SiLU", "Pointwise", "Sigmoid"]


def kind(layer: Any, published: Published) -> str | None:
    """What `layer` computes with all that is inside it, or None if the only way to know is to call it."""
    if _is_intercepted(layer):
        return None
    cls = type(layer)
    if cls in TORCH_LAYERS:
        return _torch_kind(layer) if cls.forward in TORCH_METHODS else None
    for name, forward in published:
        if cls.forward is forward:
            return name if _has_published_parts(name, layer, published) else None
    return None


def position_biases(attn: Any) -> list[Tensor]:
    return [table for table in attn.rpb]  # noqa: C416 (torch 2.7's compiler cannot trace list() here)


def _torch_kind(layer: Any) -> str | None:
    cls = type(layer)
    if cls is nn.Conv2d:
        return (
            _conv_kind(layer) if cls._conv_forward in TORCH_METHODS and "_conv_forward" not in layer.__dict__ else None
        )
    if cls is nn.LayerNorm:
        return "LayerNorm" if len(layer.normalized_shape) == 1 and layer.bias is not None else None
    if cls is nn.GELU:
        return "GELU" if layer.approximate == "none" else None
    if cls is nn.AdaptiveAvgPool2d:
        return "Mean" if layer.output_size == 1 else None
    return cls.__name__


def _has_published_parts(name: str, layer: Any, published: Published) -> bool:
    def are(layers: Any, *kinds: str) -> bool:
        return [kind(part, published) for part in layers] == list(kinds)

    if name == "MA":
        linear = are([layer.qkv, layer.proj], "Linear", "Linear") and layer.proj.bias is not None
        return linear and layer.qkv.out_features == 3 * layer.proj.in_features == 3 * layer.qkv.in_features
    if name == "MSConvStar":
        return are([layer.fc1, layer.dwconv, layer.fc2], "Pointwise", "MSConv", "Pointwise")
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


def _is_intercepted(layer: nn.Module) -> bool:
    """The hooks that `Module.__call__` looks for, a `forward` set on the instance, or another `__call__`."""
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
