"""What all the kernels share: launching, matrix products, rounding, and their registration with torch."""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton import knobs  # before Triton 3.4 an ImportError, which the dispatch reports

INTERPRETED = tl.constexpr(knobs.runtime.interpret)
FP16_MAX = tl.constexpr(65504.0)

if INTERPRETED:  # Outside debug mode its overflow checks report nothing, and take a third of the time.
    from triton.runtime.interpreter import interpreter_builder

    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)

_library = torch.library.Library("mat_arch_triton", "DEF")


def inline(function: Callable[..., Any]) -> Any:
    """A function for kernels to call. Given `triton.jit`, the interpreter would set itself up again in each call."""
    return function if INTERPRETED else triton.jit(function)


def operator(schema: str, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Make a function a torch operator. `fake` allocates its results, which is all that `torch.compile` sees of it."""

    def register(function: Callable[..., Any]) -> Any:
        name = _library.define(schema)
        _library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"mat_arch_triton::{name}", fake, lib=_library)
        return getattr(torch.ops.mat_arch_triton, name).default

    return register


def differentiable(forward: Any, backward: Callable[..., Any], save: Callable[..., None]) -> None:
    """Give an operator its backward pass. Torch would differentiate that again as if its kernels were constants."""

    def once(ctx: Any, *gradients: Any) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError('the triton back end has no second derivatives: build MAT with backend="torch"')
        return backward(ctx, *gradients)

    torch.library.register_autograd(forward, once, setup_context=save)


def on(device: torch.device) -> Any:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def launch(kernel: Any, grid: tuple[int, ...], first: torch.Tensor, *arguments: Any, **constants: Any) -> None:
    """Run a kernel on the device of its first argument, which need not be the current one."""
    with on(first.device):
        kernel[grid](first, *arguments, **constants)


@cache
def has_tensor_cores(device: torch.device) -> bool:
    """Whether Triton multiplies matrices on tensor cores there, as it does from Ampere on."""
    if INTERPRETED:
        return True
    with on(device):
        target = triton.runtime.driver.active.get_current_target()
    return target.backend == "cuda" and target.arch >= 80


@inline
def dot(a, b, total, TENSOR_CORES: tl.constexpr):
    """`total` + a @ b in fp32. Three TF32 products stand for one in fp32, and are as exact."""
    if not TENSOR_CORES or INTERPRETED:  # the interpreter cannot multiply bf16
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    elif a.dtype == tl.float32:
        total = tl.dot(a, b, total, input_precision="tf32x3")
    else:
        total = tl.dot(a, b, total)
    return total


@inline
def saturate(x, dtype: tl.constexpr):
    """`x` as `dtype`, stopping at fp16's largest value. Not for gradients: a loss scaler must see their overflow."""
    if dtype == tl.float16 and x.dtype != tl.float16:
        x = tl.clamp(x.to(tl.float32), -FP16_MAX, FP16_MAX, propagate_nan=tl.PropagateNan.ALL)
    return x.to(dtype)
