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

from mat_arch.kernels.numba import panels
from mat_arch.kernels.numba.launch import Kernel, View, step, task_range
from mat_arch.kernels.numba.memory import new_planes, scratch_space, thread_sums
from mat_arch.kernels.numba.precision import FP32, Precision
from mat_arch.kernels.numba.simd import (
    LANES,
    at,
    column_numbers,
    correlate,
    full,
    lane_numbers,
    load,
    matmul,
    prefetch,
    put,
    scalar_grid,
    store,
)
from mat_arch.kernels.numba.tiles import ROWS, ceil_div, channel, count_tiles, fetch, inside, locate, read, write

AHEAD = 2  # channels by which the backward pass prefetches


class Groups(NamedTuple):
    """The kernel size and number of channels of each group. With `skip`, the input is added to the output.

    The input and the gradients are packed in words of `precision`.
    """

    sizes: tuple[int, ...] = ()
    widths: tuple[int, ...] = ()
    skip: bool = False
    precision: Precision = FP32

    def __str__(self) -> str:
        return "_".join(map(str, (*self.sizes, *self.widths, self.skip, self.precision)))


class Filters(NamedTuple):
    groups: Groups
    values: Tensor


def join(weights: Sequence[Tensor], biases: Sequence[Tensor], skip: bool, precision: Precision = FP32) -> Filters:
    """Pack the weights and biases of `nn.Conv2d` layers, one layer for each group, into `Filters`."""
    sizes, widths = tuple(weight.shape[2] for weight in weights), tuple(weight.shape[0] for weight in weights)
    groups = Groups(sizes, widths, skip, precision.or_fp32_if_odd(*widths))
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


def _for_each_group(groups: Groups, make: Callable[[Groups, int, range, int], Any]) -> Any:
    """Return a step that runs `make(groups, size, words, filter offset)`'s step for each group."""

    def then(first: Any, second: Any) -> Any:
        @step
        def both(*arguments: Any) -> None:
            first(*arguments)
            second(*arguments)

        return both

    steps, words, filters = step(lambda *_: None), range(0), 0
    for size, width in zip(groups.sizes, groups.widths, strict=True):
        words = range(words.stop, words.stop + width // groups.precision.per_word)
        steps, filters = then(steps, make(groups, size, words, filters)), filters + width * (size**2 + 1)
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


def _filter_group(groups: Groups, size: int, words: range, offset: int) -> Any:
    """Return a step that convolves one group's channels on a tile, and writes them to a panel."""
    read_column, unpack = _column_reader(size), panels.functions(groups.precision).unpack_channels
    first, stop, skip, per_word = words.start, words.stop, groups.skip, groups.precision.per_word
    reach, length = size // 2, size**2 + 1

    @step
    def filter_group(x: View, tile: int, filters: View, panel: Any) -> None:
        (b, top, left), (far_b, far_top, far_left) = locate(x, tile), locate(x, tile + 2)
        weights, mask = filters.data + offset, inside(x, top, left)
        for word in range(first, stop):
            for row in range(-reach, ROWS + reach):
                prefetch(at(x, (far_b, word, far_top + row, far_left)))
            total = full(per_word, ROWS, scalar_grid(weights + (length - 1), per_word, 1, length, 0))
            if skip:
                total = total + unpack(read(x, b, word, top, left, mask))
            for j in range(size):
                column = unpack(read_column(x, b, word, top, left + j - reach))
                total = correlate(column, scalar_grid(weights + j, per_word, size, length, size), total)
            put(panel, word, total)
            weights = weights + per_word * length

    return filter_group


def _filter_group_backward(groups: Groups, size: int, words: range, offset: int) -> Any:
    """Return a step that computes one group's gradients on a row of tiles, so that its sums stay in the L1 cache."""
    read_column, (pack, unpack, *_) = _column_reader(size), panels.functions(groups.precision)
    first, stop, skip, per_word = words.start, words.stop, groups.skip, groups.precision.per_word
    reach, length = size // 2, size**2 + 1
    down, across = length * LANES, -size * LANES  # from one weight's sum to that of the next channel, and the next row

    @step
    def filter_group_backward(dy: View, x: View, b: int, top: int, filters: View, dx: View, sums: Any) -> None:
        """Correlate each column of `dy` with the flipped weights to get `dx`, and with `x` to get their gradients."""
        for word in range(first, stop):
            bias = offset + (word - first) * per_word * length + length - 1
            for left in range(0, x.shape[3], LANES):
                for row in range(-reach, ROWS + reach):
                    prefetch(at(dy, (b, word + AHEAD, top + row, left)))
                fetch(x, b, word + AHEAD, top, left)
                fetch(dx, b, word + AHEAD, top, left)
                mask = inside(x, top, left)
                inputs, centre = unpack(read(x, b, word, top, left, mask)), unpack(read(dy, b, word, top, left, mask))
                grads = sums + bias * LANES
                store(grads, matmul(centre, full(ROWS, 1, 1.0), load(grads, per_word, 1, down, 0, None)), down, 0, None)
                total = centre if skip else full(per_word, ROWS, 0.0)
                for j in range(size):
                    column, tap = unpack(read_column(dy, b, word, top, left + j - reach)), bias - 1 - j
                    total = correlate(column, scalar_grid(filters.data + tap, per_word, size, length, -size), total)
                    grads = sums + tap * LANES
                    added = correlate(column, inputs, load(grads, per_word, size, down, across, None))
                    store(grads, added, down, across, None)
                write(dx, b, word, top, left, mask, pack(total))

    return filter_group_backward


@cache
def gatherer(groups: Groups) -> Any:
    """Return a step with arguments (x, tile, filters, panel) that writes one tile of the convolution to the panel."""
    return _for_each_group(groups, _filter_group)


@cache
def kernels(groups: Groups) -> tuple[Kernel, Kernel]:
    """Return the forward and backward kernels for these groups."""
    gather_filtered, row_backward = gatherer(groups), _for_each_group(groups, _filter_group_backward)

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
        rows = ceil_div(x.shape[2], ROWS)
        for task in task_range(x.shape[0] * rows, part, parts):
            row_backward(dy, x, task // rows, task % rows * ROWS, filters, dx, at(sums, (part,)))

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
