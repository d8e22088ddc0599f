"""Regional attention for one window size and dilation, forward and backward, over the tiles of `windows.py`.

Attention weights exist for one tile at a time, and the backward pass recomputes them. Logits are in base 2.
"""

from functools import cache
from math import inf
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from mat_arch.kernels.numba.functions import LOG2_E
from mat_arch.kernels.numba.launch import Kernel, View, step, task_range
from mat_arch.kernels.numba.memory import scratch_space, thread_sums
from mat_arch.kernels.numba.precision import Precision
from mat_arch.kernels.numba.simd import (
    LANES,
    REGISTERS,
    at,
    at_least,
    column,
    full,
    get,
    load,
    put,
    scalar_grid,
    side_by_side,
    store,
    transpose,
    where,
)
from mat_arch.kernels.numba.tiles import ceil_div
from mat_arch.kernels.numba.windows import (
    Grid,
    Strip,
    Tile,
    axis_table,
    bias_index,
    fetch_next_keys,
    fetch_next_queries,
    head_at,
    keys_at,
    strip_at,
    strips_per_subgrid,
    tile_at,
    tiles_that_see,
)

BAND = 32  # sub-grid rows in a strip: few enough that their keys are still in the L2 cache for the next one
MAX_CHUNK = (REGISTERS - 6) // 2  # registers for each of a tile's two rows, beside a cell's 4 and 2 for keys
GRADIENTS, PROBABILITIES = range(2)  # the first index of `by_key`


@step
def row_sums(cell: Any) -> Any:
    return column(cell, 0) + column(cell, 1)


@step
def add_to_biases(dtable: Any, t: Tile, row: int, shift: int, grads: Any) -> None:
    """Add the gradients of the tile's logits for one key to `dtable`, which has a vector for each bias."""
    first, second = bias_index(t, row)
    sums = dtable + (first + shift) * LANES
    store(sums, load(sums, 2, 1, second * LANES, 0, None) + grads, second * LANES, 0, None)


@step
def clear_subgrid(image: View, g: Grid, s: Strip) -> None:
    """Set the rows of a head's sub-grid to zero, from the strip's top down."""
    for y in range(s.top, image.shape[3], g.dilation):
        for c in range(image.shape[2]):
            for x in range(ceil_div(image.shape[4], LANES)):
                put(at(image, (s.b, s.head, c, y)), x, full(1, 1, 0.0))


@cache
def kernels(dim: int, precision: Precision) -> tuple[Kernel, Kernel]:
    """Return the forward and backward kernels for heads of `dim` channels.

    Their feature maps are (B, heads, channels, H, W). Inputs are packed in words, and results are not.
    """
    per_word, pack, unpack = precision.per_word, precision.pack, precision.unpack
    pack_rows, product, exp2 = precision.pack_rows, precision.matmul, precision.exp2
    words, pair_words = dim // per_word, 2 // per_word  # the words that hold a head's channels, and two values
    # How much of a head is in registers at once. The chunks of `mix` may overlap, and the others must divide the head.
    dot_words, spread_channels = (max(n for n in range(1, MAX_CHUNK + 1) if total % n == 0) for total in (words, dim))
    mix_words = ceil_div(words, ceil_div(words, MAX_CHUNK // per_word))
    mix_channels = mix_words * per_word

    @step
    def dots(q: View, scale: float, k: View, t: Tile, table: Any, biased: bool, cells: Any) -> Any:
        """Set cells[key] = q · k[key], or if `biased`, scale q · k[key] + bias + window mask. Return the maximum."""
        d, s, largest = t.grid.dilation, t.strip, full(2, 1, -inf)
        for c in range(0, words, dot_words):
            queries = load(head_at(q, t, c, t.y, s.x), 2, dot_words, d * q.steps[3], q.steps[2], t.mask)
            queries = pack(unpack(queries) * scale) if biased else queries
            for pair in range(t.pairs):
                (upper, upper_step), (lower, lower_step) = bias_index(t, 2 * pair), bias_index(t, 2 * pair + 1)
                keys, down = keys_at(k, t, pair, c)
                for shift in range(s.shifts):
                    i = pair * s.shifts + shift
                    total = get(cells, i, 2, 2) if c else full(2, 2, 0.0)
                    if biased and not c:
                        total = get(s.edges, shift, 1, 1) + side_by_side(
                            scalar_grid(table + (upper + shift), 2, 1, upper_step, 0),
                            scalar_grid(table + (lower + shift), 2, 1, lower_step, 0),
                        )
                    total = product(queries, transpose(load(keys, 2, dot_words, down, k.steps[2], None)), total)
                    put(cells, i, total)
                    if c + dot_words == words:
                        largest = at_least(largest, at_least(column(total, 0), column(total, 1)))
                    keys = keys + d
        return largest

    @step
    def exponentiate(t: Tile, logits: Any, largest: Any) -> Any:
        """Replace logits with unnormalised softmax weights, packed for `mix`, and return each query's sum of them."""
        sums = full(2, 2, 0.0)
        for i in range(t.pairs * t.strip.shifts):
            weights = exp2(get(logits, i, 2, 2) - largest)
            put(logits, i, pack(weights))
            sums = sums + weights
        return row_sums(sums)

    @step
    def mix(cells: Any, v: View, scale: Any, t: Tile, out: View) -> None:
        """Set out = scale Σ cells[key] v[key]."""
        d, s = t.grid.dilation, t.strip
        for first in range(0, words, mix_words):
            c, total = min(first, words - mix_words), full(2, mix_channels, 0.0)
            for pair in range(t.pairs):
                values, down = keys_at(v, t, pair, c)
                for i in range(pair * s.shifts, (pair + 1) * s.shifts):
                    rows = pack_rows(load(values, 2, mix_words, down, v.steps[2], None))
                    total, values = product(get(cells, i, 2, pair_words), rows, total), values + d
            store(head_at(out, t, c * per_word, t.y, s.x), total * scale, d * out.steps[3], out.steps[2], t.mask)

    @step
    def softmax_backward(t: Tile, logits: Any, largest: Any, grads: Any, dtable: Any, by_key: View) -> None:
        """Replace the probabilities' gradients in `grads` with the logits', and add those to `dtable`.

        Also keep those and the probabilities in `by_key`, which is (2, shift, key row, tile, the tile's two rows).
        """
        sums = exponentiate(t, logits, where(t.mask, largest, inf))  # queries outside the image get no weight
        shifts, norm, products = t.strip.shifts, where(t.mask, 1.0 / sums, 0.0), full(2, 2, 0.0)
        for i in range(t.pairs * shifts):
            products = products + unpack(get(logits, i, 2, pair_words)) * get(grads, i, 2, 2)
        mean = row_sums(products) * norm
        for pair in range(t.pairs):
            row = t.grid.size + t.start + 2 * (t.number + pair)
            for shift in range(shifts):
                i, kept = pair * shifts + shift, at(by_key, (GRADIENTS, shift, row, t.number))
                probabilities = unpack(get(logits, i, 2, pair_words)) * norm
                grad = probabilities * (get(grads, i, 2, 2) - mean)
                put(grads, i, pack(grad))
                add_to_biases(dtable, t, 2 * pair, shift, column(grad, 0))
                add_to_biases(dtable, t, 2 * pair + 1, shift, column(grad, 1))
                store(kept, pack(transpose(grad)), by_key.steps[2], LANES, None)
                store(kept + by_key.steps[0], pack(transpose(probabilities)), by_key.steps[2], LANES, None)

    @step
    def spread(by_key: View, which: int, scale: float, q: View, g: Grid, s: Strip, rows: Any, dk: View) -> None:
        """Add scale Σ by_key[which][key] q, summed over a strip's queries, to dk[key]. `rows` is scratch memory."""
        d, last = g.dilation, tile_at(g, s, s.tiles - 1)
        for number in range(s.tiles):
            t = tile_at(g, s, number)
            for c in range(words):
                queries = load(head_at(q, t, c, t.y, s.x), 2, 1, d * q.steps[3], 0, t.mask)
                put(rows, number * words + c, transpose(pack_rows(queries)))
        for c in range(0, dim, spread_channels):
            for shift in range(s.shifts):  # the outer loop, because a load waits long for a store that overlaps it
                x, mask = s.x + (s.first_shift + shift) * d, get(s.edges, shift, 1, 1) >= 0.0
                for row in range(tile_at(g, s, 0).start, 2 * last.number + last.start + last.lag + g.size):
                    weights, total = at(by_key, (which, shift, g.size + row)), full(spread_channels, 1, 0.0)
                    for number in tiles_that_see(g, s, row):
                        queries = get(rows + (number * dim + c) * pair_words * LANES, 0, spread_channels, pair_words)
                        total = product(queries, get(weights, number, pair_words, 1), total)
                    keys = head_at(dk, last, c, s.top + row * d, x)
                    store(
                        keys, load(keys, spread_channels, 1, dk.steps[2], 0, mask) + total * scale, dk.steps[2], 0, mask
                    )

    def attend(
        part: int, parts: int, q: View, k: View, v: View, table: View, g: Grid, scale: float, cells: View, out: View
    ) -> None:
        """Write softmax(scale q kᵀ + bias) v to `out`."""
        edges, logits = at(cells, (part, 0)), at(cells, (part, 1))
        for strip in task_range(q.shape[0] * g.heads * g.dilation * strips_per_subgrid(g), part, parts):
            s = strip_at(g, strip, edges)
            for number in range(s.tiles):
                t = tile_at(g, s, number)
                fetch_next_queries(q, t)
                fetch_next_keys(v, t)
                largest = dots(q, scale * LOG2_E, k, t, at(table, (s.head,)), True, logits)
                fetch_next_queries(out, t)
                fetch_next_keys(k, t)
                mix(logits, v, 1.0 / exponentiate(t, logits, largest), t, out)

    def attend_backward(
        part: int,
        parts: int,
        q: View,
        k: View,
        v: View,
        table: View,
        g: Grid,
        scale: float,
        cells: View,
        dout: View,
        dq: View,
        dk: View,
        dv: View,
        dtable: View,
        kept: View,
    ) -> None:
        """Compute the gradients. A task has complete rows of a head, so no two threads add to one `dk` or `dv`."""
        edges, logits, grads = at(cells, (part, 0)), at(cells, (part, 1)), at(cells, (part, 2))
        by_key, count = View(at(kept, (part,)), kept.shape[1:], kept.steps[1:]), strips_per_subgrid(g)
        tasks = task_range(q.shape[0] * g.heads * g.dilation, part, parts)
        for strip in range(tasks.start * count, tasks.stop * count):
            s = strip_at(g, strip, edges)
            if strip % count == 0:
                clear_subgrid(dk, g, s)
                clear_subgrid(dv, g, s)
            for number in range(s.tiles):
                t, biases = tile_at(g, s, number), at(table, (s.head,))
                fetch_next_queries(dout, t)
                fetch_next_keys(k, t)
                dots(dout, 1.0, v, t, biases, False, grads)
                fetch_next_queries(q, t)
                fetch_next_keys(v, t)
                largest = dots(q, scale * LOG2_E, k, t, biases, True, logits)
                fetch_next_queries(dq, t)
                softmax_backward(t, logits, largest, grads, at(dtable, (part, s.head)), by_key)
                mix(grads, k, scale, t, dq)
            if s.tiles:
                spread(by_key, GRADIENTS, scale, q, g, s, logits, dk)
                spread(by_key, PROBABILITIES, 1.0, dout, g, s, logits, dv)

    return Kernel(attend, dim, precision), Kernel(attend_backward, dim, precision)


def _by_head(image: Tensor, heads: int) -> Tensor:
    return image.unflatten(1, (heads, -1))


def _prepare(
    qkv: Tensor, bias: Tensor, dilation: int, scale: float, precision: Precision, out: Tensor
) -> tuple[Grid, tuple[Any, ...]]:
    """Check the shapes, and return the grid and the arguments that both kernels take."""
    (height, width), heads, size = out.shape[2:], len(bias), (bias.shape[1] + 1) // 2
    dim = qkv.shape[1] * precision.per_word // (3 * heads)
    if min(height, width) < size * dilation or qkv.shape[1] % (3 * heads):
        raise ValueError(f"{heads} heads with window size {size} and dilation {dilation} do not fit {tuple(qkv.shape)}")
    band = 2 * ceil_div(height, 2 * ceil_div(height, BAND * dilation) * dilation)
    axes: Any = [axis_table(length, size, dilation) for length in (height, width)]
    g = Grid(axes[0], axes[1], size, dilation, heads, band)
    table = F.pad(bias * LOG2_E, (0, 0, 0, 1), value=-inf).contiguous()
    # An array holds 4 vectors for each of a tile's pairs of key rows and shifts, or in `spread` a strip's queries.
    cells = scratch_space(3, max(4 * (size // 2 + 1) * (2 * size - 1), band * dim), LANES)
    return g, (*qkv.unflatten(1, (3, heads, -1)).unbind(1), table, g, scale, cells)


def forward(qkv: Tensor, bias: Tensor, dilation: int, scale: float, precision: Precision, out: Tensor) -> None:
    """Write attention to `out`. `bias` is (heads, 2 size − 1, 2 size − 1).

    `qkv` has a margin, and its 3 × heads × head_dim channels are packed in words of `precision`.
    """
    g, arguments = _prepare(qkv, bias, dilation, scale, precision, out)
    kernels(out.shape[1] // g.heads, precision)[0](*arguments, _by_head(out, g.heads))


def backward(
    dout: Tensor, qkv: Tensor, bias: Tensor, dilation: int, scale: float, precision: Precision, dqkv: Tensor
) -> Tensor:
    """Write the gradient of `qkv` to `dqkv`, which must come from `new_planes`, and return the gradient of `bias`.

    `dout` is packed like `qkv`.
    """
    (g, arguments), span = _prepare(qkv, bias, dilation, scale, precision, dqkv), bias.shape[1]
    sums, grads = thread_sums(g.heads, span + 1, span, LANES), dqkv.unflatten(1, (3, g.heads, -1)).unbind(1)
    # Key rows reach up to a window's size above and below a band. An odd number of tiles uses every cache set.
    kept = scratch_space(2, span, g.band + 2 * g.size + 1, (g.band // 2) | 1, 2 // precision.per_word * LANES)
    kernels(grads[0].shape[2], precision)[1](*arguments, _by_head(dout, g.heads), *grads, sums, kept)
    return sums[:, :, :span].sum((0, 4))
