"""Dense convolutions and linear layers, fused with the operations before them and the residual after them.

LayerNorm, or MSConv and the star operation, can come first. For each tile and each tap (kernel position), the input is
copied into a panel (see `tiles.py`), which `products.py` multiplies by the weights.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from mat_arch.kernels.numba import depthwise
from mat_arch.kernels.numba.depthwise import Filters, Groups
from mat_arch.kernels.numba.functions import gelu, gelu_and_slope, normalize, normalize_backward
from mat_arch.kernels.numba.launch import Kernel, View, task_range
from mat_arch.kernels.numba.memory import new_planes, scratch_space, thread_sums
from mat_arch.kernels.numba.products import (
    OUTPUTS,
    multiply,
    multiply_pairs,
    pair_channels,
    pair_pixels,
    transpose_panel,
)
from mat_arch.kernels.numba.simd import at, full, get, put, scalars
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

NOTHING = torch.empty(0, 0, 0, 0, dtype=torch.float32, device="cpu")
NO_FILTERS = Filters(Groups(), NOTHING.flatten())


class Dense(NamedTuple):
    """A convolution or linear layer, and the operations fused before it.

    `weight` is (1 or B, outputs, inputs, size, size): shared by all images, or one for each. If `eps` is set, the input
    first goes through LayerNorm without weight and bias. If `filters` is set, the input goes through these depth-wise
    filters, and then becomes GELU(first half) · second half.
    """

    weight: Tensor
    bias: Tensor
    bf16: bool
    eps: float = -1.0
    filters: Filters = NO_FILTERS


@cache
def kernels(bf16: bool, groups: Groups) -> tuple[Kernel, Kernel]:
    """Return the forward and backward kernels for this precision and these depth-wise groups."""
    product, star, gather_filtered = (
        multiply_pairs if bf16 else multiply,
        bool(groups.sizes),
        depthwise.gatherer(groups),
    )

    def convolve(
        part: int,
        parts: int,
        x: View,
        weights: View,
        bias: View,
        residual: View,
        y: View,
        filters: View,
        eps: float,
        scratch: View,
    ) -> None:
        panel, sums = at(scratch, (part, 0)), at(scratch, (part, 1))
        size, outputs = weights.shape[1], y.shape[1]
        depth = x.shape[1] // 2 if star else x.shape[1]
        ahead = 0 if star else ceil_div(depth, ceil_div(outputs, OUTPUTS))  # channels to prefetch with each product
        for tile in task_range(count_tiles(y), part, parts):
            b, top, left = locate(y, tile)
            next_b, next_top, next_left = locate(y, tile + 1)
            mask = inside(y, top, left)
            for tap in range(size * size):
                ty, tx = tap // size, tap % size
                if star:
                    gather_filtered(x, tile, filters, panel)
                    for c in range(depth):
                        put(panel, c, gelu(channel(panel, c)) * channel(panel, depth + c))
                else:
                    gather(x, b, top + ty - size // 2, left + tx - size // 2, panel)
                if eps >= 0:
                    normalize(panel, depth, eps)
                if bf16:
                    pair_channels(panel, depth)
                last = tap == size * size - 1
                for group in range(ceil_div(outputs, OUTPUTS)):
                    n, slot = group * OUTPUTS, group if size > 1 else 0
                    present = min(OUTPUTS, outputs - n)
                    if last:
                        for c in range(group * ahead, min((group + 1) * ahead, depth)):
                            fetch(x, next_b, c, next_top + size // 2, next_left + size // 2)
                        for c in range(n, n + present):
                            fetch(y, next_b, c, next_top, next_left)
                            if residual.shape[1]:
                                fetch(residual, next_b, c, next_top, next_left)
                    if tap:
                        start = get(sums, slot, OUTPUTS, ROWS)
                    else:
                        start = full(OUTPUTS, ROWS, scalars(at(bias, (n,)), OUTPUTS, bias.steps[0], present))
                    put(
                        sums, slot, product(at(weights, (b, ty, tx, n)), weights.steps[3], present, panel, depth, start)
                    )
                    for i in range(present if last else 0):
                        result = channel(sums, slot * OUTPUTS + i)
                        if residual.shape[1]:
                            result = result + read(residual, b, n + i, top, left, mask)
                        write(y, b, n + i, top, left, mask, result)

    def convolve_backward(
        part: int,
        parts: int,
        dy: View,
        x: View,
        weights: View,
        residual: View,
        dx: View,
        dw: View,
        filters: View,
        eps: float,
        scratch: View,
    ) -> None:
        """Write `dx` and add to `dw`. With the star operation, `dx` is the gradient of the filters' output."""
        inputs, slopes, grads = at(scratch, (part, 0)), at(scratch, (part, 1)), at(scratch, (part, 2))
        transposed, sums, paired = at(scratch, (part, 3)), at(scratch, (part, 4)), at(scratch, (part, 5))
        size, depth, outputs = weights.shape[1], weights.shape[3], dy.shape[1]
        scale = full(1, ROWS, 1.0)
        for tile in task_range(count_tiles(x), part, parts):
            b, top, left = locate(x, tile)
            next_b, next_top, next_left = locate(x, tile + 1)
            if star:
                gather_filtered(x, tile, filters, inputs)
                for c in range(depth):
                    (gate, slope), value = gelu_and_slope(channel(inputs, c)), channel(inputs, depth + c)
                    put(inputs, c, gate * value)
                    put(slopes, c, slope * value)
                    put(slopes, depth + c, gate)
            else:
                gather(x, b, top, left, inputs)
            if eps >= 0:
                scale = normalize(inputs, depth, eps)
            put(inputs, depth, full(1, ROWS, 1.0))  # the bias is the weight of a channel of ones
            if bf16:
                pair_pixels(inputs, depth + 1, paired)
            transpose_panel(paired if bf16 else inputs, depth + 1, ROWS // 2 if bf16 else ROWS, transposed)

            for tap in range(size * size):
                ty, tx = tap // size, tap % size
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
                        put(
                            total,
                            group,
                            product(rows, PIXELS, present, transposed + g * PIXELS * PIXELS, PIXELS, start),
                        )
                if bf16:
                    pair_channels(grads, outputs)
                for group in range(ceil_div(depth, OUTPUTS)):
                    k = group * OUTPUTS
                    present = min(OUTPUTS, depth - k)
                    for c in range(k, k + present if tap == 0 else 0):
                        fetch(dx, b, c, top, left)
                        if star:
                            fetch(dx, b, depth + c, top, left)
                        else:
                            fetch(x, next_b, c, next_top, next_left)
                        if residual.shape[1]:
                            fetch(residual, b, c, top, left)
                    start = get(sums, group, OUTPUTS, ROWS) if tap else full(OUTPUTS, ROWS, 0.0)
                    put(
                        sums,
                        group,
                        product(at(weights, (b, ty, tx, k)), weights.steps[3], present, grads, outputs, start),
                    )

            if eps >= 0:
                normalize_backward(inputs, scale, depth, sums)
            mask = inside(x, top, left)
            for c in range(x.shape[1]):
                result = channel(sums, c if c < depth else c - depth)
                if star:
                    result = result * channel(slopes, c)
                if residual.shape[1]:
                    result = result + read(residual, b, c, top, left, mask)
                write(dx, b, c, top, left, mask, result)

    return Kernel(convolve, bf16, groups), Kernel(convolve_backward, bf16, groups)


def _pack_weights(weights: Tensor, batch: int, bf16: bool) -> Tensor:
    """Return weights of shape (1 or B, size, size, rows, depth) in the kernels' layout, with bf16 packed in pairs."""
    if bf16:
        pairs = F.pad(weights.bfloat16(), (0, weights.shape[4] % 2))
        weights = pairs.flatten().view(torch.float32).view(*pairs.shape[:4], pairs.shape[4] // 2)
    return weights.contiguous().expand(batch, -1, -1, -1, -1)


def _scratch_panels(count: int, channels: int) -> Tensor:
    """Allocate `count` panels per thread, with room for complete groups of channels and for the channel of ones."""
    return scratch_space(count, ceil_div(channels + OUTPUTS, PIXELS) * PIXELS, PIXELS)


def forward(x: Tensor, layer: Dense, residual: Tensor = NOTHING, y: Tensor | None = None) -> Tensor:
    """Return layer(x) + residual, written to `y` if it is given."""
    (groups, filters), (_, outputs, inputs, _, _) = layer.filters, layer.weight.shape
    y = new_planes(x, outputs) if y is None else y
    expected = {2 * inputs, sum(groups.widths)} if groups.sizes else {inputs}
    if (
        expected != {x.shape[1]}
        or len(layer.bias) != outputs
        or (residual is not NOTHING and residual.shape != y.shape)
    ):
        raise ValueError(
            f"a layer of {inputs} to {outputs} channels does not fit its input {tuple(x.shape)} or residual"
        )
    weights = _pack_weights(layer.weight.permute(0, 3, 4, 1, 2), len(x), layer.bf16)
    scratch = _scratch_panels(2, max(x.shape[1], outputs))
    kernels(layer.bf16, groups)[0](x, weights, layer.bias, residual, y, filters, layer.eps, scratch)
    return y


def backward(dy: Tensor, x: Tensor, layer: Dense, residual: Tensor = NOTHING) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradient of `x` (or of the filters' output) plus `residual`, and those of the weight and the bias."""
    (groups, filters), (sets, outputs, inputs, size, _) = layer.filters, layer.weight.shape
    dx = new_planes(x, x.shape[1])
    sums = thread_sums(sets, size * size, ceil_div(inputs + 1, PIXELS), ceil_div(outputs, OUTPUTS) * OUTPUTS, PIXELS)
    weights = _pack_weights(layer.weight.permute(0, 3, 4, 2, 1), len(x), layer.bf16)
    by_image, scratch = sums.expand(-1, len(x), -1, -1, -1, -1), _scratch_panels(6, max(x.shape[1], outputs))
    kernels(layer.bf16, groups)[1](dy, x, weights, residual, dx, by_image, filters, layer.eps, scratch)
    dw = sums.sum(0).permute(0, 3, 2, 4, 1).flatten(2, 3)[:, :outputs]
    return dx, dw[:, :, :inputs].reshape(layer.weight.shape), dw[:, :, inputs, size * size // 2].sum(0)
