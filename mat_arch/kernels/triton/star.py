"""The middle of MSConvStar in one kernel: the depth-wise convolutions, their residual, GELU and the gate.

Features are (B, H, W, groups × WIDTH). `taps` is (rows, WIDTH): each group has size² rows of weights and then a row of
biases. Each program takes 8 rows × 16 columns of pixels and 32 channels. It keeps one tensor for each row, so that a
loaded row is reused by every output row that needs it.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from mat_arch.kernels.triton.runtime import (
    ceil_div,
    differentiable,
    inline,
    launch,
    operator,
    saturate,
)

ROWS = tl.constexpr(8)
COLUMNS = tl.constexpr(16)
CHANNELS = tl.constexpr(32)  # MAT-light's groups are 30 wide


@inline
def _locate(height, width, GROUPS: tl.constexpr, WIDTH: tl.constexpr):
    """Return the program's group, its channels in the group, its tile, and the index of that tile.

    A tile is (top row, columns, their pixels in that row, height, width).
    Grid: (tile columns × blocks of channels × groups, tile rows, images).
    """
    BLOCKS: tl.constexpr = (WIDTH + CHANNELS - 1) // CHANNELS
    # Two channels to a thread: with more, a warp's 4-byte loads would scatter over four times the cache lines.
    channel = tl.max_contiguous(tl.multiple_of(tl.arange(0, CHANNELS), 2), 2)[None, :]
    channel += tl.program_id(0) // GROUPS % BLOCKS * CHANNELS
    image, row, column = tl.program_id(2).to(tl.int64), tl.program_id(1), tl.program_id(0) // (GROUPS * BLOCKS)
    x = column * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    pixel = (image * height + row * ROWS) * width + x
    x = tl.where(channel < WIDTH, x, -(1 << 30))  # spare channels count as outside the image
    number = (image * tl.num_programs(1) + row) * (tl.num_programs(0) // (GROUPS * BLOCKS)) + column
    return tl.program_id(0) % GROUPS, channel, (row * ROWS, x, pixel, height, width), number


@inline
def _row(features, channel, tile, down, right, STRIDE: tl.constexpr):
    """Return the addresses of the tile's top row after a shift, and a mask of those inside the image.

    The mask costs only one comparison for each load.
    """
    top, x, pixel, height, width = tile
    inside = (x + right).to(tl.uint32) < tl.where((top + down >= 0) & (top + down < height), width, 0).to(tl.uint32)
    return features + (pixel + right) * STRIDE + channel + down * width.to(tl.int64) * STRIDE, inside


@inline
def _load_rows(features, channel, tile, right, HALO: tl.constexpr, STRIDE: tl.constexpr):
    """Load the tile's rows and `HALO` more above and below, shifted by `right`, with zeros outside the image."""
    rows = ()
    for i in tl.static_range(ROWS + 2 * HALO):
        place, inside = _row(features, channel, tile, i - HALO, right, STRIDE)
        rows += (tl.load(place, inside, 0.0).to(tl.float32),)
    return rows


@inline
def _store_row(features, channel, tile, down, value, STRIDE: tl.constexpr):
    place, inside = _row(features, channel, tile, down, 0, STRIDE)
    tl.store(place, value.to(features.dtype.element_ty), inside)


@inline
def _tap(taps, channel, Y: tl.constexpr, x, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """Load the weights at (Y, x), or the biases at (SIZE, 0). Adding 1 to the centre weight gives the residual."""
    weight = tl.load(taps + (Y * SIZE + x) * WIDTH + channel, channel < WIDTH, 0.0).to(tl.float32)
    if Y == SIZE // 2:
        weight += tl.where(x == SIZE // 2, 1.0, 0.0)
    return weight


@inline
def _filled(value):
    """Return a tuple of `ROWS` rows filled with `value`."""
    rows = ()
    for _ in tl.static_range(ROWS):
        rows += (tl.zeros([COLUMNS, CHANNELS], tl.float32) + value,)
    return rows


@inline
def _add_products(sums, weight, rows, FIRST: tl.constexpr):
    """Return sums[i] + weight × rows[FIRST + i] for each row i of the tile."""
    added = ()
    for i in tl.static_range(ROWS):
        added += (sums[i] + weight * rows[FIRST + i],)
    return added


@inline
def _convolve(hidden, taps, channel, tile, SIZE: tl.constexpr, STRIDE: tl.constexpr, WIDTH: tl.constexpr):
    """Return the tile's rows after one group's depth-wise convolution and its residual."""
    sums = _filled(_tap(taps, channel, SIZE, 0, SIZE, WIDTH))
    for x in range(SIZE):
        rows = _load_rows(hidden, channel, tile, x - SIZE // 2, SIZE // 2, STRIDE)
        for y in tl.static_range(SIZE):
            sums = _add_products(sums, _tap(taps, channel, y, x, SIZE, WIDTH), rows, y)
    return sums


@inline
def _normal_cdf_pdf(x):
    """Return the standard normal CDF at x, within 1e-7 (Abramowitz and Stegun 26.2.17), and the density at x.

    It takes a third of the instructions of `tl.erf`.
    """
    density = tl.exp2(x * x * -0.7213475204444817) * 0.3989422804014327
    t = 1 / (1 + 0.2316419 * tl.abs(x))
    tail = density * t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    return tl.where(x < 0, tail, 1 - tail), density


@inline
def _gate(
    hidden, taps, d_out, out, channel, tile,
    PAIR: tl.constexpr, SIZES: tl.constexpr, FIRSTS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Compute `star_gate` for one pair of groups: one of gates and one of values."""
    OTHER: tl.constexpr = PAIR + len(SIZES) // 2
    HALF: tl.constexpr = len(SIZES) // 2 * WIDTH
    hidden += PAIR * WIDTH
    out += PAIR * WIDTH
    values = _convolve(hidden + HALF, taps + FIRSTS[OTHER] * WIDTH, channel, tile, SIZES[OTHER], 2 * HALF, WIDTH)
    gates = _convolve(hidden, taps + FIRSTS[PAIR] * WIDTH, channel, tile, SIZES[PAIR], 2 * HALF, WIDTH)
    if d_out is not None:
        gradients = _load_rows(d_out + PAIR * WIDTH, channel, tile, 0, 0, HALF)
    for i in tl.static_range(ROWS):
        cdf, density = _normal_cdf_pdf(gates[i])
        if d_out is None:
            _store_row(out, channel, tile, i, saturate(gates[i] * cdf * values[i], out.dtype.element_ty), HALF)
        else:
            _store_row(out, channel, tile, i, gradients[i] * values[i] * (cdf + gates[i] * density), 2 * HALF)
            _store_row(out + HALF, channel, tile, i, gradients[i] * gates[i] * cdf, 2 * HALF)


@triton.jit(do_not_specialize=["height", "width"])
def star_gate(hidden, taps, d_out, out, height, width, SIZES: tl.constexpr, FIRSTS: tl.constexpr, WIDTH: tl.constexpr):
    """Write GELU(gate) × value or, given `d_out`, the gradients of the gate and the value after their convolutions."""
    pair, channel, tile, _ = _locate(height, width, len(SIZES) // 2, WIDTH)
    for i in tl.static_range(len(SIZES) // 2):
        if pair == i:
            _gate(hidden, taps, d_out, out, channel, tile, i, SIZES, FIRSTS, WIDTH)


@inline
def _store_sum(parts, channel, index, values, WIDTH: tl.constexpr):
    tl.store(parts + index * WIDTH + channel, tl.sum(values, 0, keep_dims=True), channel < WIDTH)


@inline
def _convolve_backward(
    hidden, taps, d_sums, d_hidden, parts, channel, tile, SIZE: tl.constexpr, STRIDE: tl.constexpr, WIDTH: tl.constexpr
):
    """Write the gradients of one group's input and taps. Each load of the shifted output gradient serves both."""
    inputs = _load_rows(hidden, channel, tile, 0, 0, STRIDE)
    sums = _filled(0.0)
    for x in range(SIZE):
        rows = _load_rows(d_sums, channel, tile, SIZE // 2 - x, SIZE // 2, STRIDE)
        for y in tl.static_range(SIZE):
            sums = _add_products(sums, _tap(taps, channel, y, x, SIZE, WIDTH), rows, SIZE - 1 - y)
            products = inputs[0] * rows[SIZE - 1 - y]
            for i in tl.static_range(1, ROWS):
                products += inputs[i] * rows[SIZE - 1 - y + i]
            _store_sum(parts, channel, y * SIZE + x, products, WIDTH)
    own = _load_rows(d_sums, channel, tile, 0, 0, STRIDE)
    total = tl.zeros([COLUMNS, CHANNELS], tl.float32)
    for i in tl.static_range(ROWS):
        _store_row(d_hidden, channel, tile, i, sums[i], STRIDE)
        total += own[i]
    _store_sum(parts, channel, SIZE * SIZE, total, WIDTH)


@triton.jit(do_not_specialize=["height", "width"])
def star_taps_backward(
    hidden, taps, d_sums, d_hidden, parts, height, width, SIZES: tl.constexpr, FIRSTS: tl.constexpr, WIDTH: tl.constexpr
):  # fmt: skip
    """Write the gradient of `hidden`, and this tile's partial sum of the gradient of `taps`."""
    group, channel, tile, number = _locate(height, width, len(SIZES), WIDTH)
    parts += number * (FIRSTS[len(SIZES)] * WIDTH)
    for i in tl.static_range(len(SIZES)):
        if group == i:
            _convolve_backward(
                hidden + i * WIDTH, taps + FIRSTS[i] * WIDTH, d_sums + i * WIDTH, d_hidden + i * WIDTH,
                parts + FIRSTS[i] * WIDTH, channel, tile, SIZES[i], len(SIZES) * WIDTH, WIDTH,
            )  # fmt: skip


def star(hidden: Tensor, layers: Sequence[nn.Conv2d]) -> Tensor:
    """Return GELU(gate) × value, from (B, H, W, C) to (B, H, W, C / 2).

    `layers` are the depth-wise convolutions of an even number of groups of equal width.
    """
    taps = torch.cat([rows for layer in layers for rows in (layer.weight.flatten(1).T, layer.bias[None])])  # type: ignore[index]
    return _star(hidden, taps, tuple([layer.kernel_size[0] for layer in layers]))


def _launch(kernel: Any, groups: int, sizes: list[int], hidden: Tensor, *tensors: Tensor | None, warps: int) -> None:
    batch, height, width, channels = hidden.shape
    group_width = channels // len(sizes)
    firsts = tuple(accumulate((size**2 + 1 for size in sizes), initial=0))
    across = ceil_div(width, COLUMNS.value) * ceil_div(group_width, CHANNELS.value) * groups
    grid = (across, ceil_div(height, ROWS.value), batch)
    launch(kernel, grid, hidden, *tensors, height, width, tuple(sizes), firsts, group_width, num_warps=warps)


def _empty_output(hidden: Tensor, *rest: Any) -> Tensor:
    return hidden.new_empty(*hidden.shape[:3], hidden.shape[3] // 2)


def _forward(hidden: Tensor, taps: Tensor, sizes: list[int]) -> Tensor:
    if taps.shape[0] != sum(size**2 + 1 for size in sizes) or taps.shape[1] * len(sizes) != hidden.shape[3]:
        raise ValueError(f"{len(sizes)} groups of {taps.shape[1]} filters do not fit {hidden.shape[3]} channels")
    out = _empty_output(hidden)
    _launch(star_gate, len(sizes) // 2, sizes, hidden.contiguous(), taps.contiguous(), None, out, warps=8)
    return out


def _empty_gradients(d_out: Any, hidden: Tensor, taps: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return hidden.new_empty(hidden.shape), taps.new_empty(taps.shape, dtype=torch.float32)


@operator("star_backward(Tensor d_out, Tensor hidden, Tensor taps, int[] sizes) -> (Tensor, Tensor)", _empty_gradients)
def _star_backward(d_out: Tensor, hidden: Tensor, taps: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
    d_hidden, d_taps = _empty_gradients(d_out, hidden, taps)
    tiles = len(hidden) * ceil_div(hidden.shape[1], ROWS.value) * ceil_div(hidden.shape[2], COLUMNS.value)
    inputs = (hidden.contiguous(), taps.contiguous())
    d_sums, parts = torch.empty_like(d_hidden), d_taps.new_empty(tiles, *taps.shape)
    _launch(star_gate, len(sizes) // 2, sizes, *inputs, d_out.contiguous(), d_sums, warps=8)
    _launch(star_taps_backward, len(sizes), sizes, *inputs, d_sums, d_hidden, parts, warps=4)
    return d_hidden, torch.sum(parts, 0, out=d_taps)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    hidden, taps, ctx.sizes = inputs
    ctx.save_for_backward(hidden, taps)


def _backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    return *_star_backward(d_out, *ctx.saved_tensors, ctx.sizes), None


_star = differentiable(
    "star(Tensor hidden, Tensor taps, int[] sizes) -> Tensor", _forward, _empty_output, _save, _backward
)
