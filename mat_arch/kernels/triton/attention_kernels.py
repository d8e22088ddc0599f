"""Multi-range attention in the style of FlashAttention: one launch for all window sizes, and no attention matrix.

Each program takes one head and one tile of 8 × 8 pixels **of a dilation's sub-grid**, and loops over the tiles of
STEP × 8 that its windows reach. Coordinates are on the sub-grid unless they are called pixels. A position's *lead* is
the number of keys in its window that lie before it. For each window size, `leads` holds the lead of each pixel row and
then of each pixel column.

A query's biases for a tile of keys are contiguous in the *strip table*, which `strip_table` lays out as
[head][lead of the query][tile's first column in the window + 7][key row − query row + size − 1][8 key columns], with −∞
for the columns outside the window. So biases come in 16-byte loads, the mask costs nothing per logit, and the table
does not depend on the image. Logits are in base 2.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from mat_arch.kernels.triton.runtime import dot, inline, saturate

SIDE = tl.constexpr(8)  # 8 half-precision biases fill a 16-byte load
TILE = tl.constexpr(64)  # the rows of one Hopper matrix instruction
LOG2E = tl.constexpr(1.4426950408889634)
IMAGE = ["height", "width"]  # never specialised on, so that a new image size compiles nothing


@triton.jit
def strip_table(table, biases, SIZES: tl.constexpr, MAX_SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Fill the strip table from the position biases. Every head gets room for the largest window size, `MAX_SIZE`.

    Grid: (blocks of one head's table, heads per window size).
    """
    PARAM_KEYS: tl.constexpr = MAX_SIZE * (MAX_SIZE + SIDE - 1) * (2 * MAX_SIZE - 1) * SIDE
    entry = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    head = tl.program_id(1)
    strip = entry // (SIDE * (2 * MAX_SIZE - 1))
    row = entry // SIDE % (2 * MAX_SIZE - 1)
    lead = strip // (MAX_SIZE + SIDE - 1)
    column = strip % (MAX_SIZE + SIDE - 1) - (SIDE - 1) + entry % SIDE
    for i in tl.static_range(len(SIZES)):
        span = 2 * SIZES[i] - 1
        inside = (column >= 0) & (column < SIZES[i]) & (lead < SIZES[i]) & (row < span)
        bias = tl.zeros([BLOCK], tl.float32)
        if len(biases) > 0:
            place = (head * span + row) * span + column - lead + SIZES[i] - 1
            bias = tl.load(biases[i] + place, inside, 0.0).to(tl.float32) * LOG2E
        bias = tl.where(inside, saturate(bias, table.dtype.element_ty), float("-inf"))
        tl.store(table + (i * tl.num_programs(1) + head) * PARAM_KEYS + entry, bias, entry < PARAM_KEYS)


@inline
def _axis(slot, leads, length, size, dilation):
    """Return a sub-grid's axis as (leads, first pixel, dilation, length, size), and where tile `slot` starts on it."""
    origin = slot % dilation
    return (leads, origin, dilation, (length - origin + dilation - 1) // dilation, size), slot // dilation * SIDE


@inline
def _locate(leads, height, width, SIZES: tl.constexpr, DILATIONS: tl.constexpr, HEADS: tl.constexpr):
    """Return the program's head, its q's index among a pixel's 3 × HEADS vectors, its axes, and its tile's corner.

    Grid: (tile columns × heads, tile rows, images), so that programs which share cache lines run together.
    """
    GROUP_HEADS: tl.constexpr = HEADS // len(SIZES)
    head = tl.program_id(0) % HEADS
    which = head // GROUP_HEADS
    size, dilation = SIZES[0], DILATIONS[0]
    for i in tl.static_range(len(SIZES)):
        size, dilation = tl.where(which == i, SIZES[i], size), tl.where(which == i, DILATIONS[i], dilation)
    leads += which * (height + width)
    rows, top = _axis(tl.program_id(1), leads, height, size, dilation)
    columns, left = _axis(tl.program_id(0) // HEADS, leads + height, width, size, dilation)
    return head, head + 2 * GROUP_HEADS * which, rows, columns, top, left


@inline
def _pixel(axis, position):
    """Return the pixel coordinate of `position`. Positions past the end repeat the last, so that loads need no mask."""
    _, origin, dilation, length, _ = axis
    return origin + tl.minimum(position, length - 1) * dilation


@inline
def _start(axis, position):
    """Return the first key in the window of `position`."""
    return tl.minimum(position, axis[3] - 1) - tl.load(axis[0] + _pixel(axis, position))


@inline
def _keys_of(axis, first, STEP: tl.constexpr):
    """Return the first key that a tile of queries attends to, and the number of tiles from there to the last."""
    start = _start(axis, first)
    return start, tl.cdiv(_start(axis, first + SIDE - 1) + axis[4] - start, STEP)


@inline
def _queries_of(axis, first, STEP: tl.constexpr, REACH: tl.constexpr):
    """Return the first query that attends to a tile of keys, and the number of tiles from there to the last."""
    _, _, _, length, size = axis
    position = tl.minimum(tl.maximum(first - size + 1, 0) + tl.arange(0, REACH), length - 1)
    start = _start(axis, position)
    sees = (start < first + SIDE) & (start + size > first)
    earliest = tl.min(tl.where(sees, position, length))
    return earliest, (tl.max(tl.where(sees, position, 0)) - earliest) // STEP + 1


@inline
def _tile(rows, columns, top, left, width, ROWS: tl.constexpr):
    """Return a tile's pixels as 64-bit offsets into the image, and a mask of those inside the image."""
    y, x = top + tl.arange(0, ROWS * SIDE) // SIDE, left + tl.arange(0, ROWS * SIDE) % SIDE
    return (_pixel(rows, y) * width + _pixel(columns, x)).to(tl.int64), (y < rows[3]) & (x < columns[3])


@inline
def _windows(rows, columns, top, left, ROWS: tl.constexpr, MAX_SIZE: tl.constexpr):
    """Return the first row and column of each query's window, and its strip-table offset for a key at (0, 0)."""
    y = tl.minimum(top + tl.arange(0, ROWS * SIDE) // SIDE, rows[3] - 1)
    x = tl.minimum(left + tl.arange(0, ROWS * SIDE) % SIDE, columns[3] - 1)
    first_column = _start(columns, x)
    strip = (x - first_column) * (MAX_SIZE + SIDE - 1) - first_column + SIDE - 1
    return _start(rows, y), first_column, strip * (2 * MAX_SIZE - 1) - y + rows[4] - 1


@inline
def _bias(table, head, windows, top, left, size, ROWS: tl.constexpr, MAX_SIZE: tl.constexpr):
    """Load the (queries, keys) bias for the tile of keys at (top, left), with −∞ outside each query's window."""
    first_row, first_column, strip = windows
    key = tl.arange(0, ROWS * SIDE)[None, :]
    strip += (head * MAX_SIZE * (MAX_SIZE + SIDE - 1) + left) * (2 * MAX_SIZE - 1) + top
    row = top + key // SIDE - first_row[:, None]
    touches = (left + SIDE > first_column) & (left < first_column + size)
    inside = touches[:, None] & (row >= 0) & (row < size)
    return tl.load(table + strip[:, None] * SIDE + key, inside, float("-inf")).to(tl.float32)


@inline
def _load(
    tensor, pixels, vector, VECTORS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, PAD: tl.constexpr = 0
):
    """Load a (pixels, PADDED) block from a tensor that has `VECTORS` vectors of `DIM` channels per pixel."""
    channel = tl.arange(0, PADDED)[None, :]
    return tl.load(tensor + vector * DIM + pixels[:, None] * (VECTORS * DIM) + channel, channel < DIM, PAD)


@inline
def _store(tensor, pixels, exist, vector, value, VECTORS: tl.constexpr, DIM: tl.constexpr):
    channel = tl.arange(0, value.shape[1])[None, :]
    place = tensor + vector * DIM + pixels[:, None] * (VECTORS * DIM) + channel
    tl.store(place, value.to(tensor.dtype.element_ty), exist[:, None] & (channel < DIM))


@inline
def _scaled(q, scale):
    """Scale q, so that one matrix product, with the bias as its accumulator, gives the base-2 logits."""
    return saturate(q.to(tl.float32) * (scale * LOG2E), q.dtype)


@inline
def _softmax_backward(q, k, v, bias, log_sum, d_result, delta, TENSOR_CORES: tl.constexpr):
    """Return the recomputed attention weights and the gradients of their logits, both (queries, keys)."""
    weights = tl.exp2(dot(q, tl.trans(k), bias, TENSOR_CORES) - log_sum[:, None])
    d_weights = dot(d_result, tl.trans(v), None, TENSOR_CORES)
    return weights.to(q.dtype), (weights * (d_weights - delta[:, None])).to(q.dtype)


@triton.jit(do_not_specialize=IMAGE)
def forward(
    qkv, table, leads, out, log_sums, scale, height, width,
    SIZES: tl.constexpr, DILATIONS: tl.constexpr, MAX_SIZE: tl.constexpr, HEADS: tl.constexpr,
    DIM: tl.constexpr, PADDED: tl.constexpr, STEP: tl.constexpr, TENSOR_CORES: tl.constexpr,
):  # fmt: skip
    """Write `out` and, for the backward pass, the base-2 logarithm of each softmax's denominator."""
    GROUP_HEADS: tl.constexpr = HEADS // len(SIZES)
    head, vector, rows, columns, top, left = _locate(leads, height, width, SIZES, DILATIONS, HEADS)
    if top >= rows[3] or left >= columns[3]:
        return
    image = tl.program_id(2).to(tl.int64) * height * width
    qkv += image * (3 * HEADS * DIM)
    pixels, exist = _tile(rows, columns, top, left, width, SIDE)
    q = _scaled(_load(qkv, pixels, vector, 3 * HEADS, DIM, PADDED), scale)
    windows = _windows(rows, columns, top, left, SIDE, MAX_SIZE)

    peak = tl.full([TILE], -1e38, tl.float32)  # not −∞: a query's window may hold no key of the first tile
    total = tl.zeros([TILE], tl.float32)
    result = tl.zeros([TILE, PADDED], tl.float32)
    first_row, down = _keys_of(rows, top, STEP)
    first_column, across = _keys_of(columns, left, SIDE)
    for i in range(down):
        for j in range(across):
            y, x = first_row + i * STEP, first_column + j * SIDE
            keys, _ = _tile(rows, columns, y, x, width, STEP)
            k = _load(qkv, keys, vector + GROUP_HEADS, 3 * HEADS, DIM, PADDED)
            v = _load(qkv, keys, vector + 2 * GROUP_HEADS, 3 * HEADS, DIM, PADDED, 1.0)
            logits = dot(q, tl.trans(k), _bias(table, head, windows, y, x, rows[4], STEP, MAX_SIZE), TENSOR_CORES)
            new_peak = tl.maximum(peak, tl.max(logits, 1))
            weights, decay = tl.exp2(logits - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak = new_peak
            if DIM == PADDED:
                total = total * decay + tl.sum(weights, 1)
            result = dot(weights.to(v.dtype), v, result * decay[:, None], TENSOR_CORES)

    if DIM < PADDED:  # v was padded with ones, so the product has summed the weights
        total = tl.sum(tl.where(tl.arange(0, PADDED)[None, :] == DIM, result, 0.0), 1)
    result = saturate(result * (1 / total)[:, None], out.dtype.element_ty)
    _store(out, image + pixels, exist, head, result, HEADS, DIM)
    tl.store(log_sums + (image + pixels) * HEADS + head, peak + tl.log2(total), exist)


@inline
def _diagonals(offset, KEYS: tl.constexpr, dtype: tl.constexpr):
    """Return an (8 queries × KEYS, offsets) matrix for one axis: 1 where key − query equals the offset, else 0."""
    pair = tl.arange(0, SIDE * KEYS)[:, None]
    return (pair % KEYS - pair // KEYS == offset[None, :]).to(tl.float32).to(dtype)


@inline
def _add_diagonals(d_bias, d_logits, down, right, size, MAX_SIZE: tl.constexpr, TENSOR_CORES: tl.constexpr):
    """Sum the logits' gradients by key − query, for a tile of keys `down` and `right` of the queries, into `d_bias`.

    Two products with matrices of ones and zeros do the sums, so 15 × 15 atomic additions replace 64 × 64.
    """
    STEP: tl.constexpr = d_logits.shape[1] // SIDE
    DTYPE: tl.constexpr = d_logits.dtype
    offset = tl.arange(0, 2 * SIDE) - (SIDE - 1)
    sums = tl.reshape(tl.permute(tl.reshape(d_logits, [SIDE, SIDE, STEP, SIDE]), [0, 2, 1, 3]), [SIDE * STEP, TILE])
    sums = dot(sums, _diagonals(offset, SIDE, DTYPE), None, TENSOR_CORES).to(DTYPE)
    sums = dot(tl.trans(_diagonals(offset, STEP, DTYPE)), sums, None, TENSOR_CORES)
    row, column = (down + offset + size - 1)[:, None], (right + offset + size - 1)[None, :]
    inside = (row >= 0) & (row < 2 * size - 1) & (column >= 0) & (column < 2 * size - 1)
    tl.debug_barrier()  # puts these additions after the last tile's, which other threads made
    tl.atomic_add(d_bias + row * (2 * MAX_SIZE - 1) + column, sums, inside, sem="relaxed")


@triton.jit(do_not_specialize=[*IMAGE, "copies"])
def backward_queries(
    qkv, table, leads, out, log_sums, d_out, deltas, d_qkv, d_bias, copies, scale, height, width,
    SIZES: tl.constexpr, DILATIONS: tl.constexpr, MAX_SIZE: tl.constexpr, HEADS: tl.constexpr,
    DIM: tl.constexpr, PADDED: tl.constexpr, STEP: tl.constexpr, TENSOR_CORES: tl.constexpr,
):  # fmt: skip
    """Write the gradient of q and `deltas` = out · d_out. If `d_bias` is given, add to one of its `copies`."""
    GROUP_HEADS: tl.constexpr = HEADS // len(SIZES)
    head, vector, rows, columns, top, left = _locate(leads, height, width, SIZES, DILATIONS, HEADS)
    if top >= rows[3] or left >= columns[3]:
        return
    image = tl.program_id(2).to(tl.int64) * height * width
    qkv += image * (3 * HEADS * DIM)
    pixels, exist = _tile(rows, columns, top, left, width, SIDE)
    q = _scaled(_load(qkv, pixels, vector, 3 * HEADS, DIM, PADDED), scale)
    windows = _windows(rows, columns, top, left, SIDE, MAX_SIZE)
    pixels += image
    d_result = _load(d_out, pixels, head, HEADS, DIM, PADDED)
    delta = tl.sum(d_result.to(tl.float32) * _load(out, pixels, head, HEADS, DIM, PADDED).to(tl.float32), 1)
    tl.store(deltas + pixels * HEADS + head, delta, exist)
    log_sum = tl.load(log_sums + pixels * HEADS + head, exist, float("inf"))  # no weight for a repeated query
    if d_bias is not None:
        slot = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * (tl.num_programs(0) // HEADS)
        copy = (slot + tl.program_id(0) // HEADS) % copies
        d_bias += (copy.to(tl.int64) * HEADS + head) * (2 * MAX_SIZE - 1) * (2 * MAX_SIZE - 1)

    d_q = tl.zeros([TILE, PADDED], tl.float32)
    first_row, down = _keys_of(rows, top, STEP)
    first_column, across = _keys_of(columns, left, SIDE)
    for i in range(down):
        for j in range(across):
            y, x = first_row + i * STEP, first_column + j * SIDE
            keys, _ = _tile(rows, columns, y, x, width, STEP)
            k = _load(qkv, keys, vector + GROUP_HEADS, 3 * HEADS, DIM, PADDED)
            v = _load(qkv, keys, vector + 2 * GROUP_HEADS, 3 * HEADS, DIM, PADDED)
            bias = _bias(table, head, windows, y, x, rows[4], STEP, MAX_SIZE)
            d_logits = _softmax_backward(q, k, v, bias, log_sum, d_result, delta, TENSOR_CORES)[1]
            d_q = dot(d_logits, k, d_q, TENSOR_CORES)
            if d_bias is not None:
                _add_diagonals(d_bias, d_logits, y - top, x - left, rows[4], MAX_SIZE, TENSOR_CORES)
    _store(d_qkv, pixels, exist, vector, d_q * scale, 3 * HEADS, DIM)


@triton.jit(do_not_specialize=IMAGE)
def backward_keys(
    qkv, table, leads, log_sums, d_out, deltas, d_qkv, scale, height, width,
    SIZES: tl.constexpr, DILATIONS: tl.constexpr, MAX_SIZE: tl.constexpr, HEADS: tl.constexpr,
    DIM: tl.constexpr, PADDED: tl.constexpr, STEP: tl.constexpr, TENSOR_CORES: tl.constexpr, REACH: tl.constexpr,
):  # fmt: skip
    """Write the gradients of k and v. Here each program takes a tile of keys, and loops over tiles of queries."""
    GROUP_HEADS: tl.constexpr = HEADS // len(SIZES)
    head, vector, rows, columns, top, left = _locate(leads, height, width, SIZES, DILATIONS, HEADS)
    if top >= rows[3] or left >= columns[3]:
        return
    image = tl.program_id(2).to(tl.int64) * height * width
    keys, exist = _tile(rows, columns, top, left, width, SIDE)
    k = _load(qkv, image + keys, vector + GROUP_HEADS, 3 * HEADS, DIM, PADDED)
    v = _load(qkv, image + keys, vector + 2 * GROUP_HEADS, 3 * HEADS, DIM, PADDED)

    d_k = tl.zeros([TILE, PADDED], tl.float32)
    d_v = tl.zeros([TILE, PADDED], tl.float32)
    first_row, down = _queries_of(rows, top, STEP, REACH)
    first_column, across = _queries_of(columns, left, SIDE, REACH)
    for i in range(down):
        for j in range(across):
            y, x = first_row + i * STEP, first_column + j * SIDE
            pixels, real = _tile(rows, columns, y, x, width, STEP)
            pixels += image
            q = _scaled(_load(qkv, pixels, vector, 3 * HEADS, DIM, PADDED), scale)
            d_result = _load(d_out, pixels, head, HEADS, DIM, PADDED)
            log_sum = tl.load(log_sums + pixels * HEADS + head, real, float("inf"))
            delta = tl.load(deltas + pixels * HEADS + head)
            bias = _bias(table, head, _windows(rows, columns, y, x, STEP, MAX_SIZE), top, left, rows[4], SIDE, MAX_SIZE)
            weights, d_logits = _softmax_backward(q, k, v, bias, log_sum, d_result, delta, TENSOR_CORES)
            d_v = dot(tl.trans(weights), d_result, d_v, TENSOR_CORES)
            d_k = dot(tl.trans(d_logits), q, d_k, TENSOR_CORES)
    _store(d_qkv, image + keys, exist, vector + GROUP_HEADS, d_k * (1 / LOG2E), 3 * HEADS, DIM)
    _store(d_qkv, image + keys, exist, vector + 2 * GROUP_HEADS, d_v, 3 * HEADS, DIM)
