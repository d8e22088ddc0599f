"""Choosing the parts of an image over which its channel means are measured."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mat_arch.archs.mat_arch import reflect_pad

MAX_PIXELS = 300_000  # In all samples of an image. That is 2.5 % of 12 megapixels.
PATCH = 16  # Smaller patches hold too little context, and larger ones are too few to represent the image.
RIM = 4  # The pixels this close to a cut are not averaged, because the convolutions there see a false edge.


class Sample(NamedTuple):
    """(H, W, C) pixels that are either one piece of the image, or a mosaic of patches from all over it."""

    pixels: np.ndarray
    is_mosaic: bool

    def means(self, features: Tensor) -> Tensor:
        """Return the (C,) means, away from the cuts, of this sample's (1, C, H, W) features in any orientation."""
        height, width = (PATCH, PATCH) if self.is_mosaic else features.shape[2:]
        patches = features[0].unflatten(2, (-1, width)).unflatten(1, (-1, height))
        return patches[:, :, RIM:-RIM, :, RIM:-RIM].mean((1, 2, 3, 4), dtype=torch.float32)


def samples(pixels: np.ndarray, tile_shape: tuple[int, ...], min_side: int) -> Iterator[Sample]:
    """Yield samples of equal size: pieces that cover a small image, or mosaics of a large one.

    Their sides are at least `min_side`, and otherwise within `tile_shape`, so they need no more memory than a tile.
    """
    # Positions along each axis, padded as the network pads a short side.
    axes = [reflect_pad(torch.arange(length, device="cpu"), 0, min_side).numpy() for length in pixels.shape[:2]]
    if len(axes[0]) * len(axes[1]) <= MAX_PIXELS:
        cuts = (_cut(axis, max(side, min_side), min_side) for axis, side in zip(axes, tile_shape, strict=True))
        for rows, columns in product(*cuts):
            yield Sample(pixels[np.ix_(rows, columns)], is_mosaic=False)
        return
    grid = [max(min(side, math.isqrt(MAX_PIXELS)) // PATCH, math.ceil(min_side / PATCH)) for side in tile_shape]
    random = np.random.default_rng(0)  # Results repeat, and all frames of an animation are sampled at the same places.
    for _ in range(max(MAX_PIXELS // (math.prod(grid) * PATCH**2), 1)):
        yield Sample(_mosaic(pixels, axes, grid, random), is_mosaic=True)


def _cut(axis: np.ndarray, max_side: int, min_side: int) -> list[np.ndarray]:
    """Cut the positions in `axis` into equal pieces that overlap by their rims."""
    inner = len(axis) - 2 * RIM
    count = math.ceil(inner / (max_side - 2 * RIM))
    side = max(math.ceil(inner / count) + 2 * RIM, min_side)
    return [axis[start : start + side] for start in np.linspace(0, len(axis) - side, count, dtype=int)]


def _mosaic(pixels: np.ndarray, axes: list[np.ndarray], grid: list[int], random: np.random.Generator) -> np.ndarray:
    """Join a patch from each cell of a `grid` over the image. Its place is random, lest a pattern line up with them."""
    places = np.indices(grid) + random.random((2, *grid))
    rows, columns = (
        axis[(place / count * (len(axis) - PATCH + 1)).astype(int)[..., None] + np.arange(PATCH)]
        for axis, place, count in zip(axes, places, grid, strict=True)
    )
    patches = pixels[rows[..., :, None], columns[..., None, :]]
    return patches.swapaxes(1, 2).reshape(grid[0] * PATCH, grid[1] * PATCH, -1)
