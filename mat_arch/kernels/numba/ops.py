"""The kernels as torch operators, so that autograd, DDP and `torch.compile` work. Feature maps are (B, C, H, W)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mat_arch.kernels.numba import activation, dense, depthwise, regional
from mat_arch.kernels.numba.memory import as_planes, new_planes, plane_strides

LIBRARY = torch.library.Library("mat_arch_numba", "DEF")


def _operator(fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Register a function under its name. `fake` gives the layout of its results."""

    def register(function: Callable[..., Any]) -> Any:
        name = function.__name__
        LIBRARY.define(torch.library.infer_schema(function, mutates_args=(), op_name=name))
        LIBRARY.impl(name, function, "CPU")
        torch.library.register_fake(f"{LIBRARY.ns}::{name}", fake, lib=LIBRARY)
        return getattr(torch.ops.mat_arch_numba, name).default

    return register


def _gradient(operator: Any, saved: Callable[..., list[Tensor | None]]) -> Callable[[Callable[..., Any]], None]:
    """Register a backward pass. It finds the tensors that `saved` picks and the other inputs in its context."""

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*saved(*inputs))
        ctx.inputs = [value is not None if value is None or isinstance(value, Tensor) else value for value in inputs]

    return lambda backward: torch.library.register_autograd(operator, backward, setup_context=remember, lib=LIBRARY)


def _planes(like: Tensor, channels: int) -> Tensor:
    batch, _, height, width = like.shape
    return like.new_empty_strided(
        (batch, channels, height, width), plane_strides(channels, height, width), dtype=torch.float32
    )


def _like(x: Tensor) -> Tensor:
    return _planes(x, x.shape[1])


def _dense(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


@_operator(lambda x, weight, *_: _planes(x, weight.shape[1]))
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    filters: Tensor,
    sizes: list[int],
    widths: list[int],
    form: int,
    eps: float,
    bf16: bool,
) -> Tensor:
    """See `dense.forward`."""
    residual = None if residual is None else as_planes(residual)
    return dense.forward(
        as_planes(x), weight, bias, residual, filters, depthwise.size_table(sizes, widths), form, eps, bf16
    )


@_operator(
    lambda dy, x, weight, filters, *_: (_like(x), _dense(weight), weight.new_empty(weight.shape[1]), _dense(filters))
)
def conv_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    filters: Tensor,
    sizes: list[int],
    widths: list[int],
    form: int,
    eps: float,
    bf16: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return dense.backward(
        as_planes(dy), as_planes(x), weight, filters, depthwise.size_table(sizes, widths), form, eps, bf16
    )


@_gradient(conv, lambda x, weight, bias, residual, filters, *_: [x, weight, filters])
def _(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    dx, dweight, dbias, dfilters = conv_backward(dy, *ctx.saved_tensors, *ctx.inputs[5:])
    return dx, dweight, dbias, dy if ctx.inputs[3] else None, dfilters, *[None] * 5


@_operator(lambda x, *_: _like(x))
def filter_channels(x: Tensor, filters: Tensor, size: int) -> Tensor:
    return depthwise.forward(as_planes(x), filters, depthwise.size_table([size], [x.shape[1]]))


@_operator(lambda dy, x, filters, size: (_like(x), _dense(filters)))
def filter_channels_backward(dy: Tensor, x: Tensor, filters: Tensor, size: int) -> tuple[Tensor, Tensor]:
    return depthwise.backward(as_planes(dy), as_planes(x), filters, depthwise.size_table([size], [x.shape[1]]), 0.0)


@_gradient(filter_channels, lambda x, filters, size: [x, filters])
def _(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    return *filter_channels_backward(dy, *ctx.saved_tensors, ctx.inputs[2]), None


@_operator(lambda x: (_like(x), x.new_empty(x.shape[:2])))
def gelu_and_means(x: Tensor) -> tuple[Tensor, Tensor]:
    return activation.forward(as_planes(x))


@_operator(lambda dy, dmeans, x: _like(x))
def gelu_and_means_backward(dy: Tensor, dmeans: Tensor, x: Tensor) -> Tensor:
    return activation.backward(as_planes(dy), dmeans, as_planes(x))


@_gradient(gelu_and_means, lambda x: [x])
def _(ctx: Any, dy: Tensor, dmeans: Tensor) -> Tensor:
    return gelu_and_means_backward(dy, dmeans, *ctx.saved_tensors)


@_operator(lambda qkv, *_: _planes(qkv, qkv.shape[1] // 3))
def attend(qkv: Tensor, biases: list[Tensor], dilations: list[int], scale: float) -> Tensor:
    out = new_planes(qkv, qkv.shape[1] // 3)
    ranges = zip(as_planes(qkv).chunk(len(biases), 1), biases, dilations, out.chunk(len(biases), 1), strict=True)
    for inputs, bias, dilation, outputs in ranges:
        regional.forward(inputs, bias, dilation, scale, outputs)
    return out


@_operator(lambda dy, qkv, biases, *_: (_like(qkv), [_dense(bias) for bias in biases]))
def attend_backward(
    dy: Tensor, qkv: Tensor, biases: list[Tensor], dilations: list[int], scale: float
) -> tuple[Tensor, list[Tensor]]:
    dqkv = new_planes(qkv, qkv.shape[1])
    dys, qkvs, dqkvs = (as_planes(tensor).chunk(len(biases), 1) for tensor in (dy, qkv, dqkv))
    return dqkv, [
        regional.backward(dys[i], qkvs[i], bias, dilations[i], scale, dqkvs[i]) for i, bias in enumerate(biases)
    ]


@_gradient(attend, lambda qkv, biases, *_: [qkv, *biases])
def _(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    qkv, *biases = ctx.saved_tensors
    return *attend_backward(dy, qkv, biases, *ctx.inputs[2:]), None, None


@_operator(lambda x, *_: _like(x))
def project_and_attend(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    bf16: bool,
    biases: list[Tensor],
    dilations: list[int],
    scale: float,
) -> Tensor:
    """LayerNorm, qkv and attention with no backward pass: one range at a time, in a third of the memory."""
    x, out, nothing = as_planes(x), new_planes(x, x.shape[1]), x.new_empty(0)
    weights, offsets, outputs = weight.chunk(len(biases), 1), bias.chunk(len(biases)), out.chunk(len(biases), 1)
    for i, table in enumerate(biases):
        qkv = dense.forward(x, weights[i], offsets[i], None, nothing, nothing, dense.NORM, eps, bf16)
        regional.forward(qkv, table, dilations[i], scale, outputs[i])
        del qkv
    return out
