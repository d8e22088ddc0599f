"""Dense convolutions and linear layers, fused with the operations before them and the residual after them.

LayerNorm, or MSConv and the star operation, can come first. For each tile, the input is packed into a panel (see
`tiles.py`), which is multiplied by the weights of `OUTPUTS` channels at a time.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from mat_arch.kernels.numba import depthwise, panels
from mat_arch.kernels.numba.depthwise import Filters, Groups
from mat_arch.kernels.numba.launch import Kernel, View, task_range
from mat_arch.kernels.numba.memory import new_planes, scratch_space, thread_sums
from mat_arch.kernels.numba.panels import OUTPUTS, layer_norm_backward, layer_norm_factors, transpose_panel
from mat_arch.kernels.numba.precision import Precision
from mat_arch.kernels.numba.simd import LANES, at, full, get, put, scalars, store
from mat_arch.kernels.numba.tiles import PIXELS, ROWS, ceil_div, channel, count_tiles, fetch_share, inside, locate

WORDS_IN_CACHE = 30  # so many words of a panel with a border stay in the L1 cache from one tap to the next
NOTHING = torch.empty(0, 0, 0, 0, dtype=torch.float32, device="cpu")
NO_FILTERS = Filters(Groups(), NOTHING.flatten())


class Dense(NamedTuple):
    """A convolution or linear layer, and the operations fused before it.

    `weight` is (1 or B, outputs, inputs, size, size): shared by all images, or one for each. Only a linear layer may
    have `eps` or `filters`. With `eps`, the input first goes through LayerNorm without weight and bias. With `filters`,
    it goes through these depth-wise filters, and then becomes GELU(first half) · second half.
    """

    weight: Tensor
    bias: Tensor
    precision: Precision
    eps: float = -1.0
    filters: Filters = NO_FILTERS


@cache
def kernels(precision: Precision, groups: Groups) -> tuple[Kernel, Kernel]:
    """Return the forward and backward kernels for this precision and these depth-wise groups."""
    per_word, pack, gelu, gelu_and_slope = precision.per_word, precision.pack, precision.gelu, precision.gelu_and_slope
    pack_channels, _, read_channels, write_panel, multiply = panels.functions(precision)
    star, gates, gather_filtered = bool(groups.sizes), sum(groups.widths) // 2, depthwise.gatherer(groups)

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
        """Write layer(x) + residual to `y`, which is packed if it has fewer channels than `bias`."""
        panel, sums = at(scratch, (part, 0)), at(scratch, (part, 1))
        size, words, outputs = 1 if star else weights.shape[1], weights.shape[4], bias.shape[0]
        height, pitch, shares = ROWS + size - 1, ceil_div(LANES + size - 1, LANES) * LANES, ceil_div(outputs, OUTPUTS)
        run = words if size == 1 else WORDS_IN_CACHE
        for tile in task_range(count_tiles(y), part, parts):
            (b, top, left), (next_b, next_top, next_left) = locate(y, tile), locate(y, tile + 1)
            mask = inside(y, top, left)
            if star:
                gather_filtered(x, tile, filters, panel)
                put(panel, 2 * gates, full(1, ROWS, 0.0))  # it fills the last word if the number of gates is odd
                for word in range(words):
                    gate, value = get(panel, word, per_word, ROWS), get(panel + gates * PIXELS, word, per_word, ROWS)
                    put(panel, word, pack_channels(gelu(gate) * value))
            else:
                mean, scale = layer_norm_factors(x, b, top, left, mask, eps)
                for rows in range(0, height, ROWS):  # the tile, with the border that the convolution reaches
                    for column in range(0, pitch, LANES):
                        row = min(rows, height - ROWS)
                        corner_y, corner_x = top + row - size // 2, left + column - size // 2
                        present = inside(x, corner_y, corner_x)
                        for word in range(words):
                            values = (read_channels(x, False, b, word, corner_y, corner_x, present) - mean) * scale
                            store(
                                panel + ((word * height + row) * pitch + column), pack_channels(values), 0, pitch, None
                            )

            for share in range(shares):
                if not star:
                    fetch_share(x, next_b, next_top + size // 2, next_left + pitch - LANES, share, shares)
                fetch_share(y, next_b, next_top, next_left, share, shares)
                fetch_share(residual, next_b, next_top, next_left, share, shares)
                n, count = share * OUTPUTS, min(OUTPUTS, outputs - share * OUTPUTS)
                total = full(OUTPUTS, ROWS, scalars(at(bias, (n,)), OUTPUTS, bias.steps[0], count))
                for k in range(0, words, run):
                    for ty in range(size):
                        for tx in range(size):
                            matrix, pixels = at(weights, (b, ty, tx, n, k)), panel + ((k * height + ty) * pitch + tx)
                            depth = min(run, words - k)
                            total = multiply(matrix, weights.steps[3], count, pixels, pitch, height, depth, total)
                put(sums, 0, total)
                write_panel(sums, n, count, residual, y, y.shape[1] < outputs, b, top, left, mask)

    def convolve_backward(
        part: int,
        parts: int,
        dy: View,
        outputs: int,
        x: View,
        weights: View,
        residual: View,
        dx: View,
        dw: View,
        filters: View,
        eps: float,
        scratch: View,
    ) -> None:
        """Write `dx`, which after filters is the gradient of their output, and add to `dw`.

        `dy` and `dx` are packed if they have fewer channels than the layer.
        """
        inputs, slopes, grads = at(scratch, (part, 0)), at(scratch, (part, 1)), at(scratch, (part, 2))
        transposed, sums, by_pixel = at(scratch, (part, 3)), at(scratch, (part, 4)), at(scratch, (part, 5))
        size, depth, words, pixel_words = weights.shape[1], weights.shape[3], weights.shape[4], PIXELS // per_word
        output_shares, input_shares = ceil_div(outputs, OUTPUTS), ceil_div(depth, OUTPUTS)
        for tile in task_range(count_tiles(x), part, parts):
            (b, top, left), (next_b, next_top, next_left) = locate(x, tile), locate(x, tile + 1)
            mask = inside(x, top, left)
            mean, scale = layer_norm_factors(x, b, top, left, mask, -1.0 if star else eps)
            if star:
                gather_filtered(x, tile, filters, inputs)
                for c in range(depth):
                    (gate, slope), value = gelu_and_slope(channel(inputs, c)), channel(inputs, depth + c)
                    put(inputs, c, gate * value)
                    put(slopes, c, slope * value)
                    put(slopes, depth + c, gate)
            else:
                for word in range(ceil_div(depth, per_word)):
                    put(inputs, word, (read_channels(x, False, b, word, top, left, mask) - mean) * scale)
            put(inputs, depth, full(1, ROWS, 1.0))  # the bias is the weight of a channel of ones
            for c in range(depth + 1):
                put(by_pixel, c, pack(channel(inputs, c)))
            transpose_panel(by_pixel, depth + 1, ROWS // per_word, transposed)

            for tap in range(size * size):
                ty, tx = tap // size, tap % size
                corner_y, corner_x = top - ty + size // 2, left - tx + size // 2
                present = inside(dy, corner_y, corner_x)
                for word in range(words):
                    values = read_channels(dy, dy.shape[1] < outputs, b, word, corner_y, corner_x, present)
                    put(grads, word, pack_channels(values))
                    put(by_pixel, word, pack(values))
                for share in range(output_shares):
                    if tap == 0:
                        fetch_share(dy, next_b, next_top, next_left, share, output_shares)
                    matrix, count = by_pixel + share * OUTPUTS * pixel_words, min(OUTPUTS, outputs - share * OUTPUTS)
                    for g in range(dw.shape[3]):
                        dweights, pixels = at(dw, (part, b, tap, g)), transposed + g * PIXELS * PIXELS
                        total = get(dweights, share, OUTPUTS, ROWS)
                        put(
                            dweights,
                            share,
                            multiply(matrix, pixel_words, count, pixels, LANES, ROWS, pixel_words, total),
                        )
                for share in range(input_shares):
                    if tap == 0:
                        fetch_share(dx, b, top, left, share, input_shares)
                        fetch_share(residual, b, top, left, share, input_shares)
                        if not star:
                            fetch_share(x, next_b, next_top, next_left, share, input_shares)
                    matrix, count = at(weights, (b, ty, tx, share * OUTPUTS)), min(OUTPUTS, depth - share * OUTPUTS)
                    total = get(sums, share, OUTPUTS, ROWS) if tap else full(OUTPUTS, ROWS, 0.0)
                    put(sums, share, multiply(matrix, weights.steps[3], count, grads, LANES, ROWS, words, total))

            if star:
                for c in range(depth):
                    put(sums, depth + c, channel(sums, c) * channel(slopes, depth + c))
                    put(sums, c, channel(sums, c) * channel(slopes, c))
            elif eps >= 0:
                layer_norm_backward(inputs, scale, depth, sums)
            channels = 2 * depth if star else depth
            write_panel(sums, 0, channels, residual, dx, dx.shape[1] < channels, b, top, left, mask)

    return Kernel(convolve, precision, groups), Kernel(convolve_backward, precision, groups)


def _pack_weights(weights: Tensor, batch: int, precision: Precision) -> Tensor:
    """Return weights of shape (1 or B, size, size, rows, depth) as contiguous words, for each image."""
    if precision.per_word == 2:
        weights = F.pad(weights, (0, 1)) if weights.shape[4] % 2 else weights
        pairs = weights.to(torch.bfloat16, memory_format=torch.contiguous_format)
        weights = pairs.flatten().view(torch.float32).view(*pairs.shape[:4], pairs.shape[4] // 2)
    return weights.contiguous().expand(batch, -1, -1, -1, -1)


def _scratch_panels(count: int, channels: int, size: int = 1) -> Tensor:
    """Allocate `count` panels per thread, with room for whole groups of channels, a channel of ones and a border."""
    pixels = (ROWS + size - 1) * ceil_div(LANES + size - 1, LANES) * LANES
    return scratch_space(count, ceil_div(channels + OUTPUTS, PIXELS) * PIXELS, pixels)


def forward(x: Tensor, layer: Dense, residual: Tensor = NOTHING, y: Tensor | None = None) -> Tensor:
    """Return layer(x) + residual. If `y` is given it receives that, and without a residual it may be packed."""
    (groups, filters), (_, outputs, inputs, size, _) = layer.filters, layer.weight.shape
    y = new_planes(x, outputs) if y is None else y
    expected = {2 * inputs, sum(groups.widths)} if groups.sizes else {inputs}
    if (
        expected != {x.shape[1] * groups.precision.per_word}
        or len(layer.bias) != outputs
        or outputs not in (y.shape[1], y.shape[1] * (layer.precision.per_word if residual is NOTHING else 1))
        or (residual is not NOTHING and residual.shape != y.shape)
    ):
        raise ValueError(
            f"a layer of {inputs} to {outputs} channels does not fit its input {tuple(x.shape)} or residual"
        )
    weights = _pack_weights(layer.weight.permute(0, 3, 4, 1, 2), len(x), layer.precision)
    scratch = _scratch_panels(2, max(expected), size)
    kernels(layer.precision, groups)[0](x, weights, layer.bias, residual, y, filters, layer.eps, scratch)
    return y


def backward(
    dy: Tensor, x: Tensor, layer: Dense, residual: Tensor = NOTHING, dx: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradient of `x` (or of the filters' output) plus `residual`, and those of the weight and the bias.

    `dy` may be packed, and so may `dx`, which is like `x` unless it is given.
    """
    (groups, filters), (sets, outputs, inputs, size, _) = layer.filters, layer.weight.shape
    dx = new_planes(x, x.shape[1]) if dx is None else dx
    sums = thread_sums(sets, size * size, ceil_div(inputs + 1, PIXELS), ceil_div(outputs, OUTPUTS) * OUTPUTS, PIXELS)
    weights = _pack_weights(layer.weight.permute(0, 3, 4, 2, 1), len(x), layer.precision)
    by_image = sums.expand(-1, len(x), -1, -1, -1, -1)
    # Spare lanes are multiplied too. If they held subnormal numbers, Intel's CPUs would take ten times as long.
    scratch = _scratch_panels(6, max(inputs, outputs, sum(groups.widths))).zero_()
    kernels(layer.precision, groups)[1](dy, outputs, x, weights, residual, dx, by_image, filters, layer.eps, scratch)
    dw = sums.sum(0).permute(0, 3, 2, 4, 1).flatten(2, 3)[:, :outputs]
    return dx, dw[:, :, :inputs].reshape(layer.weight.shape), dw[:, :, inputs, size * size // 2].sum(0)
