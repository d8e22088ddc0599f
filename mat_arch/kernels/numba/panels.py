"""Moves tiles between feature maps and panels, normalises them, and multiplies them by matrices."""

from functools import cache
from typing import Any, NamedTuple

from mat_arch.kernels.numba.launch import View, step
from mat_arch.kernels.numba.precision import Precision
from mat_arch.kernels.numba.simd import (
    LANES,
    REGISTERS,
    at,
    full,
    get,
    load,
    put,
    scalars,
    sqrt,
    store,
    transpose,
    transpose_lanes,
    where,
)
from mat_arch.kernels.numba.tiles import PIXELS, ROWS, channel, read, write

# Channels accumulated in registers at once. It is even, and divides MAT's channel counts (see also ROWS in tiles.py).
OUTPUTS = REGISTERS * 3 // 4 // ROWS // 2 * 2


class PanelFunctions(NamedTuple):
    """The functions that depend on the precision. The first three work on a tile of the channels that share a word."""

    pack_channels: Any
    unpack_channels: Any
    read_channels: Any
    write_panel: Any
    multiply: Any


@cache
def functions(precision: Precision) -> PanelFunctions:
    """Return the functions for this precision, which kernels inline."""
    per_word, pack, unpack, product = precision.per_word, precision.pack, precision.unpack, precision.matmul

    @step
    def pack_channels(block: Any) -> Any:
        return transpose(pack(transpose(block)))

    @step
    def unpack_channels(words: Any) -> Any:
        return transpose(unpack(transpose(words)))

    @step
    def read_channels(image: View, packed: bool, b: int, word: int, y: int, x: int, mask: Any) -> Any:
        """Load a tile of a word's channels. The last channel of the image stands in for a missing one."""
        if packed:
            return unpack_channels(read(image, b, word, y, x, mask))
        c = word * per_word
        following = image.steps[1] if c + 1 < image.shape[1] else 0
        return load(at(image, (b, c, y, x)), per_word, ROWS, following, image.steps[2], mask)

    @step
    def write_panel(
        panel: Any, first: int, count: int, residual: View, image: View, packed: bool, b: int, y: int, x: int, mask: Any
    ) -> None:
        """Write a panel to `count` channels of a tile: packed, or else with the `residual` added if it has channels."""
        if packed:
            for word in range(count // per_word):
                write(image, b, first // per_word + word, y, x, mask, pack_channels(get(panel, word, per_word, ROWS)))
            return
        for c in range(count):
            result = channel(panel, c)
            if residual.shape[1]:
                result = result + read(residual, b, first + c, y, x, mask)
            write(image, b, first + c, y, x, mask, result)

    @step
    def multiply(
        rows: Any, row_step: int, present: int, panel: Any, pitch: int, height: int, words: int, sums: Any
    ) -> Any:
        """Return sums + rows @ panel, for `OUTPUTS` rows of `words` words, of which the first `present` exist.

        Each word of the panel has `height` rows of `pitch` floats. That is `ROWS` and `LANES`, unless it has a border.
        """
        for k in range(words):
            pixels = load(panel + k * height * pitch, 1, ROWS, 0, pitch, None)
            sums = product(scalars(rows + k, OUTPUTS, row_step, present), pixels, sums)
        return sums

    return PanelFunctions(pack_channels, unpack_channels, read_channels, write_panel, multiply)


@step
def transpose_panel(panel: Any, channels: int, rows: int, transposed: Any) -> None:
    """Swap the pixels and the channels of a panel that has `rows` vectors for each channel.

    The result is a panel for each `PIXELS` channels. Its lanes after the last channel hold arbitrary values.
    """
    for c in range(0, channels, LANES):
        for row in range(rows):
            square = load(panel + (c * rows + row) * LANES, LANES, 1, rows * LANES, 0, None)
            corner = (c // PIXELS * PIXELS + row * LANES) * PIXELS + c % PIXELS
            store(transposed + corner, transpose_lanes(square), PIXELS, 0, None)


@step
def layer_norm_factors(image: View, b: int, y: int, x: int, mask: Any, eps: float) -> tuple[Any, Any]:
    """Return the mean over the channels of a tile and 1 / their standard deviation, or 0 and 1 if `eps` is negative."""
    if eps < 0:
        return full(1, ROWS, 0.0), full(1, ROWS, 1.0)
    # Sums of differences from the first channel need one pass, and cannot cancel by more than the number of channels.
    first, mean, square = read(image, b, 0, y, x, mask), full(1, ROWS, 0.0), full(1, ROWS, 0.0)
    for c in range(1, image.shape[1]):
        difference = read(image, b, c, y, x, mask) - first
        mean, square = mean + difference, square + difference * difference
    mean = mean * (1.0 / image.shape[1])
    return first + mean, where(mask, 1.0 / sqrt(square * (1.0 / image.shape[1]) - mean * mean + eps), 0.0)


@step
def layer_norm_backward(normalized: Any, scale: Any, channels: int, grads: Any) -> None:
    """Convert `grads` in place from the gradients of a normalised panel to those of LayerNorm's input."""
    mean = along = full(1, ROWS, 0.0)
    for c in range(channels):
        mean = mean + channel(grads, c)
        along = along + channel(grads, c) * channel(normalized, c)
    mean, along = mean * (1.0 / channels), along * (1.0 / channels)
    for c in range(channels):
        put(grads, c, (channel(grads, c) - mean - channel(normalized, c) * along) * scale)
