"""Choosing patches by their detail. Sky and blur teach a network nothing that interpolation does not know."""

import random

import numpy as np

from mat_arch.data.pairs import Pairs
from mat_arch.images.edges import edge_strength


def most_detailed_pair(pairs: Pairs, index: int, draws: int) -> tuple[int, np.ndarray, np.ndarray]:
    """Return the index, HR patch and LR patch of the best of `draws` random patches.

    One is from pair `index`, and the others are from any pair. Only the winner's HR image is decoded.
    """
    scale, gt_size, size = pairs.scale, pairs.patch_size, pairs.patch_size // pairs.scale
    candidates = []
    for each in index, *random.choices(range(len(pairs.names)), k=draws - 1):
        lq = pairs.lq.image(pairs.lq_names[pairs.names[each]])
        top, left = (random.randint(0, max(side - size, 0)) for side in lq.shape[:2])
        candidates.append((edge_strength(lq[top:, left:][:size, :size]), each, top, left, lq))
    _, index, top, left, lq = max(candidates, key=lambda candidate: candidate[:4])
    gt, lq = pairs.read_pair(pairs.names[index], lq)
    return index, gt[top * scale :, left * scale :][:gt_size, :gt_size], lq[top:, left:][:size, :size]


def most_detailed_crop(image: np.ndarray, size: int, scale: int, draws: int) -> np.ndarray:
    """Return the best of `draws` random square crops of an HR image. Each starts at a multiple of `scale`."""
    corners = [[scale * random.randint(0, (side - size) // scale) for side in image.shape[:2]] for _ in range(draws)]
    crops = [image[top : top + size, left : left + size] for top, left in corners]
    return max(crops, key=lambda crop: edge_strength(crop, scale))
