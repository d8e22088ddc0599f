"""The matrix product of panels, in fp32 or in pairs of bf16, and the rearrangements that feed it."""

from typing import Any

from mat_arch.kernels.numba.launch import step
from mat_arch.kernels.numba.simd import (
    LANES,
    full,
    get,
    load,
    matmul,
    matmul_pairs,
    pair,
    put,
    scalars,
    store,
    transpose_lanes,
)
from mat_arch.kernels.numba.tiles import PIXELS, ROWS, ceil_div, channel

OUTPUTS = 6  # channels summed in registers at once: it divides MAT's channel counts, and see ROWS
HALF = ROWS // 2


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
def pair_channels(panel: Any, channels: int) -> None:
    put(panel, channels, full(1, ROWS, 0.0))
    for c in range(ceil_div(channels, 2)):
        put(panel, c, pair(channel(panel, 2 * c), channel(panel, 2 * c + 1)))


@step
def pair_pixels(panel: Any, channels: int, paired: Any) -> None:
    """Each channel's first and second half of pixels, side by side in its first half."""
    for c in range(channels):
        put(paired, 2 * c, pair(get(panel, 2 * c, 1, HALF), get(panel, 2 * c + 1, 1, HALF)))


@step
def turn(panel: Any, channels: int, rows: int, turned: Any) -> None:
    """Pixels for channels: `turned` is (groups, PIXELS pixels, PIXELS channels), a panel for each group."""
    every = full(1, 1, 0.0) < 1.0
    for c in range(0, channels, LANES):
        for row in range(rows):
            square = load(panel + (c * PIXELS + row * LANES), LANES, 1, PIXELS, 0, every)
            corner = (c // PIXELS * PIXELS + row * LANES) * PIXELS + c % PIXELS
            store(turned + corner, transpose_lanes(square), PIXELS, 0, every)
