"""Regional attention for one range, forward and backward. No attention matrix outlives a tile.

A tile is `QUERIES` neighbouring rows of one sub-grid by `LANES` neighbouring columns. Moving the tile by a whole number
of dilations gives every lane one of its keys in a single load, so the work is a loop over key rows and column shifts,
with one bias for all lanes. Away from the borders each query meets just its own columns. Near them there are a few
more shifts, and lanes whose window lacks a shift are masked. Logits are in base 2.
"""

from functools import cache, lru_cache
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from mat_arch.archs.mat_arch import window_starts
from mat_arch.kernels.numba.functions import LOG2_E, exp2
from mat_arch.kernels.numba.launch import Kernel, View, share, step
from mat_arch.kernels.numba.memory import per_thread
from mat_arch.kernels.numba.simd import (
    LANES,
    at,
    at_least,
    column_numbers,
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
    where,
)
from mat_arch.kernels.numba.tiles import ceil_div

QUERIES = 2  # rows that share each load of a key; more would mostly add masked logits
MAX_CHUNK = 13  # channels of a head held in registers at once, for each of QUERIES


class Tile(NamedTuple):
    b: int
    head: int
    y: int
    x: int
    dilation: int
    size: int
    mask: Any  # QUERIES × 1: the queries that exist
    key_y: int  # the union of the rows' windows
    key_rows: int
    lag: int  # key rows before the second query's window
    first_shift: int  # the union of the lanes' windows, in dilations from each lane
    shifts: int
    own_first: Any  # 1 × 1: the first shift of each lane's window


@step
def tile_at(q: View, b: int, head: int, y: int, x: int, size: int, dilation: int, rows: View, columns: View) -> Tile:
    """`rows` and `columns` hold each window's start, in dilations from its query."""
    in_row = lane_numbers() < float(q.shape[3] - x)
    mask = in_row & (transpose(column_numbers(QUERIES)) * float(dilation) < float(q.shape[2] - y))
    lag = int(rows.data[y + dilation] + 1 - rows.data[y]) if y + dilation < q.shape[2] else 0
    # Starts fall along an axis, from 0 to 1 − size.
    lowest, highest = int(columns.data[min(x + LANES, q.shape[3]) - 1]), int(columns.data[x])
    own_first = where(in_row, load(columns.data + x, 1, 1, 0, 0, in_row), inf)
    key_y = y + int(rows.data[y]) * dilation
    return Tile(b, head, y, x, dilation, size, mask, key_y, size + lag, lag, lowest, highest - lowest + size, own_first)


@step
def sees(t: Tile, shift: int) -> Any:
    """The lanes whose window holds column shift number `shift` of the tile."""
    place = float(t.first_shift + shift) - t.own_first
    return (place >= 0.0) & (place < float(t.size))


@step
def keys_at(k: View, t: Tile, c: int, shift: int) -> Any:
    """The address of the tile's first row of keys."""
    return at(k, (t.b, c, t.key_y, t.x + (t.first_shift + shift) * t.dilation))


@step
def bias_index(t: Tile, row: int) -> tuple[int, int]:
    """Where the first query's biases for a key row start in a head's table, and how far on the second query's do.

    A query that does not see the row gets the table's extra row of −∞.
    """
    span = 2 * t.size - 1
    offset = (t.key_y - t.y) // t.dilation + row + t.size - 1
    first = offset if row < t.size else span
    second = offset - 1 if row >= t.lag and offset > 0 else span
    return first * span + t.first_shift + t.size - 1, (second - first) * span


@step
def add_bias(t: Tile, table: Any, logits: Any) -> Any:
    """Add the bias, and −∞ outside each query's window. Returns each query's largest logit."""
    largest = full(QUERIES, 1, -inf)
    for row in range(t.key_rows):
        first, second = bias_index(t, row)
        in_row = full(QUERIES, 1, -inf)
        for shift in range(t.shifts):
            i = shift * t.key_rows + row
            logit = where(
                sees(t, shift),
                get(logits, i, QUERIES, 1) + scalars(table + (first + shift), QUERIES, second, QUERIES),
                -inf,
            )
            put(logits, i, logit)
            in_row = at_least(in_row, logit)
        largest = at_least(largest, in_row)
    return largest


@step
def fetch_rows(image: View, t: Tile, dim: int, y: int, left: int, right: int) -> None:
    """Prefetch a head's channels for `QUERIES` rows of the sub-grid."""
    for row in range(QUERIES):
        for c in range(t.head * dim, (t.head + 1) * dim):
            for x in range(left, right, 16):
                prefetch(at(image, (t.b, c, y + row * t.dilation, x)))


@step
def fetch_next_queries(q: View, t: Tile, dim: int) -> None:
    fetch_rows(q, t, dim, t.y + QUERIES * t.dilation, t.x, t.x + 1)


@step
def fetch_next_keys(k: View, t: Tile, dim: int) -> None:
    left = t.x + t.first_shift * t.dilation
    fetch_rows(k, t, dim, t.key_y + t.key_rows * t.dilation, left & -16, left + (t.shifts - 1) * t.dilation + LANES)


@cache
def kernels(chunk: int) -> tuple[Kernel, Kernel]:
    """The kernels for heads that are a whole number of `chunk` channels."""

    @step
    def read(q: View, t: Tile, c: int) -> Any:
        return load(at(q, (t.b, c, t.y, t.x)), QUERIES, chunk, t.dilation * q.steps[2], q.steps[1], t.mask)

    @step
    def write(q: View, t: Tile, c: int, block: Any) -> None:
        store(at(q, (t.b, c, t.y, t.x)), block, t.dilation * q.steps[2], q.steps[1], t.mask)

    @step
    def dots(q: View, scale: float, k: View, t: Tile, dim: int, products: Any) -> None:
        """products[key] = scale q · k[key]"""
        for c in range(t.head * dim, (t.head + 1) * dim, chunk):
            queries = read(q, t, c) * scale
            for shift in range(t.shifts):
                keys, mask = keys_at(k, t, c, shift), sees(t, shift)
                for i in range(shift * t.key_rows, (shift + 1) * t.key_rows):
                    start = get(products, i, QUERIES, 1) if c > t.head * dim else full(QUERIES, 1, 0.0)
                    put(products, i, matmul(queries, load(keys, chunk, 1, k.steps[1], 0, mask), start))
                    keys = keys + t.dilation * k.steps[2]

    @step
    def mix(weights: Any, v: View, scale: Any, t: Tile, dim: int, out: View) -> None:
        """out = scale Σ weights[key] v[key]"""
        for c in range(t.head * dim, (t.head + 1) * dim, chunk):
            total = full(QUERIES, chunk, 0.0)
            for shift in range(t.shifts):
                values, mask = keys_at(v, t, c, shift), sees(t, shift)
                for i in range(shift * t.key_rows, (shift + 1) * t.key_rows):
                    total = matmul(get(weights, i, QUERIES, 1), load(values, 1, chunk, 0, v.steps[1], mask), total)
                    values = values + t.dilation * v.steps[2]
            write(out, t, c, total * scale)

    @step
    def spread(weights: Any, q: View, scale: float, t: Tile, dim: int, dk: View) -> None:
        """dk[key] += scale Σ weights[key] q, summed over the tile's rows"""
        for c in range(t.head * dim, (t.head + 1) * dim, chunk):
            queries = read(q, t, c) * scale
            for shift in range(t.shifts):
                keys, mask = keys_at(dk, t, c, shift), sees(t, shift)
                for i in range(shift * t.key_rows, (shift + 1) * t.key_rows):
                    total = matmul(get(weights, i, 1, QUERIES), queries, load(keys, 1, chunk, 0, dk.steps[1], mask))
                    store(keys, total, 0, dk.steps[1], mask)
                    keys = keys + t.dilation * dk.steps[2]

    def attend(
        part: int,
        parts: int,
        q: View,
        k: View,
        v: View,
        table: View,
        rows: View,
        columns: View,
        dilation: int,
        scale: float,
        out: View,
        scratch: View,
    ) -> None:
        batch, channels, height, width = q.shape
        heads, size = table.shape[0], table.shape[1] // 2
        dim, strips, logits = channels // heads, ceil_div(width, LANES), at(scratch, (part,))
        for task in share(batch * heads * dilation * strips, part, parts):
            b, head, top = (
                task // (strips * dilation * heads),
                task // (strips * dilation) % heads,
                task // strips % dilation,
            )
            for y in range(top, height, QUERIES * dilation):
                t = tile_at(q, b, head, y, task % strips * LANES, size, dilation, rows, columns)
                fetch_next_queries(q, t, dim)
                fetch_next_keys(k, t, dim)
                dots(q, scale * LOG2_E, k, t, dim, logits)
                fetch_next_queries(out, t, dim)
                fetch_next_keys(v, t, dim)
                largest, total = add_bias(t, at(table, (head,)), logits), full(QUERIES, 1, 0.0)
                for i in range(t.shifts * t.key_rows):
                    weight = exp2(get(logits, i, QUERIES, 1) - largest)
                    put(logits, i, weight)
                    total = total + weight
                mix(logits, v, 1.0 / total, t, dim, out)

    def attend_backward(
        part: int,
        parts: int,
        q: View,
        k: View,
        v: View,
        table: View,
        rows: View,
        columns: View,
        dilation: int,
        scale: float,
        dout: View,
        dq: View,
        dk: View,
        dv: View,
        dtable: View,
        scratch: View,
    ) -> None:
        """A task is whole rows of a head, so no other thread adds to the same `dk` or `dv`."""
        batch, channels, height, width = q.shape
        heads, size = table.shape[0], table.shape[1] // 2
        dim, weights, grads = channels // heads, at(scratch, (part, 0)), at(scratch, (part, 1))
        for task in share(batch * heads * dilation, part, parts):
            b, head, top = task // (dilation * heads), task // dilation % heads, task % dilation
            for y in range(top, height, dilation):
                for c in range(head * dim, (head + 1) * dim):
                    for x in range(ceil_div(width, LANES)):
                        put(at(dk, (b, c, y)), x, full(1, 1, 0.0))
                        put(at(dv, (b, c, y)), x, full(1, 1, 0.0))
            for x in range(0, width, LANES):
                for y in range(top, height, QUERIES * dilation):
                    t = tile_at(q, b, head, y, x, size, dilation, rows, columns)
                    fetch_next_queries(q, t, dim)
                    fetch_next_keys(k, t, dim)
                    dots(q, scale * LOG2_E, k, t, dim, weights)
                    fetch_next_queries(dout, t, dim)
                    fetch_next_keys(v, t, dim)
                    dots(dout, 1.0, v, t, dim, grads)
                    fetch_next_queries(dq, t, dim)
                    softmax_backward(t, at(table, (head,)), weights, grads, at(dtable, (part, head)))
                    mix(grads, k, scale, t, dim, dq)
                    spread(grads, q, scale, t, dim, dk)
                    spread(weights, dout, 1.0, t, dim, dv)

    return Kernel(attend, chunk), Kernel(attend_backward, chunk)


@step
def softmax_backward(t: Tile, table: Any, logits: Any, grads: Any, dtable: Any) -> None:
    """Turn `logits` into probabilities, and `grads` from the probabilities' gradients into the logits'."""
    largest, total, mean = add_bias(t, table, logits), full(QUERIES, 1, 0.0), full(QUERIES, 1, 0.0)
    largest = where(t.mask, largest, inf)  # queries that do not exist weigh nothing
    for i in range(t.shifts * t.key_rows):
        weight = exp2(get(logits, i, QUERIES, 1) - largest)
        put(logits, i, weight)
        total, mean = total + weight, mean + weight * get(grads, i, QUERIES, 1)
    share = where(t.mask, 1.0 / total, 0.0)
    mean = mean * share
    for row in range(t.key_rows):
        first, second = bias_index(t, row)
        for shift in range(t.shifts):
            i = shift * t.key_rows + row
            weight = get(logits, i, QUERIES, 1) * share
            grad = weight * (get(grads, i, QUERIES, 1) - mean)
            put(logits, i, weight)
            put(grads, i, grad)
            sums, every = dtable + (first + shift) * LANES, full(1, 1, 0.0) < 1.0
            store(sums, load(sums, QUERIES, 1, second * LANES, 0, every) + grad, second * LANES, 0, every)


@lru_cache(64)
def start_table(length: int, size: int, dilation: int) -> Tensor:
    """Each window's start, in dilations from its query."""
    cpu = torch.device("cpu")
    return ((window_starts(length, size, dilation, cpu) - torch.arange(length, device=cpu)) // dilation).float()


def _prepare(qkv: Tensor, bias: Tensor, dilation: int, scale: float) -> tuple[tuple[Kernel, Kernel], tuple[Any, ...]]:
    dim, size = qkv.shape[1] // (3 * len(bias)), (bias.shape[1] + 1) // 2
    chunk = max(n for n in range(1, MAX_CHUNK + 1) if dim % n == 0)
    table = F.pad(bias * LOG2_E, (0, 0, 0, 1), value=-inf).contiguous()
    starts = (start_table(length, size, dilation) for length in qkv.shape[2:])
    return kernels(chunk), (*qkv.chunk(3, dim=1), table, *starts, dilation, scale)


def forward(qkv: Tensor, bias: Tensor, dilation: int, scale: float, out: Tensor) -> None:
    """`qkv` (B, 3 heads head_dim, H, W) and `bias` (heads, 2 size − 1, 2 size − 1) into `out`."""
    (kernel, _), arguments = _prepare(qkv, bias, dilation, scale)
    kernel(*arguments, out, per_thread(bias.shape[1] ** 2 + 1, QUERIES, LANES))


def backward(dout: Tensor, qkv: Tensor, bias: Tensor, dilation: int, scale: float, dqkv: Tensor) -> Tensor:
    """Writes `dqkv`, which comes from `new_planes`, and returns the gradient of `bias`."""
    (_, kernel), arguments = _prepare(qkv, bias, dilation, scale)
    heads, span, _ = bias.shape
    sums = per_thread(heads, span + 1, span, LANES)
    kernel(*arguments, dout, *dqkv.chunk(3, dim=1), sums, per_thread(2, span**2 + 1, QUERIES, LANES))
    return sums[:, :, :span].sum((0, 4))
