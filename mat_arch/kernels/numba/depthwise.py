"""Depth-wise convolutions with a size for each channel.

For each column of a channel's kernel, a tile slides down the input: one new row is loaded for `ROWS` multiply-adds.
Filters are one flat tensor, which holds for each channel its size × size weights and then its bias.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from mat_arch.kernels.numba.launch import Kernel, View, share, step
from mat_arch.kernels.numba.memory import new_planes, per_thread
from mat_arch.kernels.numba.simd import (
    LANES,
    at,
    full,
    get,
    lane_numbers,
    load,
    matmul,
    put,
    scalars,
    shift_in,
    transpose,
)
from mat_arch.kernels.numba.tiles import ROWS, count_tiles, fetch, inside, locate, read, write


@step
def first_window(x: View, b: int, c: int, top: int, left: int) -> tuple[Any, Any]:
    """The tile at (top, left), and the mask of its columns."""
    columns = (lane_numbers() >= float(-left)) & (lane_numbers() < float(x.shape[3] - left))
    return read(x, b, c, top, left, inside(x, top, left)), columns


@step
def slide(window: Any, x: View, b: int, c: int, top: int, left: int, columns: Any) -> Any:
    """The tile at (top, left), from the one a row higher."""
    y = top + ROWS - 1
    return shift_in(
        window, load(at(x, (b, c, y, left)), 1, 1, 0, 0, columns) if 0 <= y < x.shape[2] else full(1, 1, 0.0)
    )


@step
def filtered(x: View, b: int, c: int, top: int, left: int, weights: Any, size: int) -> Any:
    """One channel of the convolution, for the tile at (top, left)."""
    total = full(1, ROWS, weights[size * size])
    top -= size // 2
    for dx in range(size):
        column = left + dx - size // 2
        window, columns = first_window(x, b, c, top, column)
        partial = window * weights[dx]
        for dy in range(1, size):
            window = slide(window, x, b, c, top + dy, column, columns)
            partial = partial + window * weights[dy * size + dx]
        total = total + partial
    return total


@step
def gather_filtered(x: View, b: int, top: int, left: int, filters: View, sizes: View, skip: float, panel: Any) -> None:
    """A tile of the convolution plus `skip` times `x`, into a panel."""
    weights, mask = filters.data, inside(x, top, left)
    for c in range(x.shape[1]):
        size = int(sizes.data[c])
        put(panel, c, filtered(x, b, c, top, left, weights, size) + read(x, b, c, top, left, mask) * skip)
        weights = weights + (size * size + 1)


@Kernel
def convolve_depthwise(part: int, parts: int, x: View, filters: View, sizes: View, y: View, scratch: View) -> None:
    panel = at(scratch, (part,))
    for tile in share(count_tiles(y), part, parts):
        b, top, left = locate(y, tile)
        gather_filtered(x, b, top, left, filters, sizes, 0.0, panel)
        mask = inside(y, top, left)
        for c in range(y.shape[1]):
            write(y, b, c, top, left, mask, get(panel, c, 1, ROWS))
            fetch(x, b, c, top, left + 2 * LANES)
            fetch(y, b, c, top, left + LANES)


@Kernel
def convolve_depthwise_backward(
    part: int, parts: int, dy: View, x: View, filters: View, sizes: View, skip: float, dx: View, dfilters: View
) -> None:
    """Each window of `dy` meets a flipped weight for `dx`, and the tile of `x` for that weight's gradient."""
    sums = at(dfilters, (part,))
    for tile in share(count_tiles(x), part, parts):
        b, top, left = locate(x, tile)
        next_b, next_top, next_left = locate(x, tile + 1)
        mask, first = inside(x, top, left), 0
        for c in range(x.shape[1]):
            size = int(sizes.data[c])
            reach, bias = size // 2, first + size * size
            fetch(dy, next_b, c, next_top + reach, next_left + reach)
            fetch(x, next_b, c, next_top, next_left)
            fetch(dx, next_b, c, next_top, next_left)
            inputs, centre = transpose(read(x, b, c, top, left, mask)), read(dy, b, c, top, left, mask)
            total = centre * skip
            for j in range(size):
                column = left + j - reach
                window, columns = first_window(dy, b, c, top - reach - 1, column)
                partial = full(1, ROWS, 0.0)
                for i in range(size):
                    window = slide(window, dy, b, c, top + i - reach, column, columns)
                    tap = bias - 1 - (i * size + j)
                    partial = partial + window * filters.data[tap]
                    put(sums, tap, matmul(window, inputs, get(sums, tap, 1, 1)))
                total = total + partial
            put(sums, bias, matmul(centre, full(ROWS, 1, 1.0), get(sums, bias, 1, 1)))
            write(dx, b, c, top, left, mask, total)
            first = bias + 1


@cache
def _size_table(sizes: tuple[int, ...], widths: tuple[int, ...]) -> Tensor:
    table = [size for size, width in zip(sizes, widths, strict=True) for _ in range(width)]
    return torch.tensor(table, dtype=torch.float32, device="cpu")


def size_table(sizes: Sequence[int], widths: Sequence[int]) -> Tensor:
    """The size of each channel, from those of the groups."""
    return _size_table(tuple(sizes), tuple(widths))


def forward(x: Tensor, filters: Tensor, sizes: Tensor) -> Tensor:
    y = new_planes(x, x.shape[1])
    convolve_depthwise(x, filters, sizes, y, per_thread(x.shape[1], ROWS, LANES))
    return y


def backward(dy: Tensor, x: Tensor, filters: Tensor, sizes: Tensor, skip: float) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and `filters`."""
    dx, sums = new_planes(x, x.shape[1]), per_thread(len(filters), LANES)
    convolve_depthwise_backward(dy, x, filters, sizes, skip, dx, sums)
    return dx, sums.sum((0, 2))
