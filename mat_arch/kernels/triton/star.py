"""The middle of MSConvStar in one pass: the depth-wise convolutions, their residual, GELU and the gate.

Features are (B, H, W, groups × WIDTH). `taps` is (rows, WIDTH): for each group in turn, size² rows of weights and a row
of biases. A program has 4 rows × 32 columns of pixels and 32 channels. It keeps a tensor for each row, so that a row
that it has loaded serves every output row within reach.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from mat_arch.kernels.triton.runtime import launch, operator, saturate

ROWS = tl.constexpr(4)
COLUMNS = tl.constexpr(32)
CHANNELS = tl.constexpr(32)  # MAT-light's groups are 30 wide


@triton.jit
def _locate(height, width, WIDTH: tl.constexpr):
    """The program's channels, and its tile as (top row, columns, their pixels in that row, height, width).

    Grid: (tile columns × blocks of channels, tile rows, images).
    """
    BLOCKS: tl.constexpr = (WIDTH + CHANNELS - 1) // CHANNELS
    channel = tl.program_id(0) % BLOCKS * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    x = tl.program_id(0) // BLOCKS * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    top = tl.program_id(1) * ROWS
    return channel, (top, x, (tl.program_id(2).to(tl.int64) * height + top) * width + x, height, width)


@triton.jit
def _row(features, channel, tile, down, right, STRIDE: tl.constexpr, WIDTH: tl.constexpr):
    """Where the tile's top row is after a shift, and which of it is in the image."""
    top, x, pixel, height, width = tile
    inside = (top + down >= 0) & (top + down < height) & (x + right >= 0) & (x + right < width) & (channel < WIDTH)
    return features + (pixel + right) * STRIDE + channel + down * width.to(tl.int64) * STRIDE, inside


@triton.jit
def _load_rows(features, channel, tile, right, HALO: tl.constexpr, STRIDE: tl.constexpr, WIDTH: tl.constexpr):
    """The tile's rows and `HALO` more on either side, shifted to the right, with zeros outside the image."""
    rows = ()
    for i in tl.static_range(ROWS + 2 * HALO):
        place, inside = _row(features, channel, tile, i - HALO, right, STRIDE, WIDTH)
        rows += (tl.load(place, inside, 0.0).to(tl.float32),)
    return rows


@triton.jit
def _store_row(features, channel, tile, down, value, STRIDE: tl.constexpr, WIDTH: tl.constexpr):
    place, inside = _row(features, channel, tile, down, 0, STRIDE, WIDTH)
    tl.store(place, value.to(features.dtype.element_ty), inside)


@triton.jit
def _tap(taps, channel, index, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """A row of `taps`. The residual is one more at the centre."""
    weight = tl.load(taps + index * WIDTH + channel, channel < WIDTH, 0.0).to(tl.float32)
    return weight + tl.where(index == SIZE * SIZE // 2, 1.0, 0.0)


@triton.jit
def _add_products(sums, weight, rows, FIRST: tl.constexpr):
    added = ()
    for i in tl.static_range(ROWS):
        added += (sums[i] + weight * rows[FIRST + i],)
    return added


@triton.jit
def _convolve(hidden, taps, channel, tile, SIZE: tl.constexpr, STRIDE: tl.constexpr, WIDTH: tl.constexpr):
    bias = tl.zeros([COLUMNS, CHANNELS], tl.float32) + _tap(taps, channel, SIZE * SIZE, SIZE, WIDTH)
    sums = (bias, bias, bias, bias)
    for x in range(SIZE):
        rows = _load_rows(hidden, channel, tile, x - SIZE // 2, SIZE // 2, STRIDE, WIDTH)
        for y in tl.static_range(SIZE):
            sums = _add_products(sums, _tap(taps, channel, y * SIZE + x, SIZE, WIDTH), rows, y)
    return sums


@triton.jit(do_not_specialize=["height", "width"])
def star_gate(
    hidden, taps, d_out, out, height, width, SIZES: tl.constexpr, FIRSTS: tl.constexpr, WIDTH: tl.constexpr
):  # fmt: skip
    """Writes GELU(gate) × value or, given `d_out`, the gradients of the gate and the value after their convolutions."""
    PAIRS: tl.constexpr = len(SIZES) // 2
    HALF: tl.constexpr = PAIRS * WIDTH
    channel, tile = _locate(height, width, WIDTH)
    for pair in tl.static_range(PAIRS):
        at = pair * WIDTH
        gates = _convolve(hidden + at, taps + FIRSTS[pair] * WIDTH, channel, tile, SIZES[pair], 2 * HALF, WIDTH)
        values = _convolve(
            hidden + HALF + at, taps + FIRSTS[PAIRS + pair] * WIDTH, channel, tile, SIZES[PAIRS + pair], 2 * HALF, WIDTH
        )
        if d_out is not None:
            gradients = _load_rows(d_out + at, channel, tile, 0, 0, HALF, WIDTH)
        for i in tl.static_range(ROWS):
            gate = gates[i]
            below = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)  # the normal distribution's mass below the gate
            if d_out is None:
                result = saturate(gate * below * values[i], out.dtype.element_ty)
                _store_row(out + at, channel, tile, i, result, HALF, WIDTH)
            else:
                slope = below + gate * tl.exp(-0.5 * gate * gate) * 0.3989422804014327
                _store_row(out + at, channel, tile, i, gradients[i] * values[i] * slope, 2 * HALF, WIDTH)
                _store_row(out + HALF + at, channel, tile, i, gradients[i] * gate * below, 2 * HALF, WIDTH)


@triton.jit
def _store_sum(parts, channel, index, values, WIDTH: tl.constexpr):
    tl.store(parts + index * WIDTH + channel, tl.sum(values, 0, keep_dims=True), channel < WIDTH)


@triton.jit
def _convolve_backward(
    hidden, taps, d_sums, d_hidden, parts, channel, tile, SIZE: tl.constexpr, STRIDE: tl.constexpr, WIDTH: tl.constexpr
):
    """One load of the shifted gradient serves the gradients of both the input and the tap."""
    inputs = _load_rows(hidden, channel, tile, 0, 0, STRIDE, WIDTH)
    zero = tl.zeros([COLUMNS, CHANNELS], tl.float32)
    sums = (zero, zero, zero, zero)
    for x in range(SIZE):
        rows = _load_rows(d_sums, channel, tile, SIZE // 2 - x, SIZE // 2, STRIDE, WIDTH)
        for y in tl.static_range(SIZE):
            sums = _add_products(sums, _tap(taps, channel, y * SIZE + x, SIZE, WIDTH), rows, SIZE - 1 - y)
            products = inputs[0] * rows[SIZE - 1 - y]
            for i in tl.static_range(1, ROWS):
                products += inputs[i] * rows[SIZE - 1 - y + i]
            _store_sum(parts, channel, y * SIZE + x, products, WIDTH)
    own = _load_rows(d_sums, channel, tile, 0, 0, STRIDE, WIDTH)
    _store_sum(parts, channel, SIZE * SIZE, own[0] + own[1] + own[2] + own[3], WIDTH)
    for i in tl.static_range(ROWS):
        _store_row(d_hidden, channel, tile, i, sums[i], STRIDE, WIDTH)


@triton.jit(do_not_specialize=["height", "width"])
def star_taps_backward(
    hidden, taps, d_sums, d_hidden, parts, height, width, SIZES: tl.constexpr, FIRSTS: tl.constexpr, WIDTH: tl.constexpr
):  # fmt: skip
    """Writes the gradient of `hidden`, and this tile's part of that of `taps`."""
    BLOCKS: tl.constexpr = (WIDTH + CHANNELS - 1) // CHANNELS
    channel, tile = _locate(height, width, WIDTH)
    part = (tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * (tl.num_programs(0) // BLOCKS)
    parts += (part + tl.program_id(0) // BLOCKS) * (FIRSTS[len(SIZES)] * WIDTH)
    for group in tl.static_range(len(SIZES)):
        at, first = group * WIDTH, FIRSTS[group] * WIDTH
        _convolve_backward(
            hidden + at, taps + first, d_sums + at, d_hidden + at, parts + first, channel, tile,
            SIZES[group], len(SIZES) * WIDTH, WIDTH,
        )  # fmt: skip


def star(hidden: Tensor, layers: Sequence[nn.Conv2d]) -> Tensor:
    """(B, H, W, C) to (B, H, W, C / 2), given the convolutions of an even number of equal groups."""
    taps = torch.cat([rows for layer in layers for rows in (layer.weight.flatten(1).T, layer.bias[None])])  # type: ignore[index]
    return _star(hidden, taps, [layer.kernel_size[0] for layer in layers])


def _plan(hidden: Tensor, sizes: list[int]) -> tuple[tuple[int, ...], int, tuple[Any, ...]]:
    """The grid, the number of tiles, and the arguments that both kernels end with."""
    batch, height, width, channels = hidden.shape
    share = channels // len(sizes)
    rows, columns = triton.cdiv(height, ROWS.value), triton.cdiv(width, COLUMNS.value)
    firsts = tuple(accumulate((size**2 + 1 for size in sizes), initial=0))
    grid = (columns * triton.cdiv(share, CHANNELS.value), rows, batch)
    return grid, batch * rows * columns, (height, width, tuple(sizes), firsts, share)


def _result(hidden: Tensor, *rest: Any) -> Tensor:
    return hidden.new_empty(*hidden.shape[:3], hidden.shape[3] // 2)


@operator("star(Tensor hidden, Tensor taps, int[] sizes) -> Tensor", _result)
def _star(hidden: Tensor, taps: Tensor, sizes: list[int]) -> Tensor:
    out = _result(hidden)
    grid, _, shared = _plan(hidden, sizes)
    launch(star_gate, grid, hidden.contiguous(), taps.contiguous(), None, out, *shared)
    return out


def _gradients(d_out: Any, hidden: Tensor, taps: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return hidden.new_empty(hidden.shape), taps.new_empty(taps.shape, dtype=torch.float32)


@operator("star_backward(Tensor d_out, Tensor hidden, Tensor taps, int[] sizes) -> (Tensor, Tensor)", _gradients)
def _star_backward(d_out: Tensor, hidden: Tensor, taps: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
    d_hidden, d_taps = _gradients(d_out, hidden, taps)
    grid, tiles, shared = _plan(hidden, sizes)
    inputs = (hidden.contiguous(), taps.contiguous())
    d_sums, parts = torch.empty_like(d_hidden), d_taps.new_empty(tiles, *taps.shape)
    launch(star_gate, grid, *inputs, d_out.contiguous(), d_sums, *shared)
    launch(star_taps_backward, grid, *inputs, d_sums, d_hidden, parts, *shared)
    return d_hidden, torch.sum(parts, 0, out=d_taps)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    hidden, taps, ctx.sizes = inputs
    ctx.save_for_backward(hidden, taps)


def _backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    return *_star_backward(d_out, *ctx.saved_tensors, ctx.sizes), None


torch.library.register_autograd(_star, _backward, setup_context=_save)
