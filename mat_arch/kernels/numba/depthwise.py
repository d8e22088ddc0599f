"""Depth-wise convolutions, with a different kernel size for each group of channels.

For each column of a channel's kernel, the tile's rows and those above and below it are loaded once, and every tap of
the column uses them. Filters are one flat tensor: for each channel, its size × size weights and then its bias.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from numba import float32
from torch import Tensor

from mat_arch.kernels.numba.launch import Kernel, View, step, task_range
from mat_arch.kernels.numba.memory import new_planes, scratch_space, thread_sums
from mat_arch.kernels.numba.simd import (
    LANES,
    at,
    column_numbers,
    correlate,
    full,
    get,
    lane_numbers,
    load,
    matmul,
    prefetch,
    put,
    scalars,
    store,
    transpose,
)
from mat_arch.kernels.numba.tiles import ROWS, channel, count_tiles, fetch, inside, locate, read, write


class Groups(NamedTuple):
    """The kernel size and number of channels of each group. With `skip`, the input is added to the output."""

    sizes: tuple[int, ...] = ()
    widths: tuple[int, ...] = ()
    skip: bool = False

    def __str__(self) -> str:
        return "_".join(map(str, (*self.sizes, *self.widths, self.skip)))


class Filters(NamedTuple):
    groups: Groups
    values: Tensor


def join(weights: Sequence[Tensor], biases: Sequence[Tensor], skip: bool) -> Filters:
    """Pack the weights and biases of `nn.Conv2d` layers, one layer for each group, into `Filters`."""
    groups = Groups(tuple(weight.shape[2] for weight in weights), tuple(map(len, weights)), skip)
    rows = (torch.cat([weight.flatten(1), bias[:, None]], 1) for weight, bias in zip(weights, biases, strict=True))
    return Filters(groups, torch.cat([group.flatten() for group in rows]))


def split(groups: Groups, values: Tensor) -> list[Tensor]:
    """Undo `join`: return the weights, then the biases."""
    weights, biases = [], []
    for size, width in zip(groups.sizes, groups.widths, strict=True):
        rows, values = values[: width * (size**2 + 1)].view(width, -1), values[width * (size**2 + 1) :]
        weights.append(rows[:, :-1].reshape(width, 1, size, size))
        biases.append(rows[:, -1])
    return [*weights, *biases]


def _for_each_group(groups: Groups, make: Callable[[int, int, int, int, bool], Any]) -> Any:
    """Return a step that runs `make(size, first channel, width, filter offset, skip)`'s step for each group."""

    def then(first: Any, second: Any) -> Any:
        @step
        def both(*arguments: Any) -> None:
            first(*arguments)
            second(*arguments)

        return both

    steps, channels, filters = step(lambda *_: None), 0, 0
    for size, width in zip(groups.sizes, groups.widths, strict=True):
        steps = then(steps, make(size, channels, width, filters, groups.skip))
        channels, filters = channels + width, filters + width * (size**2 + 1)
    return steps


@cache
def _column_reader(size: int) -> Any:
    reach, tall = size // 2, ROWS + size - 1

    @step
    def read_column(x: View, b: int, c: int, top: int, left: int) -> Any:
        """Load the tile at (top, left), with `reach` more rows above and below."""
        start, lanes = at(x, (b, c, top - reach, left)), lane_numbers() + float32(left)
        mask = (lanes >= 0.0) & (lanes < float32(x.shape[3]))
        if reach <= top <= x.shape[2] - ROWS - reach:
            return load(start, 1, tall, 0, x.steps[2], mask)
        rows = column_numbers(tall) + float32(top - reach)
        return load(start, 1, tall, 0, x.steps[2], mask & (rows >= 0.0) & (rows < float32(x.shape[2])))

    return read_column


def _filter_group(size: int, first: int, width: int, offset: int, skip: bool) -> Any:
    """Return a step that convolves one group's channels on a tile, and writes them to a panel."""
    read_column, reach, taps = _column_reader(size), size // 2, size**2

    @step
    def filter_group(x: View, tile: int, filters: View, panel: Any) -> None:
        b, top, left = locate(x, tile)
        far_b, far_top, far_left = locate(x, tile + 2)
        weights, mask = filters.data + offset, inside(x, top, left)
        for c in range(first, first + width):
            for row in range(-reach, ROWS + reach):
                prefetch(at(x, (far_b, c, far_top + row, far_left)))
            total = full(1, ROWS, weights[taps])
            if skip:
                total = total + read(x, b, c, top, left, mask)
            for j in range(size):
                column = read_column(x, b, c, top, left + j - reach)
                total = total + correlate(column, scalars(weights + j, size, size, size))
            put(panel, c, total)
            weights = weights + (taps + 1)

    return filter_group


def _filter_group_backward(size: int, first: int, width: int, offset: int, skip: bool) -> Any:
    read_column, reach, taps = _column_reader(size), size // 2, size**2

    @step
    def filter_group_backward(dy: View, x: View, tile: int, filters: View, dx: View, sums: Any) -> None:
        """Correlate each column of `dy` with the flipped weights to get `dx`, and with `x` to get their gradients."""
        b, top, left = locate(x, tile)
        far_b, far_top, far_left = locate(x, tile + 2)
        mask, every = inside(x, top, left), full(1, 1, 0.0) < 1.0
        for c in range(first, first + width):
            for row in range(-reach, ROWS + reach):
                prefetch(at(dy, (far_b, c, far_top + row, far_left)))
            fetch(x, far_b, c, far_top, far_left)
            fetch(dx, far_b, c, far_top, far_left)
            bias = offset + (c - first) * (taps + 1) + taps
            inputs, centre = transpose(read(x, b, c, top, left, mask)), read(dy, b, c, top, left, mask)
            total = centre if skip else full(1, ROWS, 0.0)
            for j in range(size):
                column, tap = read_column(dy, b, c, top, left + j - reach), bias - 1 - j
                total = total + correlate(column, scalars(filters.data + tap, size, -size, size))
                grads = load(sums + tap * LANES, 1, size, 0, -size * LANES, every) + correlate(column, inputs)
                store(sums + tap * LANES, grads, 0, -size * LANES, every)
            put(sums, bias, matmul(centre, full(ROWS, 1, 1.0), get(sums, bias, 1, 1)))
            write(dx, b, c, top, left, mask, total)

    return filter_group_backward


@cache
def gatherer(groups: Groups) -> Any:
    """Return a step with arguments (x, tile, filters, panel) that writes one tile of the convolution to the panel."""
    return _for_each_group(groups, _filter_group)


@cache
def kernels(groups: Groups) -> tuple[Kernel, Kernel]:
    """Return the forward and backward kernels for these groups."""
    gather_filtered, tile_backward = gatherer(groups), _for_each_group(groups, _filter_group_backward)

    def depthwise(part: int, parts: int, x: View, filters: View, y: View, scratch: View) -> None:
        panel = at(scratch, (part,))
        for tile in task_range(count_tiles(y), part, parts):
            b, top, left = locate(y, tile)
            gather_filtered(x, tile, filters, panel)
            mask = inside(y, top, left)
            for c in range(y.shape[1]):
                write(y, b, c, top, left, mask, channel(panel, c))
                fetch(y, b, c, top, left + LANES)

    def depthwise_backward(part: int, parts: int, dy: View, x: View, filters: View, dx: View, sums: View) -> None:
        for tile in task_range(count_tiles(x), part, parts):
            tile_backward(dy, x, tile, filters, dx, at(sums, (part,)))

    return Kernel(depthwise, groups), Kernel(depthwise_backward, groups)


def forward(x: Tensor, filters: Filters) -> Tensor:
    if sum(filters.groups.widths) != x.shape[1]:
        raise ValueError(f"filters for {sum(filters.groups.widths)} channels do not fit the input {tuple(x.shape)}")
    y = new_planes(x, x.shape[1])
    kernels(filters.groups)[0](x, filters.values, y, scratch_space(x.shape[1], ROWS, LANES))
    return y


def backward(dy: Tensor, x: Tensor, filters: Filters) -> tuple[Tensor, list[Tensor]]:
    """Return the gradient of `x`, and a list of the gradients of the layers' weights and biases."""
    dx, sums = new_planes(x, x.shape[1]), thread_sums(len(filters.values), LANES)
    kernels(filters.groups)[1](dy, x, filters.values, dx, sums)
    return dx, split(filters.groups, sums.sum((0, 2)))
