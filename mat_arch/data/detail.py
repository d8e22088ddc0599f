"""Choosing patches by their detail. Sky and blur teach a network nothing that interpolation does not know."""

import random

import cv2
import numpy as np

from mat_arch.data.pairs import Pairs


def most_detailed_patch(pairs: Pairs, index: int, draws: int) -> tuple[int, np.ndarray, np.ndarray]:
    """The index, HR and LR of the best of `draws` random patches: one of pair `index`, the others of any pair.

    Only Python's `random` decides, which keeps a resume exact. The losers' HR images are never decoded.
    """
    assert pairs.lq is not None
    size, scale = pairs.patch // pairs.scale, pairs.scale
    candidates = []
    for each in index, *random.choices(range(len(pairs)), k=draws - 1):
        lq = pairs.lq.image(pairs.names[each][1])
        top, left = (random.randint(0, max(side - size, 0)) for side in lq.shape[:2])
        candidates.append((edge_strength(lq[top:, left:][:size, :size]), each, top, left))
    _, index, top, left = max(candidates)
    gt, lq = pairs.images(index)
    return index, gt[top * scale :, left * scale :][: pairs.patch, : pairs.patch], lq[top:, left:][:size, :size]


def most_detailed_crop(image: np.ndarray, size: int, scale: int, draws: int) -> np.ndarray:
    """Return the best of `draws` random square crops of an HR image. Each starts at a multiple of `scale`."""
    corners = [[scale * random.randint(0, (side - size) // scale) for side in image.shape[:2]] for _ in range(draws)]
    crops = [image[top : top + size, left : left + size] for top, left in corners]
    return max(crops, key=lambda crop: edge_strength(crop, scale))


def edge_strength(patch: np.ndarray, scale: int = 1) -> float:
    """Return how much steeper a BGR patch is across its edges than along them, once it is reduced by `scale`.

    Noise, which cannot be learned, is steep both ways and so scores low.
    """
    patch = cv2.resize(patch, None, fx=1 / scale, fy=1 / scale, interpolation=cv2.INTER_AREA)
    eigenvalues = cv2.cornerEigenValsAndVecs(cv2.cvtColor(patch, cv2.COLOR_BGR2GRAY), blockSize=5, ksize=3)[..., :2]
    slopes = np.sqrt(eigenvalues.clip(min=0))
    return float((slopes[..., 0] - slopes[..., 1]).mean())
