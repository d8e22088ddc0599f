"""Tiles of queries, which are the unit of work of attention, and the positions of their keys and biases.

A tile is `QUERIES` neighbouring rows of one sub-grid by `LANES` neighbouring columns. Shifting the tile by a multiple
of the dilation gives every lane one of its keys in a single load, so the work is a loop over column shifts and key
rows, with one bias for all lanes. Away from the borders, every shift lies in every query's window. Near them there are
a few more shifts, and lanes whose window lacks a shift are masked.
"""

from functools import lru_cache
from math import inf
from typing import Any, NamedTuple

import torch
from numba import float32
from torch import Tensor

from mat_arch.archs.mat_arch import window_starts
from mat_arch.kernels.numba.launch import View, step
from mat_arch.kernels.numba.simd import (
    LANES,
    at,
    column_numbers,
    lane_numbers,
    load,
    prefetch,
    put,
    transpose,
    where,
)

QUERIES = 2  # rows that share each load of a key; more would mostly add masked logits


@lru_cache(64)
def start_table(length: int, size: int, dilation: int) -> Tensor:
    """Return the offset from each query along an axis to the start of its window, in units of the dilation."""
    cpu = torch.device("cpu")
    return ((window_starts(length, size, dilation, cpu) - torch.arange(length, device=cpu)) // dilation).float()


class Tile(NamedTuple):
    b: int
    head: int
    y: int
    x: int
    dilation: int
    size: int
    mask: Any  # QUERIES × 1: the queries that exist
    key_y: int  # the union of the rows' windows: its top in pixels, and in dilations from y
    key_row: int
    key_rows: int
    lag: int  # key rows before the second query's window
    first_shift: int  # the union of the lanes' windows, in dilations from each lane
    shifts: int
    fresh: bool  # whether it is the first of a strip of tiles
    edges: Any  # for each shift, 0 in the lanes whose window holds it and −∞ in the others


@step
def tile_at(
    q: View,
    b: int,
    head: int,
    y: int,
    x: int,
    size: int,
    dilation: int,
    rows: View,
    columns: View,
    edges: Any,
    fresh: bool,
) -> Tile:
    """Return the tile of queries at (y, x). `rows` and `columns` are the `start_table` of each axis."""
    in_row = lane_numbers() < float32(q.shape[3] - x)
    mask = in_row & (transpose(column_numbers(QUERIES)) * float32(dilation) < float32(q.shape[2] - y))
    lag = int(rows.data[y + dilation] + 1 - rows.data[y]) if y + dilation < q.shape[2] else 0
    # The start offsets decrease along an axis, from 0 to 1 − size.
    first, last = int(columns.data[min(x + LANES, q.shape[3]) - 1]), int(columns.data[x]) + size - 1
    if fresh:  # otherwise `edges` still holds the same values, from the tile above
        starts = load(columns.data + x, 1, 1, 0, 0, in_row)
        for shift in range(first, last + 1):
            place = float32(shift) - starts
            put(edges, shift - first, where(in_row & (place >= 0.0) & (place < float32(size)), 0.0, -inf))
    key_y = y + int(rows.data[y]) * dilation
    return Tile(
        b,
        head,
        y,
        x,
        dilation,
        size,
        mask,
        key_y,
        int(rows.data[y]),
        size + lag,
        lag,
        first,
        last + 1 - first,
        fresh,
        edges,
    )


@step
def keys_at(k: View, t: Tile, c: int, shift: int) -> Any:
    """Return the address of the tile's first row of keys."""
    return at(k, (t.b, c, t.key_y, t.x + (t.first_shift + shift) * t.dilation))


@step
def bias_index(t: Tile, row: int) -> tuple[int, int]:
    """Return the index in a head's table of the first query's biases for a key row, and the offset to the second's.

    A query whose window lacks the row gets the table's extra row of −∞.
    """
    span = 2 * t.size - 1
    offset = t.key_row + row + t.size - 1
    first = offset if row < t.size else span
    second = offset - 1 if row >= t.lag and offset > 0 else span
    return first * span + t.first_shift + t.size - 1, (second - first) * span


@step
def fetch_rows(image: View, t: Tile, dim: int, y: int, rows: int, x: int) -> None:
    """Prefetch a head's channels at column `x` of some rows of the sub-grid."""
    for row in range(rows):
        for c in range(t.head * dim, (t.head + 1) * dim):
            prefetch(at(image, (t.b, c, y + row * t.dilation, x)))


@step
def fetch_next_queries(q: View, t: Tile, dim: int) -> None:
    """Prefetch the queries of the tile to the right."""
    fetch_rows(q, t, dim, t.y, QUERIES, t.x + LANES)


@step
def fetch_next_keys(k: View, t: Tile, dim: int) -> None:
    """Prefetch the new keys of the strip to the right, in the rows that the tile above has not covered."""
    old = 0 if t.fresh else t.key_rows - QUERIES
    right = t.x + (t.first_shift + t.shifts - 1) * t.dilation + 2 * LANES - 1
    fetch_rows(k, t, dim, t.key_y + old * t.dilation, t.key_rows - old, right)
