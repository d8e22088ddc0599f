"""How attention divides its queries into strips and tiles, and where their keys and biases are.

A tile is two neighbouring rows of one sub-grid by `LANES` neighbouring columns. Shifting it by a multiple of the
dilation gives every lane one of its keys in a single load. So the work is a loop over cells: the 2 × 2 logits of the
tile's two rows with two rows of keys, at one column shift, each with one bias for all lanes. Away from the borders,
every shift lies in every query's window. Near them there are more shifts, and lanes whose window lacks one get −∞.

A strip is a column of tiles in a band of rows, which share their shifts. Keys are loaded without masks, so their rows
must have margins of zeros: see `memory.new_planes_with_margin`.
"""

from functools import lru_cache
from math import inf
from typing import Any, NamedTuple

import torch
from numba import float32
from torch import Tensor

from mat_arch.archs.mat_arch import window_starts
from mat_arch.kernels.numba.launch import View, step
from mat_arch.kernels.numba.simd import LANES, at, column_numbers, lane_numbers, load, prefetch, put, transpose, where
from mat_arch.kernels.numba.tiles import ceil_div


@lru_cache(64)
def axis_table(length: int, size: int, dilation: int) -> Tensor:
    """Return a (3, length) table of offsets from each position of an axis, in units of the dilation.

    Row 0 is the offset to the start of the position's window. Rows 1 and 2 are those to the first and the last query
    that has the position in its window.
    """
    position = torch.arange(length, device="cpu")
    starts = window_starts(length, size, dilation, position.device)
    keys = (starts[:, None] + torch.arange(size, device="cpu") * dilation).flatten()
    ends = [position.scatter_reduce(0, keys, position.repeat_interleave(size), end) for end in ("amin", "amax")]
    return ((torch.stack([starts, *ends]) - position) // dilation).float()


class Grid(NamedTuple):
    """What all strips of a call share."""

    rows: View  # the `axis_table` of each axis
    columns: View
    size: int
    dilation: int
    heads: int
    band: int  # a strip's rows of the sub-grid, an even number


class Strip(NamedTuple):
    b: int
    head: int
    x: int
    top: int
    tiles: int  # none, in the last band of a short sub-grid
    first_shift: int  # the union of the lanes' windows, in dilations from each lane
    shifts: int
    edges: Any  # for each shift, 0 in the lanes whose window holds it and −∞ in the others


class Tile(NamedTuple):
    grid: Grid
    strip: Strip
    number: int  # in the strip
    y: int
    mask: Any  # 2 × 1: the queries that exist
    start: int  # the first row of keys, in dilations from y
    lag: int  # key rows before the second query's window
    pairs: int  # pairs of key rows, which cover both windows


@step
def strips_per_subgrid(g: Grid) -> int:
    """Return the number of consecutive strips that share an image, a head and a sub-grid of rows."""
    return ceil_div(g.rows.shape[1], g.band * g.dilation) * ceil_div(g.columns.shape[1], LANES)


@step
def strip_at(g: Grid, number: int, edges: Any) -> Strip:
    """Return a strip by its number, and fill in its `edges`."""
    height, width, d = g.rows.shape[1], g.columns.shape[1], g.dilation
    subgrid, place = number // strips_per_subgrid(g), number % strips_per_subgrid(g)
    top, x = place // ceil_div(width, LANES) * g.band * d + subgrid % d, place % ceil_div(width, LANES) * LANES
    # The start offsets decrease along an axis, from 0 to 1 − size.
    first, last = int(g.columns.data[min(x + LANES, width) - 1]), int(g.columns.data[x]) + g.size - 1
    in_row = lane_numbers() < float32(width - x)
    starts = load(g.columns.data + x, 1, 1, 0, 0, in_row)
    for shift in range(first, last + 1):
        offset = float32(shift) - starts
        put(edges, shift - first, where(in_row & (offset >= 0.0) & (offset < float32(g.size)), 0.0, -inf))
    tiles = min(g.band // 2, ceil_div(height - top, 2 * d))
    return Strip(subgrid // (d * g.heads), subgrid // d % g.heads, x, top, tiles, first, last + 1 - first, edges)


@step
def tile_at(g: Grid, s: Strip, number: int) -> Tile:
    height, y = g.rows.shape[1], s.top + 2 * number * g.dilation
    in_column = transpose(column_numbers(2)) * float32(g.dilation) < float32(height - y)
    mask, start = in_column & (lane_numbers() < float32(g.columns.shape[1] - s.x)), int(g.rows.data[y])
    lag = int(g.rows.data[y + g.dilation]) + 1 - start if y + g.dilation < height else 0
    return Tile(g, s, number, y, mask, start, lag, ceil_div(g.size + lag, 2))


@step
def head_at(image: View, t: Tile, c: int, y: int, x: int) -> Any:
    """Return the address of a pixel in channel `c` of the tile's head. `image` is (B, heads, channels, H, W)."""
    return at(image, (t.strip.b, t.strip.head, c, y, x))


@step
def keys_at(k: View, t: Tile, pair: int, c: int) -> tuple[Any, int]:
    """Return the address of a pair of key rows at the first shift, and the step to the second (0 if none)."""
    d = t.grid.dilation
    y = t.y + (t.start + 2 * pair) * d
    return head_at(k, t, c, y, t.strip.x + t.strip.first_shift * d), d * k.steps[3] if y + d < k.shape[3] else 0


@step
def bias_index(t: Tile, row: int) -> tuple[int, int]:
    """Return the index in a head's table of the first query's biases for a key row, and the offset to the second's.

    A query whose window lacks the row gets the table's extra row of −∞.
    """
    size, span = t.grid.size, 2 * t.grid.size - 1
    offset = t.start + row + size - 1
    first = offset if row < size else span
    second = offset - 1 if t.lag <= row < size + t.lag and offset > 0 else span
    return first * span + t.strip.first_shift + size - 1, (second - first) * span


@step
def tiles_that_see(g: Grid, s: Strip, row: int) -> range:
    """Return the numbers of a strip's tiles whose windows hold a row of keys, given in dilations from its top."""
    y = s.top + row * g.dilation
    first, last = row + int(at(g.rows, (1, y))[0]), row + int(at(g.rows, (2, y))[0])
    return range(max(first, 0) // 2, min(last // 2 + 1, s.tiles))


@step
def fetch_rows(image: View, t: Tile, y: int, rows: int, x: int) -> None:
    """Prefetch a head's channels at column `x` of some rows of the sub-grid."""
    for row in range(rows):
        for c in range(image.shape[2]):
            prefetch(head_at(image, t, c, y + row * t.grid.dilation, x))


@step
def fetch_next_queries(q: View, t: Tile) -> None:
    """Prefetch the queries of the tile to the right."""
    fetch_rows(q, t, t.y, 2, t.strip.x + LANES)


@step
def fetch_next_keys(k: View, t: Tile) -> None:
    """Prefetch the new keys of the strip to the right, in the rows that the tile above has not covered."""
    s, d, old = t.strip, t.grid.dilation, 2 * t.pairs - 2 if t.number else 0
    right = s.x + (s.first_shift + s.shifts - 1) * d + 2 * LANES - 1
    fetch_rows(k, t, t.y + (t.start + old) * d, 2 * t.pairs - old, right)
