"""Multi-range attention in the manner of flash attention: one launch for all ranges, and no attention matrix.

A program has one head and one tile of 8 × 8 pixels **of a dilation's sub-grid**, and meets the tiles of 8 × 8 that its
windows reach, one at a time. Coordinates are on the sub-grid unless they are called pixels. `leads` holds the window
rule: for each range, and each pixel row and then each pixel column, how many keys of its window lie before it.

The bias of a query for a tile of keys is one run of 64 values in the *strip table*, which `strip_table` lays out as
[head][lead of the query][tile's first column in the window + 7][key row − query row + size − 1][8 key columns], with −∞
for the columns outside the window. So biases come in 16-byte loads, the mask costs nothing per logit, and the table
does not depend on the image. Logits are in base 2.
"""

import triton
import triton.language as tl

from mat_arch.kernels.triton.runtime import dot, saturate

SIDE = tl.constexpr(8)  # 8 half-precision biases fill a 16-byte load
TILE = tl.constexpr(64)  # the rows of one Hopper matrix instruction
LOG2E = tl.constexpr(1.4426950408889634)
IMAGE = ["height", "width"]  # never specialised on, so that a new image size compiles nothing


@triton.jit
def strip_table(table, biases, SIZES: tl.constexpr, MOST: tl.constexpr, BLOCK: tl.constexpr):
    """Grid: (blocks of one head's table, heads in a range). Every range takes the room of the largest, `MOST`."""
    ENTRIES: tl.constexpr = MOST * (MOST + SIDE - 1) * (2 * MOST - 1) * SIDE
    entry = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    head = tl.program_id(1)
    strip = entry // (SIDE * (2 * MOST - 1))
    row = entry // SIDE % (2 * MOST - 1)
    lead = strip // (MOST + SIDE - 1)
    column = strip % (MOST + SIDE - 1) - (SIDE - 1) + entry % SIDE
    for i in tl.static_range(len(SIZES)):
        span = 2 * SIZES[i] - 1
        inside = (column >= 0) & (column < SIZES[i]) & (lead < SIZES[i]) & (row < span)
        bias = tl.zeros([BLOCK], tl.float32)
        if len(biases) > 0:
            place = (head * span + row) * span + column - lead + SIZES[i] - 1
            bias = tl.load(biases[i] + place, inside, 0.0).to(tl.float32) * LOG2E
        bias = tl.where(inside, saturate(bias, table.dtype.element_ty), float("-inf"))
        tl.store(table + (i * tl.num_programs(1) + head) * ENTRIES + entry, bias, entry < ENTRIES)


@triton.jit
def _axis(slot, leads, length, size, dilation):
    """A sub-grid's axis as (leads, first pixel, dilation, length, size), and the first position of a slot's tile."""
    origin = slot % dilation
    return (leads, origin, dilation, (length - origin + dilation - 1) // dilation, size), slot // dilation * SIDE


@triton.jit
def _locate(leads, height, width, SIZES: tl.constexpr, DILATIONS: tl.constexpr, HEADS: tl.constexpr):
    """The program's head, the place of its q among the 3 HEADS vectors of a pixel, its axes, and its tile's corner.

    Grid: (tile columns × heads, tile rows, images), so that programs which share cache lines run together.
    """
    SHARE: tl.constexpr = HEADS // len(SIZES)
    head = tl.program_id(0) % HEADS
    which = head // SHARE
    size, dilation = 0, 0
    for i in tl.static_range(len(SIZES)):
        size += tl.where(which == i, SIZES[i], 0)
        dilation += tl.where(which == i, DILATIONS[i], 0)
    leads += which * (height + width)
    rows, top = _axis(tl.program_id(1), leads, height, size, dilation)
    columns, left = _axis(tl.program_id(0) // HEADS, leads + height, width, size, dilation)
    return head, head + 2 * SHARE * which, rows, columns, top, left


@triton.jit
def _pixel(axis, position):
    """Positions past the end repeat the last, so that loads need no mask."""
    _, origin, dilation, length, _ = axis
    return origin + tl.minimum(position, length - 1) * dilation


@triton.jit
def _start(axis, position):
    """The first key in the window of `position`."""
    return tl.minimum(position, axis[3] - 1) - tl.load(axis[0] + _pixel(axis, position))


@triton.jit
def _keys_of(axis, first):
    """The first key that a tile of queries sees, and the number of tiles from there to its last."""
    start = _start(axis, first)
    return start, tl.cdiv(_start(axis, first + SIDE - 1) + axis[4] - start, SIDE)


@triton.jit
def _queries_of(axis, first, REACH: tl.constexpr):
    """The first query that sees a tile of keys, and the number of tiles from there to the last."""
    _, _, _, length, size = axis
    position = tl.minimum(tl.maximum(first - size + 1, 0) + tl.arange(0, REACH), length - 1)
    start = _start(axis, position)
    sees = (start < first + SIDE) & (start + size > first)
    earliest = tl.min(tl.where(sees, position, length))
    return earliest, (tl.max(tl.where(sees, position, 0)) - earliest) // SIDE + 1


@triton.jit
def _tile(rows, columns, top, left, width):
    """A tile's pixels, as offsets into the image in 64 bits, and which of them exist."""
    y, x = top + tl.arange(0, TILE) // SIDE, left + tl.arange(0, TILE) % SIDE
    return (_pixel(rows, y) * width + _pixel(columns, x)).to(tl.int64), (y < rows[3]) & (x < columns[3])


@triton.jit
def _windows(rows, columns, top, left, MOST: tl.constexpr):
    """For a tile of queries: their windows' first row and column, and their strips for a key at (0, 0)."""
    y = tl.minimum(top + tl.arange(0, TILE) // SIDE, rows[3] - 1)
    x = tl.minimum(left + tl.arange(0, TILE) % SIDE, columns[3] - 1)
    first_column = _start(columns, x)
    strip = (x - first_column) * (MOST + SIDE - 1) - first_column + SIDE - 1
    return _start(rows, y), first_column, strip * (2 * MOST - 1) - y + rows[4] - 1


@triton.jit
def _bias(table, head, windows, top, left, size, MOST: tl.constexpr):
    """(queries, keys): the bias for the tile of keys at `top` and `left`, or −∞ outside a query's window."""
    first_row, first_column, strip = windows
    key = tl.arange(0, TILE)[None, :]
    strip += (head * MOST * (MOST + SIDE - 1) + left) * (2 * MOST - 1) + top
    row = top + key // SIDE - first_row[:, None]
    touches = (left + SIDE > first_column) & (left < first_column + size)
    return tl.load(table + strip[:, None] * SIDE + key, touches[:, None] & (row >= 0) & (row < size), float("-inf"))


@triton.jit
def _load(tensor, pixels, vector, VECTORS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr):
    """(pixels, PADDED) from a tensor with `VECTORS` vectors of `DIM` a pixel, padded with zeros."""
    channel = tl.arange(0, PADDED)[None, :]
    return tl.load(tensor + vector * DIM + pixels[:, None] * (VECTORS * DIM) + channel, channel < DIM, 0.0)


@triton.jit
def _store(tensor, pixels, exist, vector, value, VECTORS: tl.constexpr, DIM: tl.constexpr):
    channel = tl.arange(0, value.shape[1])[None, :]
    place = tensor + vector * DIM + pixels[:, None] * (VECTORS * DIM) + channel
    tl.store(place, value.to(tensor.dtype.element_ty), exist[:, None] & (channel < DIM))


@triton.jit
def _times_transposed(a, b, TENSOR_CORES: tl.constexpr):
    return dot(a, tl.trans(b), tl.zeros([TILE, TILE], tl.float32), TENSOR_CORES)


@triton.jit(do_not_specialize=IMAGE)
def forward(
    qkv, table, leads, out, log_sums, scale, height, width,
    SIZES: tl.constexpr, DILATIONS: tl.constexpr, MOST: tl.constexpr, HEADS: tl.constexpr,
    DIM: tl.constexpr, PADDED: tl.constexpr, TENSOR_CORES: tl.constexpr,
):  # fmt: skip
    """Writes `out` and, for the backward pass, the logarithm of each softmax's denominator."""
    SHARE: tl.constexpr = HEADS // len(SIZES)
    head, vector, rows, columns, top, left = _locate(leads, height, width, SIZES, DILATIONS, HEADS)
    if top >= rows[3] or left >= columns[3]:
        return
    image = tl.program_id(2).to(tl.int64) * height * width
    qkv += image * (3 * HEADS * DIM)
    pixels, exist = _tile(rows, columns, top, left, width)
    q = _load(qkv, pixels, vector, 3 * HEADS, DIM, PADDED)
    windows = _windows(rows, columns, top, left, MOST)

    peak = tl.full([TILE], -1e38, tl.float32)  # finite, for a query may see no key of the first tile
    total = tl.zeros([TILE], tl.float32)
    result = tl.zeros([TILE, PADDED], tl.float32)
    first_row, down = _keys_of(rows, top)
    first_column, across = _keys_of(columns, left)
    for i in range(down):
        for j in range(across):
            y, x = first_row + i * SIDE, first_column + j * SIDE
            keys, _ = _tile(rows, columns, y, x, width)
            k = _load(qkv, keys, vector + SHARE, 3 * HEADS, DIM, PADDED)
            v = _load(qkv, keys, vector + 2 * SHARE, 3 * HEADS, DIM, PADDED)
            bias = _bias(table, head, windows, y, x, rows[4], MOST)
            logits = _times_transposed(q, k, TENSOR_CORES) * (scale * LOG2E) + bias.to(tl.float32)
            new_peak = tl.maximum(peak, tl.max(logits, 1))
            weights, decay = tl.exp2(logits - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak, total = new_peak, total * decay + tl.sum(weights, 1)
            result = dot(weights.to(v.dtype), v, result * decay[:, None], TENSOR_CORES)

    result = saturate(result * (1 / total)[:, None], out.dtype.element_ty)
    _store(out, image + pixels, exist, head, result, HEADS, DIM)
    tl.store(log_sums + (image + pixels) * HEADS + head, peak + tl.log2(total), exist)


@triton.jit
def _add_diagonals(d_bias, d_logits, down, right, size, MOST: tl.constexpr, TENSOR_CORES: tl.constexpr):
    """Sum the logits' gradients by key − query, for a tile of keys `down` and `right` of the queries, into `d_bias`.

    Two products with a matrix of ones and zeros do the sums, which leaves 15 × 15 atomic additions of 64 × 64.
    """
    pair, offset = tl.arange(0, TILE)[:, None], tl.arange(0, 2 * SIDE) - (SIDE - 1)
    diagonals = (pair % SIDE - pair // SIDE == offset[None, :]).to(tl.float32).to(d_logits.dtype)
    by_axis = tl.reshape(tl.permute(tl.reshape(d_logits, [SIDE, SIDE, SIDE, SIDE]), [0, 2, 1, 3]), [TILE, TILE])
    by_column = dot(by_axis, diagonals, tl.zeros([TILE, 2 * SIDE], tl.float32), TENSOR_CORES).to(d_logits.dtype)
    sums = dot(tl.trans(diagonals), by_column, tl.zeros([2 * SIDE, 2 * SIDE], tl.float32), TENSOR_CORES)
    row, column = (down + offset + size - 1)[:, None], (right + offset + size - 1)[None, :]
    inside = (row >= 0) & (row < 2 * size - 1) & (column >= 0) & (column < 2 * size - 1)
    tl.debug_barrier()  # puts these additions after the last tile's, which other threads made
    tl.atomic_add(d_bias + row * (2 * MOST - 1) + column, sums, inside, sem="relaxed")


@triton.jit(do_not_specialize=[*IMAGE, "copies"])
def backward_queries(
    qkv, table, leads, out, log_sums, d_out, deltas, d_qkv, d_bias, copies, scale, height, width,
    SIZES: tl.constexpr, DILATIONS: tl.constexpr, MOST: tl.constexpr, HEADS: tl.constexpr,
    DIM: tl.constexpr, PADDED: tl.constexpr, TENSOR_CORES: tl.constexpr,
):  # fmt: skip
    """Writes the gradient of q and `deltas` = out · d_out, and adds to one of `copies` of the bias gradient, if any."""
    SHARE: tl.constexpr = HEADS // len(SIZES)
    head, vector, rows, columns, top, left = _locate(leads, height, width, SIZES, DILATIONS, HEADS)
    if top >= rows[3] or left >= columns[3]:
        return
    image = tl.program_id(2).to(tl.int64) * height * width
    qkv += image * (3 * HEADS * DIM)
    pixels, exist = _tile(rows, columns, top, left, width)
    q = _load(qkv, pixels, vector, 3 * HEADS, DIM, PADDED)
    windows = _windows(rows, columns, top, left, MOST)
    pixels += image
    d_result = _load(d_out, pixels, head, HEADS, DIM, PADDED)
    delta = tl.sum(d_result.to(tl.float32) * _load(out, pixels, head, HEADS, DIM, PADDED).to(tl.float32), 1)
    tl.store(deltas + pixels * HEADS + head, delta, exist)
    log_sum = tl.load(log_sums + pixels * HEADS + head, exist, float("inf"))  # no weight for a repeated query
    if d_bias is not None:
        slot = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * (tl.num_programs(0) // HEADS)
        copy = (slot + tl.program_id(0) // HEADS) % copies
        d_bias += (copy.to(tl.int64) * HEADS + head) * (2 * MOST - 1) * (2 * MOST - 1)

    d_q = tl.zeros([TILE, PADDED], tl.float32)
    first_row, down = _keys_of(rows, top)
    first_column, across = _keys_of(columns, left)
    for i in range(down):
        for j in range(across):
            y, x = first_row + i * SIDE, first_column + j * SIDE
            keys, _ = _tile(rows, columns, y, x, width)
            k = _load(qkv, keys, vector + SHARE, 3 * HEADS, DIM, PADDED)
            v = _load(qkv, keys, vector + 2 * SHARE, 3 * HEADS, DIM, PADDED)
            bias = _bias(table, head, windows, y, x, rows[4], MOST)
            logits = _times_transposed(q, k, TENSOR_CORES) * (scale * LOG2E) + bias.to(tl.float32)
            weights = tl.exp2(logits - log_sum[:, None])
            d_logits = (weights * (_times_transposed(d_result, v, TENSOR_CORES) - delta[:, None])).to(k.dtype)
            d_q = dot(d_logits, k, d_q, TENSOR_CORES)
            if d_bias is not None:
                _add_diagonals(d_bias, d_logits, y - top, x - left, rows[4], MOST, TENSOR_CORES)
    _store(d_qkv, pixels, exist, vector, d_q * scale, 3 * HEADS, DIM)


@triton.jit(do_not_specialize=IMAGE)
def backward_keys(
    qkv, table, leads, log_sums, d_out, deltas, d_qkv, scale, height, width,
    SIZES: tl.constexpr, DILATIONS: tl.constexpr, MOST: tl.constexpr, HEADS: tl.constexpr,
    DIM: tl.constexpr, PADDED: tl.constexpr, TENSOR_CORES: tl.constexpr, REACH: tl.constexpr,
):  # fmt: skip
    """Writes the gradients of k and v. The program's tile is of keys, and its matrices are (keys, queries)."""
    SHARE: tl.constexpr = HEADS // len(SIZES)
    head, vector, rows, columns, top, left = _locate(leads, height, width, SIZES, DILATIONS, HEADS)
    if top >= rows[3] or left >= columns[3]:
        return
    image = tl.program_id(2).to(tl.int64) * height * width
    keys, exist = _tile(rows, columns, top, left, width)
    k = _load(qkv, image + keys, vector + SHARE, 3 * HEADS, DIM, PADDED)
    v = _load(qkv, image + keys, vector + 2 * SHARE, 3 * HEADS, DIM, PADDED)

    d_k = tl.zeros([TILE, PADDED], tl.float32)
    d_v = tl.zeros([TILE, PADDED], tl.float32)
    first_row, down = _queries_of(rows, top, REACH)
    first_column, across = _queries_of(columns, left, REACH)
    for i in range(down):
        for j in range(across):
            y, x = first_row + i * SIDE, first_column + j * SIDE
            pixels, real = _tile(rows, columns, y, x, width)
            pixels += image
            q = _load(qkv, pixels, vector, 3 * HEADS, DIM, PADDED)
            d_result = _load(d_out, pixels, head, HEADS, DIM, PADDED)
            log_sum = tl.load(log_sums + pixels * HEADS + head, real, float("inf"))
            delta = tl.load(deltas + pixels * HEADS + head)
            bias = tl.trans(_bias(table, head, _windows(rows, columns, y, x, MOST), top, left, rows[4], MOST))
            logits = _times_transposed(k, q, TENSOR_CORES) * (scale * LOG2E) + bias.to(tl.float32)
            weights = tl.exp2(logits - log_sum[None, :])
            d_logits = weights * (_times_transposed(v, d_result, TENSOR_CORES) - delta[None, :])
            d_v = dot(weights.to(q.dtype), d_result, d_v, TENSOR_CORES)
            d_k = dot(d_logits.to(q.dtype), q, d_k, TENSOR_CORES)
    _store(d_qkv, image + keys, exist, vector + SHARE, d_k * scale, 3 * HEADS, DIM)
    _store(d_qkv, image + keys, exist, vector + 2 * SHARE, d_v, 3 * HEADS, DIM)
