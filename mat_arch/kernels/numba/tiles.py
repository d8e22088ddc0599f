"""The unit of work of every kernel but attention: a tile of `ROWS` × `LANES` pixels, a 1 × `ROWS` block per channel.

A panel is scratch space that holds one tile of many channels. Pixels outside the image read as 0.
"""

from typing import Any

from numba import float32

from mat_arch.kernels.numba.launch import View, step
from mat_arch.kernels.numba.simd import LANES, at, column_numbers, get, lane_numbers, load, prefetch, put, store

ROWS = 4 if LANES == 16 else 2  # a matrix product's 6 × ROWS sums fill 3/4 of AVX-512's or AVX2's registers
PIXELS = ROWS * LANES


@step
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


@step
def count_tiles(image: View) -> int:
    return image.shape[0] * ceil_div(image.shape[2], ROWS) * ceil_div(image.shape[3], LANES)


@step
def locate(image: View, tile: int) -> tuple[int, int, int]:
    """The batch index, top row and left column of a tile."""
    band, x = divmod(tile, ceil_div(image.shape[3], LANES))
    b, y = divmod(band, ceil_div(image.shape[2], ROWS))
    return b, y * ROWS, x * LANES


@step
def inside(image: View, y: int, x: int) -> Any:
    """The mask of the pixels of the tile at (y, x) that lie in the image."""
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
    """Prefetch a tile of one channel: the hardware cannot guess lines that are so far apart."""
    for row in range(ROWS):
        prefetch(at(image, (b, c, y + row, x)))


@step
def channel(panel: Any, c: int) -> Any:
    return get(panel, c, 1, ROWS)


@step
def gather(image: View, b: int, y: int, x: int, panel: Any) -> None:
    mask = inside(image, y, x)
    for c in range(image.shape[1]):
        put(panel, c, read(image, b, c, y, x, mask))
