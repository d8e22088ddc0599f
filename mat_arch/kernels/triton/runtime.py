"""Helpers that all the kernels share: launching, matrix products, rounding, and registration with torch."""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import knobs

INTERPRETED = tl.constexpr(knobs.runtime.interpret)
FP16_MAX = tl.constexpr(65504.0)

if INTERPRETED:  # Outside debug mode, the interpreter's overflow checks report nothing, and take a third of the time.
    from triton.runtime.interpreter import TensorHandle, interpreter_builder

    def _round_to_nearest(values: Any, dtype: Any) -> Any:
        """Narrow floats as a GPU does. The interpreter would cut bf16's last bits off, which adds up in long sums."""
        if dtype.scalar == tl.bfloat16:
            values = TensorHandle(torch.tensor(values.data).bfloat16().float().numpy(), tl.float32)
        return interpreter_builder.cast_impl(values, dtype)

    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
    interpreter_builder.create_fp_trunc = _round_to_nearest

_library = torch.library.Library("mat_arch_triton", "DEF")


def inline(function: Callable[..., Any]) -> Any:
    """Decorate a helper that kernels call. The interpreter skips `triton.jit`, which repeats its setup on each call."""
    return function if INTERPRETED else triton.jit(function)


def ceil_div(length: int, block: int) -> int:
    """Return `triton.cdiv`, which on the host costs as much as a launch's other arithmetic together."""
    return -(-length // block)


def next_power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _is_eager(x: Tensor) -> bool:
    """Return whether nothing records the operations on `x`. Torch's dispatcher, which is slow, is then not needed."""
    return not torch.compiler.is_compiling() and type(x) is Tensor and not torch._C._len_torch_dispatch_stack()


def _define(schema: str, function: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register `function` as a torch operator. `fake` allocates its outputs, for `torch.compile`."""
    name = _library.define(schema)
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"mat_arch_triton::{name}", fake, lib=_library)
    return getattr(torch.ops.mat_arch_triton, name).default


def operator(schema: str, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that makes a step of a backward pass an operator that `torch.compile` can record."""

    def register(function: Callable[..., Any]) -> Any:
        recorded = _define(schema, function, fake)
        return lambda *arguments: (function if _is_eager(arguments[0]) else recorded)(*arguments)

    return register


def differentiable(
    schema: str, function: Callable[..., Any], fake: Callable[..., Any], save: Any, backward: Callable[..., Any]
) -> Callable[..., Any]:
    """Return `function` as an operator with a backward pass. `save` and `backward` are as in `register_autograd`.

    Second derivatives raise an error, because torch would otherwise treat the backward kernels' outputs as constants.
    """

    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.set_materialize_grads(False)
        save(ctx, inputs, output)

    def once(ctx: Any, *gradients: Any) -> Any:
        if gradients[0] is None:
            return tuple([None] * len(each) if isinstance(each, list) else None for each in ctx.needs_input_grad)
        if torch.is_grad_enabled():
            raise NotImplementedError('the triton back end has no second derivatives: build MAT with backend="torch"')
        return backward(ctx, *gradients)

    class Eager(torch.autograd.Function):
        """Takes the arguments twice: with their lists of tensors spread out for autograd, and as one tuple."""

        @staticmethod
        def forward(ctx: Any, *spread: Any) -> Any:
            output = function(*spread[-1])
            setup_context(ctx, spread[-1], output)
            return output

        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> Any:
            return *_spread(once(ctx, *gradients)), None

    recorded = _define(schema, function, fake)
    torch.library.register_autograd(recorded, once, setup_context=setup_context)

    def call(*arguments: Any) -> Any:
        if not _is_eager(arguments[0]):
            return recorded(*arguments)
        return Eager.apply(*_spread(arguments), arguments) if torch.is_grad_enabled() else function(*arguments)

    return call


def _spread(values: Sequence[Any]) -> list[Any]:
    return [each for value in values for each in (value if type(value) is list else (value,))]


def on(device: torch.device) -> Any:
    """Return a context manager that makes `device` the current GPU, and does nothing for a CPU."""
    is_other_gpu = device.type == "cuda" and device.index != torch.cuda.current_device()
    return torch.cuda.device(device) if is_other_gpu else nullcontext()


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: Any, **constants: Any) -> None:
    """Run a kernel on the device of its first argument, which need not be the current one."""
    with on(first.device):
        kernel[grid](first, *arguments, enable_fp_fusion=True, **constants)


@cache
def has_tensor_cores(device: torch.device) -> bool:
    """Return whether Triton multiplies matrices on tensor cores on `device`, as it does from Ampere on."""
    if INTERPRETED:
        return True
    with on(device):
        target = triton.runtime.driver.active.get_current_target()
    return target.backend == "cuda" and target.arch >= 80


@inline
def dot(a, b, total, TENSOR_CORES: tl.constexpr):
    """Return total + a @ b in fp32. For fp32 inputs, tensor cores use three TF32 products, which are as accurate."""
    if not TENSOR_CORES or INTERPRETED:  # the interpreter cannot multiply bf16
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    elif a.dtype == tl.float32:
        total = tl.dot(a, b, total, input_precision="tf32x3")
    else:
        total = tl.dot(a, b, total)
    return total


@inline
def saturate(x, dtype: tl.constexpr):
    """Cast `x` to `dtype`, clamping to fp16's finite range. Not for gradients: a loss scaler must see them overflow."""
    if dtype == tl.float16 and x.dtype != tl.float16:
        x = tl.clamp(x.to(tl.float32), -FP16_MAX, FP16_MAX, propagate_nan=tl.PropagateNan.ALL)
    return x.to(dtype)
