"""Runs every kernel on a small input, forward and backward, and compares it with the arch file's plain layers."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from mat_arch.archs.mat_arch import MA, MAB, MSConvStar, Operations
from mat_arch.kernels.triton import attention_ops
from mat_arch.kernels.triton.layers import attention_block, star_block
from mat_arch.kernels.triton.runtime import on

# Limits on ‖error‖ / ‖value‖. Rounding causes half of these or less, and a wrong index causes about 1.
TOLERANCE = {torch.float32: 5e-5, torch.float16: 1e-2, torch.bfloat16: 8e-2}

# The check covers MAT-light's head size, a dense and a dilated window, and complete and partial tiles.
PIXELS, DILATIONS, HEAD_DIM = (1, 7, 11), [1, 2], 10
HEADS, WINDOW_SIZES, DEPTHWISE_SIZES = 2, [5, 3], [1, 3]


class FusedMAB(MAB):
    """A MAB that calls the kernels directly, because the dispatcher is waiting for this check."""

    def forward(self, x: Tensor) -> Tensor:
        x = attention_block(x.permute(0, 3, 1, 2), self.norm1, self.attn)
        return star_block(x, self.norm2, self.ffn).permute(0, 2, 3, 1)


def check_block(device: torch.device, dtype: torch.dtype) -> str | None:
    """Return what any of the kernels gets wrong on `device` in `dtype`, or None if all are right."""

    def build(fused: bool) -> nn.Module:
        channels, ops = HEADS * HEAD_DIM, Operations()
        attn, ffn = MA(channels, DILATIONS, ops, HEADS, WINDOW_SIZES), MSConvStar(channels, 2, DEPTHWISE_SIZES)
        return (FusedMAB if fused else MAB)(channels, attn, ffn, ops)

    return _find_failure(build, HEADS * HEAD_DIM, device, dtype)


def check_heads(device: torch.device, dtype: torch.dtype, head_dim: int, biased: bool) -> str | None:
    """Return what the attention kernels get wrong for this head size, or None. Each head size has its own kernels."""

    def build(fused: bool) -> nn.Module:
        ops: Any = attention_ops if fused else Operations()
        return MA(HEADS * head_dim, DILATIONS, ops, HEADS, WINDOW_SIZES, position_bias=biased)

    reason = _find_failure(build, HEADS * head_dim, device, dtype)
    return reason and f"with heads of {head_dim} channels, {reason}"


def _find_failure(
    build: Callable[[bool], nn.Module], channels: int, device: torch.device, dtype: torch.dtype
) -> str | None:
    """Compare the fused layer `build(True)` with the plain one `build(False)`, and describe any difference."""

    def compare() -> dict[str, float]:
        with torch.device("meta"):  # draws nothing from the user's random numbers
            modules = build(False), build(True)
        with on(device):  # a new thread starts on GPU 0, which may be another process's
            return relative_errors(*modules, (*PIXELS, channels), device, dtype)

    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():  # the check would fail, and be remembered
        raise RuntimeError(f"MAT checks its kernels at first use: call it once in {dtype} before you capture a graph")
    try:
        # A new thread has none of the caller's modes: inference, autocast, checkpointing or tracing.
        with ThreadPoolExecutor(1) as thread:
            errors = thread.submit(compare).result()
    except Exception as error:  # an untested compiler or driver may raise anything
        return f"in {dtype} its kernels fail to build or run ({type(error).__name__}: {error})"
    for name, size in errors.items():
        # The user may have let cuBLAS use TF32, which has the precision of fp16.
        if not size <= max(TOLERANCE[dtype], TOLERANCE[torch.float16]):
            return f"in {dtype} its {name} differs from the torch back end's by {size:.1e}"
    return None


def relative_errors(
    plain: nn.Module, fast: nn.Module, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype
) -> dict[str, float]:
    """Return the relative error of the output and each gradient of `fast`, under autocast, against `plain`.

    The input is seeded noise. `plain` runs in fp64 on the CPU, so neither TF32 nor a faulty device can affect it.
    """
    expected = results(randomise(plain).double(), noise(shape).double(), torch.float64)
    found = results(randomise(fast).to(device), noise(shape).to(device), dtype)
    return {name: float((found[name].cpu() - value).norm() / value.norm()) for name, value in expected.items()}


def results(module: nn.Module, x: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the module's output, and the gradients of its dot product with seeded noise, by name."""
    leaves = {"input": x.requires_grad_(), **dict(module.named_parameters())}
    with torch.autocast(x.device.type, dtype, enabled=dtype.itemsize == 2):
        y = module(x)
    with torch.autograd.set_multithreading_enabled(False):  # in a fresh thread, cuBLAS warns that it has no context
        gradients = torch.autograd.grad(y, list(leaves.values()), noise(y.shape, seed=1).to(y))
    return {"result": y.detach()} | {f"gradient of {name}": gradients[i] for i, name in enumerate(leaves)}


def randomise(module: nn.Module) -> nn.Module:
    """Give `module` seeded weights on the CPU, large enough that every layer affects its output."""
    state = {
        name: noise(value.shape, seed=2 + i) / (1 if "rpb" in name else value[0].numel() ** 0.5)
        for i, (name, value) in enumerate(module.state_dict().items())
    }
    module.load_state_dict(state, assign=True)
    return module


def noise(shape: tuple[int, ...], seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu", dtype=torch.float32)
