"""Tiles of `ROWS` × `LANES` pixels, which are the unit of work of the convolution and linear kernels.

One channel of a tile is a SIMD block of 1 × `ROWS` vectors. A panel is scratch memory that holds one tile for many
channels. Pixels outside the image read as 0.
"""

from typing import Any

from numba import float32

from mat_arch.kernels.numba.launch import View, step
from mat_arch.kernels.numba.simd import LANES, at, column_numbers, get, lane_numbers, load, prefetch, store

ROWS = 3 if LANES == 8 else 4  # a matrix product's OUTPUTS × ROWS sums fill up to 3/4 of the registers
PIXELS = ROWS * LANES


@step
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


@step
def count_tiles(image: View) -> int:
    return image.shape[0] * ceil_div(image.shape[2], ROWS) * ceil_div(image.shape[3], LANES)


@step
def locate(image: View, tile: int) -> tuple[int, int, int]:
    """Return the batch index, top row and left column of a tile."""
    band, x = divmod(tile, ceil_div(image.shape[3], LANES))
    b, y = divmod(band, ceil_div(image.shape[2], ROWS))
    return b, y * ROWS, x * LANES


@step
def inside(image: View, y: int, x: int) -> Any:
    """Return a mask of which pixels of the tile at (y, x) lie inside the image."""
    rows, columns = column_numbers(ROWS) + float32(y), lane_numbers() + float32(x)
    return (rows >= 0.0) & (rows < float32(image.shape[2])) & (columns >= 0.0) & (columns < float32(image.shape[3]))


@step
def read(image: View, b: int, c: int, y: int, x: int, mask: Any) -> Any:
    return load(at(image, (b, c, y, x)), 1, ROWS, 0, image.steps[2], mask)


@step
def write(image: View, b: int, c: int, y: int, x: int, mask: Any, block: Any) -> None:
    store(at(image, (b, c, y, x)), block, 0, image.steps[2], mask)


@step
def fetch(image: View, b: int, c: int, y: int, x: int) -> None:
    """Prefetch one channel of a tile. Its cache lines are too far apart for the hardware prefetcher."""
    for row in range(ROWS):
        prefetch(at(image, (b, c, y + row, x)))


@step
def channel(panel: Any, c: int) -> Any:
    return get(panel, c, 1, ROWS)


@step
def fetch_share(image: View, b: int, y: int, x: int, share: int, shares: int) -> None:
    """Prefetch one of `shares` parts of the channels of a tile, so that the loads are spread over the work."""
    count = ceil_div(image.shape[1], shares)
    for c in range(share * count, min((share + 1) * count, image.shape[1])):
        fetch(image, b, c, y, x)
