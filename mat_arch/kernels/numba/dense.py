"""Dense convolutions and linear layers, with the LayerNorm or star before them and the residual after them.

For each tile and each tap of the kernel, the input goes into a panel, and `OUTPUTS` channels at a time are summed in
registers from the panel and broadcast weights.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from mat_arch.kernels.numba import depthwise
from mat_arch.kernels.numba.depthwise import gather_filtered
from mat_arch.kernels.numba.functions import gelu, gelu_and_slope
from mat_arch.kernels.numba.launch import Kernel, View, share, step
from mat_arch.kernels.numba.memory import new_planes, per_thread
from mat_arch.kernels.numba.simd import (
    LANES,
    at,
    full,
    get,
    load,
    matmul,
    matmul_pairs,
    pair,
    put,
    scalars,
    sqrt,
    store,
    transpose_lanes,
)
from mat_arch.kernels.numba.tiles import (
    PIXELS,
    ROWS,
    ceil_div,
    channel,
    count_tiles,
    fetch,
    gather,
    inside,
    locate,
    read,
    write,
)

OUTPUTS = 6  # divides MAT's channel counts, and see ROWS

# What is done to the input first: nothing, LayerNorm without its affine part, or GELU(first half) · second half.
PLAIN, NORM, STAR = range(3)


@step
def normalize(panel: Any, channels: int, eps: float) -> Any:
    """LayerNorm in place. Returns 1 / the standard deviation."""
    mean = variance = full(1, ROWS, 0.0)
    for c in range(channels):
        mean = mean + channel(panel, c)
    mean = mean * (1.0 / channels)
    for c in range(channels):
        deviation = channel(panel, c) - mean
        variance = variance + deviation * deviation
    scale = 1.0 / sqrt(variance * (1.0 / channels) + eps)
    for c in range(channels):
        put(panel, c, (channel(panel, c) - mean) * scale)
    return scale


@step
def normalize_backward(normalized: Any, scale: Any, channels: int, grads: Any) -> None:
    """Turn the gradients of `normalize`'s result into those of its input, in place."""
    mean = along = full(1, ROWS, 0.0)
    for c in range(channels):
        mean = mean + channel(grads, c)
        along = along + channel(grads, c) * channel(normalized, c)
    mean, along = mean * (1.0 / channels), along * (1.0 / channels)
    for c in range(channels):
        put(grads, c, (channel(grads, c) - mean - channel(normalized, c) * along) * scale)


@step
def multiply(rows: Any, row_step: int, present: int, panel: Any, depth: int, sums: Any) -> Any:
    """`sums` plus the product of `OUTPUTS` rows of floats, of which `present` exist, with a panel."""
    for k in range(depth):
        sums = matmul(scalars(rows + k, OUTPUTS, row_step, present), channel(panel, k), sums)
    return sums


@step
def multiply_pairs(rows: Any, row_step: int, present: int, panel: Any, depth: int, sums: Any) -> Any:
    """`multiply` in bf16, with the rows and the panel paired along the depth."""
    for k in range(ceil_div(depth, 2)):
        sums = matmul_pairs(scalars(rows + k, OUTPUTS, row_step, present), channel(panel, k), sums)
    return sums


@step
def pair_channels(panel: Any, channels: int, paired: Any) -> None:
    put(panel, channels, full(1, ROWS, 0.0))
    for c in range(ceil_div(channels, 2)):
        put(paired, c, pair(channel(panel, 2 * c), channel(panel, 2 * c + 1)))


@step
def pair_pixels(panel: Any, channels: int, paired: Any) -> None:
    """Each channel's first and second half of pixels, side by side in its first half."""
    for c in range(channels):
        put(paired, 2 * c, pair(get(panel, 2 * c, 1, HALF), get(panel, 2 * c + 1, 1, HALF)))


HALF = ROWS // 2


@step
def turn(panel: Any, channels: int, rows: int, turned: Any) -> None:
    """Pixels for channels: `turned` is (groups, PIXELS pixels, PIXELS channels), a panel for each group."""
    everything = full(1, 1, 0.0) < 1.0
    for c in range(0, channels, LANES):
        for row in range(rows):
            square = load(panel + (c * PIXELS + row * LANES), LANES, 1, PIXELS, 0, everything)
            corner = (c // PIXELS * PIXELS + row * LANES) * PIXELS + c % PIXELS
            store(turned + corner, transpose_lanes(square), PIXELS, 0, everything)


@cache
def forward_kernel(bf16: bool) -> Kernel:
    product = multiply_pairs if bf16 else multiply

    def convolve(
        part: int,
        parts: int,
        x: View,
        weights: View,
        bias: View,
        residual: View,
        y: View,
        filters: View,
        sizes: View,
        form: int,
        eps: float,
        scratch: View,
    ) -> None:
        panel, sums = at(scratch, (part, 0)), at(scratch, (part, 1))
        size, outputs = weights.shape[1], y.shape[1]
        depth = x.shape[1] // 2 if form == STAR else x.shape[1]
        ahead = ceil_div(x.shape[1], ceil_div(outputs, OUTPUTS))
        for tile in share(count_tiles(y), part, parts):
            b, top, left = locate(y, tile)
            next_b, next_top, next_left = locate(y, tile + 1)
            mask = inside(y, top, left)
            for tap in range(size * size):
                dy, dx = divmod(tap, size)
                if form == STAR:
                    gather_filtered(x, b, top, left, filters, sizes, 1.0, panel)
                    for c in range(depth):
                        put(panel, c, gelu(channel(panel, c)) * channel(panel, depth + c))
                else:
                    gather(x, b, top + dy - size // 2, left + dx - size // 2, panel)
                if form == NORM:
                    normalize(panel, depth, eps)
                if bf16:
                    pair_channels(panel, depth, panel)
                last = tap == size * size - 1
                for group in range(ceil_div(outputs, OUTPUTS)):
                    n, slot = group * OUTPUTS, group if size > 1 else 0
                    present = min(OUTPUTS, outputs - n)
                    if last:
                        for c in range(group * ahead, min((group + 1) * ahead, x.shape[1])):
                            fetch(x, next_b, c, next_top, next_left + size // 2)
                        for c in range(n, n + present):
                            fetch(y, b, c, top, left)
                            if residual.shape[1]:
                                fetch(residual, b, c, top, left)
                    if tap:
                        start = get(sums, slot, OUTPUTS, ROWS)
                    else:
                        start = full(OUTPUTS, ROWS, scalars(at(bias, (n,)), OUTPUTS, 1, present))
                    put(
                        sums, slot, product(at(weights, (b, dy, dx, n)), weights.steps[3], present, panel, depth, start)
                    )
                    for i in range(present if last else 0):
                        result = channel(sums, slot * OUTPUTS + i)
                        if residual.shape[1]:
                            result = result + read(residual, b, n + i, top, left, mask)
                        write(y, b, n + i, top, left, mask, result)

    return Kernel(convolve, bf16)


@cache
def backward_kernel(bf16: bool) -> Kernel:
    product = multiply_pairs if bf16 else multiply

    def convolve_backward(
        part: int,
        parts: int,
        dy: View,
        x: View,
        weights: View,
        dx: View,
        dw: View,
        filters: View,
        sizes: View,
        form: int,
        eps: float,
        scratch: View,
    ) -> None:
        inputs, slopes, grads = at(scratch, (part, 0)), at(scratch, (part, 1)), at(scratch, (part, 2))
        turned, sums, paired = at(scratch, (part, 3)), at(scratch, (part, 4)), at(scratch, (part, 5))
        size, depth, outputs = weights.shape[1], weights.shape[3], dy.shape[1]
        scale = full(1, ROWS, 1.0)
        for tile in share(count_tiles(x), part, parts):
            b, top, left = locate(x, tile)
            next_b, next_top, next_left = locate(x, tile + 1)
            if form == STAR:
                gather_filtered(x, b, top, left, filters, sizes, 1.0, inputs)
                for c in range(depth):
                    (gate, slope), value = gelu_and_slope(channel(inputs, c)), channel(inputs, depth + c)
                    put(inputs, c, gate * value)
                    put(slopes, c, slope * value)
                    put(slopes, depth + c, gate)
            else:
                gather(x, b, top, left, inputs)
            if form == NORM:
                scale = normalize(inputs, depth, eps)
            put(inputs, depth, full(1, ROWS, 1.0))  # the bias is the weight of a channel of ones
            if bf16:
                pair_pixels(inputs, depth + 1, paired)
            turn(paired if bf16 else inputs, depth + 1, HALF if bf16 else ROWS, turned)

            for tap in range(size * size):
                ty, tx = divmod(tap, size)
                gather(dy, b, top - ty + size // 2, left - tx + size // 2, grads)
                if bf16:
                    pair_pixels(grads, outputs, paired)
                for group in range(ceil_div(outputs, OUTPUTS)):
                    n = group * OUTPUTS
                    present = min(OUTPUTS, outputs - n)
                    for c in range(n, n + present if tap == 0 else 0):
                        fetch(dy, next_b, c, next_top, next_left)
                    for g in range(dw.shape[3]):
                        rows, total = (paired if bf16 else grads) + n * PIXELS, at(dw, (part, b, tap, g))
                        start = get(total, group, OUTPUTS, ROWS)
                        put(total, group, product(rows, PIXELS, present, turned + g * PIXELS**2, PIXELS, start))
                if bf16:
                    pair_channels(grads, outputs, grads)
                for group in range(ceil_div(depth, OUTPUTS)):
                    k = group * OUTPUTS
                    present = min(OUTPUTS, depth - k)
                    for half in range(0, x.shape[1] if tap == 0 else 0, depth):
                        for c in range(half + k, half + k + present):
                            fetch(x, next_b, c, next_top, next_left)
                            fetch(dx, b, c, top, left)
                    start = get(sums, group, OUTPUTS, ROWS) if tap else full(OUTPUTS, ROWS, 0.0)
                    put(
                        sums,
                        group,
                        product(at(weights, (b, ty, tx, k)), weights.steps[3], present, grads, outputs, start),
                    )

            if form == NORM:
                normalize_backward(inputs, scale, depth, sums)
            mask = inside(x, top, left)
            for c in range(x.shape[1]):
                result = channel(sums, c if c < depth else c - depth)
                write(dx, b, c, top, left, mask, result * channel(slopes, c) if form == STAR else result)

    return Kernel(convolve_backward, bf16)


def packed(weights: Tensor, batch: int, bf16: bool) -> Tensor:
    """(1 or B, size, size, rows, depth) as the kernels read it."""
    if bf16:
        weights = F.pad(weights.bfloat16(), (0, weights.shape[4] % 2)).contiguous().view(torch.float32)
    return weights.contiguous().expand(batch, -1, -1, -1, -1)


def panels(count: int, channels: int) -> Tensor:
    """Room for whole groups of channels, and for the channel of ones."""
    return per_thread(count, ceil_div(channels + OUTPUTS, PIXELS) * PIXELS, PIXELS)


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    filters: Tensor,
    sizes: Tensor,
    form: int,
    eps: float,
    bf16: bool,
) -> Tensor:
    """`weight` is (1 or B, outputs, inputs, size, size): the same for all images, or one for each."""
    y = new_planes(x, weight.shape[1])
    weights = packed(weight.permute(0, 3, 4, 1, 2), len(x), bf16)
    scratch = panels(2, max(x.shape[1], y.shape[1]))
    forward_kernel(bf16)(
        x, weights, bias.contiguous(), y[:, :0] if residual is None else residual, y, filters, sizes, form, eps, scratch
    )
    return y


def backward(
    dy: Tensor, x: Tensor, weight: Tensor, filters: Tensor, sizes: Tensor, form: int, eps: float, bf16: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of `forward`'s `x`, `weight`, `bias` and `filters`."""
    sets, outputs, inputs, size, _ = weight.shape
    dx = new_planes(x, x.shape[1])
    sums = per_thread(sets, size * size, ceil_div(inputs + 1, PIXELS), ceil_div(outputs, OUTPUTS) * OUTPUTS, PIXELS)
    weights = packed(weight.permute(0, 3, 4, 2, 1), len(x), bf16)
    scratch = panels(6, max(x.shape[1], outputs))
    backward_kernel(bf16)(
        dy, x, weights, dx, sums.expand(-1, len(x), -1, -1, -1, -1), filters, sizes, form, eps, scratch
    )
    dx, dfilters = depthwise.backward(dx, x, filters, sizes, 1.0) if form == STAR else (dx, filters.new_empty(0))
    dw = sums.sum(0).permute(0, 3, 2, 4, 1).flatten(2, 3)[:, :outputs]
    return dx, dw[:, :, :inputs].reshape(weight.shape).contiguous(), dw[:, :, inputs, size * size // 2].sum(0), dfilters
