"""Multi-range attention as a differentiable torch operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mat_arch.archs.mat_arch import window_starts
from mat_arch.kernels.triton import attention_kernels as kernels
from mat_arch.kernels.triton.runtime import (
    ceil_div,
    differentiable,
    has_tensor_cores,
    launch,
    next_power_of_2,
    operator,
)

SIDE = kernels.SIDE.value
SHARED_COPIES = 64  # copies of the bias gradient: enough that atomic additions seldom collide, and quick to sum
TABLE_BLOCK = 1024
MAX_CACHED_SIZES = 256  # image sizes whose leads are cached, at a few kilobytes each

# Each stream has its own copy of the leads: another stream might read it before it is written, or after it is freed.
_recent: dict[tuple[Any, ...], dict[Any, Tensor]] = {}
_captured: set[Tensor] = set()  # never dropped, because a CUDA graph points to them


def attention(
    qkv: Tensor, biases: Sequence[Tensor], sizes: Sequence[int], dilations: Sequence[int], heads: int, scale: float
) -> Tensor:
    """Compute the arch file's `multi_range_attention`."""
    span = max([size * dilations[i] for i, size in enumerate(sizes)])
    if qkv.shape[1] < span or qkv.shape[2] < span:
        raise ValueError(f"the windows span {span} pixels, but the features are {qkv.shape[1]} × {qkv.shape[2]}")
    leads = _cached_leads(qkv, sizes, dilations)
    return _attend(qkv, list(biases), leads, tuple(sizes), tuple(dilations), heads, scale)[0]


def _cached_leads(qkv: Tensor, sizes: Sequence[int], dilations: Sequence[int]) -> Tensor:
    """Return `_window_leads` from a cache, because its dozens of launches would cost more than the attention.

    Under `torch.compile`, which fuses those launches, the cache is not used.
    """
    if torch.compiler.is_compiling() or type(qkv) is not Tensor:
        return _window_leads(qkv, sizes, dilations)
    if len(_recent) > MAX_CACHED_SIZES:
        _recent.clear()
    copies = _recent.setdefault((qkv.device, qkv.shape[1:3], *sizes, *dilations), {})
    if qkv.is_cuda and torch.cuda.is_current_stream_capturing():
        if not copies:
            return _window_leads(qkv, sizes, dilations)  # has no values until the graph runs, so it cannot be cached
        leads = next(iter(copies.values()))  # any will do, because a capture first waits for every stream
        _captured.add(leads)
        return leads
    stream = torch.get_device_module(qkv.device).current_stream(qkv.device)
    if stream not in copies:
        with torch.inference_mode(False):  # or a later training step could not save it
            copies[stream] = _window_leads(qkv, sizes, dilations)
    return copies[stream]


def _window_leads(qkv: Tensor, sizes: Sequence[int], dilations: Sequence[int]) -> Tensor:
    """Return, for each window size and each row and column, how many keys of its window lie before it.

    The shape is (len(sizes) × (H + W),).
    """
    leads = [
        (torch.arange(length, device=qkv.device) - window_starts(length, size, dilations[i], qkv.device))
        // dilations[i]
        for i, size in enumerate(sizes)
        for length in qkv.shape[1:3]
    ]
    return torch.cat(leads).int()


def _strip_table(qkv: Tensor, biases: list[Tensor], sizes: list[int], heads: int) -> Tensor:
    """Return the position biases laid out as the strip table that `attention_kernels.py` describes."""
    max_size = max(sizes)
    entries = max_size * (max_size + SIDE - 1) * (2 * max_size - 1) * SIDE
    # bf16 inputs get an fp16 table too: a bias does not need bf16's range, and fp16 has three more bits of precision.
    table = qkv.new_empty(heads, entries, dtype=torch.float32 if qkv.dtype == torch.float32 else torch.float16)
    grid = (ceil_div(entries, TABLE_BLOCK), heads // len(sizes))
    launch(kernels.strip_table, grid, table, tuple(b.contiguous() for b in biases), tuple(sizes), max_size, TABLE_BLOCK)
    return table


def _plan(qkv: Tensor, sizes: list[int], dilations: list[int], heads: int) -> tuple[tuple[int, ...], dict[str, Any]]:
    """Return the launch grid, and the keyword arguments that all three kernels take."""
    batch, height, width, channels = qkv.shape
    rows, columns = (max(d * ceil_div(length, d * SIDE) for d in dilations) for length in (height, width))
    dim, tensor_cores = channels // (3 * heads), has_tensor_cores(qkv.device)
    padded = max(16, next_power_of_2(dim))
    # Wider heads and dtypes take fewer rows per step, to fit in registers and in the smallest GPUs' shared memory.
    step = (8 if padded < 64 else 4) // (1 if tensor_cores and qkv.dtype != torch.float32 else 2)
    return (columns * heads, rows, batch), {
        "height": height,
        "width": width,
        "SIZES": tuple(sizes),
        "DILATIONS": tuple(dilations),
        "MAX_SIZE": max(sizes),
        "HEADS": heads,
        "DIM": dim,
        "PADDED": padded,
        "STEP": step,
        "TENSOR_CORES": tensor_cores,
        "num_warps": 4,
        "num_stages": 1,  # the loops are too short for a pipeline: other programs hide the loads
    }


def _empty_outputs(qkv: Tensor, biases: Any, leads: Any, sizes: Any, dilations: Any, heads: int, scale: Any) -> Any:
    pixels = qkv.shape[:3]
    return qkv.new_empty(*pixels, qkv.shape[3] // 3), qkv.new_empty(*pixels, heads, dtype=torch.float32)


SETTINGS = "Tensor[] biases, Tensor leads, int[] sizes, int[] dilations, int heads, float scale"


def _forward(
    qkv: Tensor, biases: list[Tensor], leads: Tensor, sizes: list[int], dilations: list[int], heads: int, scale: float
) -> tuple[Tensor, Tensor]:
    if heads % len(sizes) or qkv.shape[3] % (3 * heads):
        raise ValueError(f"{heads} heads in {len(sizes)} groups do not fit {qkv.shape[3]} channels of q, k and v")
    shapes = [(heads // len(sizes), 2 * size - 1, 2 * size - 1) for size in sizes]
    if biases and [bias.shape for bias in biases] != shapes:
        raise ValueError(f"position biases do not fit the window sizes {sizes}, which need the shapes {shapes}")
    out, log_sums = _empty_outputs(qkv, biases, leads, sizes, dilations, heads, scale)
    grid, shared = _plan(qkv, sizes, dilations, heads)
    table = _strip_table(qkv, biases, sizes, heads)
    launch(kernels.forward, grid, qkv.contiguous(), table, leads, out, log_sums, scale, **shared)
    return out, log_sums


def _empty_gradients(
    d_out: Any, out: Any, log_sums: Any, qkv: Tensor, biases: Any, leads: Any, sizes: Any, dilations: Any, *rest: Any
) -> tuple[Tensor, Tensor]:
    span = 2 * max(sizes) - 1
    return qkv.new_empty(qkv.shape), log_sums.new_empty(log_sums.shape[3], span, span)


@operator(
    f"attention_backward(Tensor d_out, Tensor out, Tensor log_sums, Tensor qkv, {SETTINGS}) -> (Tensor, Tensor)",
    _empty_gradients,
)
def _attend_backward(
    d_out: Tensor, out: Tensor, log_sums: Tensor, qkv: Tensor,
    biases: list[Tensor], leads: Tensor, sizes: list[int], dilations: list[int], heads: int, scale: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return the gradients of qkv and of each head's bias, which fills a corner of a table for the largest window."""
    d_qkv, d_bias = _empty_gradients(d_out, out, log_sums, qkv, biases, leads, sizes, dilations)
    grid, shared = _plan(qkv, sizes, dilations, heads)
    # In deterministic mode each program has its own copy, so the sums do not depend on which program runs first.
    copies = grid[0] // heads * grid[1] * grid[2] if torch.are_deterministic_algorithms_enabled() else SHARED_COPIES
    parts = d_bias.new_zeros(copies if biases else 0, *d_bias.shape)
    inputs = (qkv.contiguous(), _strip_table(qkv, biases, sizes, heads), leads)
    rest = (log_sums.contiguous(), d_out.contiguous(), torch.empty_like(log_sums), d_qkv)
    sums = parts if biases else None
    launch(kernels.backward_queries, grid, *inputs, out.contiguous(), *rest, sums, copies, scale, **shared)
    reach = next_power_of_2(SIDE + 2 * (max(sizes) - 1))
    launch(kernels.backward_keys, grid, *inputs, *rest, scale, REACH=reach, **shared)
    return d_qkv, torch.sum(parts, 0, out=d_bias)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    qkv, biases, leads, *ctx.settings = inputs
    ctx.save_for_backward(*output, qkv, leads, *biases)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, d_out: Tensor, _: Any) -> tuple[Any, ...]:
    out, log_sums, qkv, leads, *biases = ctx.saved_tensors
    d_qkv, d_bias = _attend_backward(d_out, out, log_sums, qkv, biases, leads, *ctx.settings)
    d_biases = [
        d_bias.chunk(len(biases))[i][:, : bias.shape[1], : bias.shape[2]].to(bias.dtype).contiguous()
        for i, bias in enumerate(biases)
    ]
    return d_qkv, d_biases, None, None, None, None, None


_attend = differentiable(
    f"attention(Tensor qkv, {SETTINGS}) -> (Tensor, Tensor)", _forward, _empty_outputs, _save, _backward
)
