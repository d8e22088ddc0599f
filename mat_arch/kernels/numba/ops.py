"""Registers the layers of `blocks.py` as torch operators, so that they work with autograd, DDP and `torch.compile`."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from mat_arch.kernels.numba import blocks
from mat_arch.kernels.numba.blocks import Settings
from mat_arch.kernels.numba.launch import BUILD
from mat_arch.kernels.numba.memory import as_planes, margined_width, plane_strides
from mat_arch.kernels.numba.precision import FP32, Precision

LIBRARY = torch.library.Library("mat_arch_numba", "DEF")
SETTINGS = "int[] dilations, float scale, float eps, bool bf16, bool keep"


def _planes(like: Tensor, channels: int, precision: Precision = FP32, margin: bool = False) -> Tensor:
    batch, _, height, width = like.shape
    shape = channels // precision.per_word, height, margined_width(width) if margin else width
    return like.new_empty_strided((batch, *shape), plane_strides(*shape), dtype=precision.saved_as)


def _define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register `run` as a CPU operator, with `fake` to give its output shapes, and return the operator.

    Its overload is named after the sources, because torch.compile's disk cache would not notice that `fake` changed.
    """
    name = f"{name}.build_{BUILD}"
    LIBRARY.define(name + schema)
    LIBRARY.impl(name, run, "CPU")
    torch.library.register_fake(f"{LIBRARY.ns}::{name}", fake, lib=LIBRARY)
    return attrgetter(name)(torch.ops.mat_arch_numba)


def _operator(
    forward: Callable[..., list[Tensor]], backward: Callable[..., list[Tensor]], outputs: Callable[..., list[Tensor]]
) -> Any:
    """Register a forward and a backward pass as one differentiable operator on fp32 tensors, and return it.

    `outputs(x, parameters, settings)` returns empty tensors like the output and each saved feature map.
    """

    def run(x: Tensor, parameters: list[Tensor], residual: Tensor | None, *settings: Any) -> list[Tensor]:
        extra = [] if residual is None else [as_planes(residual)]
        return forward(as_planes(x), parameters, Settings(*settings), *extra)

    def fake(x: Tensor, parameters: list[Tensor], residual: Tensor | None, *settings: Any) -> list[Tensor]:
        return outputs(x, parameters, Settings(*settings))[: None if Settings(*settings).keep else 1]

    def run_backward(
        dy: Tensor, x: Tensor, parameters: list[Tensor], kept: list[Tensor], *settings: Any
    ) -> list[Tensor]:
        kept = [as_planes(tensor.view(torch.float32)) for tensor in kept]
        dx, *grads = backward(as_planes(dy), as_planes(x), parameters, kept, Settings(*settings))
        return [
            dx,
            *(
                like.new_empty(like.shape).copy_(grad.reshape(like.shape))
                for grad, like in zip(grads, parameters, strict=True)
            ),
        ]

    def fake_backward(dy: Tensor, x: Tensor, parameters: list[Tensor], *_: Any) -> list[Tensor]:
        return [_planes(x, x.shape[1]), *(like.new_empty(like.shape) for like in parameters)]

    arguments = "Tensor x, Tensor[] parameters"
    operator = _define(forward.__name__, f"({arguments}, Tensor? residual, {SETTINGS}) -> Tensor[]", run, fake)
    gradient = _define(
        backward.__name__,
        f"(Tensor dy, {arguments}, Tensor[] kept, {SETTINGS}) -> Tensor[]",
        run_backward,
        fake_backward,
    )

    def save_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        x, parameters, residual, *ctx.settings = inputs
        ctx.count, ctx.has_residual = len(parameters), residual is not None
        ctx.save_for_backward(x, *parameters, *output[1:])
        ctx.set_materialize_grads(False)

    def differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
        if grads[0] is None:
            return None, [None] * ctx.count, None, *[None] * len(ctx.settings)
        if torch.is_grad_enabled():
            raise NotImplementedError('the numba back end has no second derivatives: build MAT with backend="torch"')
        x, *saved = ctx.saved_tensors
        dx, *dparameters = gradient(grads[0], x, saved[: ctx.count], saved[ctx.count :], *ctx.settings)
        return dx, dparameters, grads[0] if ctx.has_residual else None, *[None] * len(ctx.settings)

    torch.library.register_autograd(operator, differentiate, setup_context=save_context, lib=LIBRARY)
    return operator


def _attention_outputs(x: Tensor, parameters: list[Tensor], s: Settings) -> list[Tensor]:
    qkv = _planes(x, len(parameters[2]), blocks.attention_precision(x.shape[1], parameters[6:], s), margin=True)
    return [_planes(x, x.shape[1]), qkv, _planes(x, x.shape[1])]


def _star_outputs(x: Tensor, parameters: list[Tensor], s: Settings) -> list[Tensor]:
    return [_planes(x, x.shape[1]), _planes(x, len(parameters[2]), blocks.hidden_precision(parameters, s))]


def _with_channels(channels: Callable[..., list[int]]) -> Callable[..., list[Tensor]]:
    return lambda x, parameters, _: [_planes(x, count) for count in channels(x.shape[1], parameters)]


conv = _operator(blocks.conv, blocks.conv_backward, _with_channels(lambda c, p: [len(p[0])]))
attention = _operator(blocks.attention, blocks.attention_backward, _with_channels(lambda c, p: [c // 3]))
attention_block = _operator(blocks.attention_block, blocks.attention_block_backward, _attention_outputs)
star_block = _operator(blocks.star_block, blocks.star_block_backward, _star_outputs)
filter_block = _operator(
    blocks.filter_block, blocks.filter_block_backward, _with_channels(lambda c, p: [len(p[2])] * 2)
)
local_block = _operator(
    blocks.local_block, blocks.local_block_backward, _with_channels(lambda c, p: [c, *[len(p[0])] * 3])
)
