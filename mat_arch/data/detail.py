"""Choosing patches by their detail. Sky and blur teach a network nothing that interpolation does not know."""

import random

import cv2
import numpy as np

from mat_arch.data.pairs import Pairs


def most_detailed_patch(pairs: Pairs, index: int, draws: int) -> tuple[int, np.ndarray, np.ndarray]:
    """The index, HR and LR of the best of `draws` random patches: one of pair `index`, the others of any pair.

    Only Python's `random` decides, which keeps a resume exact. The losers' HR images are never decoded.
    """
    size, scale = pairs.patch // pairs.scale, pairs.scale
    candidates = []
    for each in index, *random.choices(range(len(pairs)), k=draws - 1):
        lq = pairs.lq.image(pairs.names[each][1])
        top, left = (random.randint(0, max(side - size, 0)) for side in lq.shape[:2])
        candidates.append((_detail(lq[top:, left:][:size, :size]), each, top, left))
    _, index, top, left = max(candidates)
    gt, lq = pairs.images(index)
    return index, gt[top * scale :, left * scale :][: pairs.patch, : pairs.patch], lq[top:, left:][:size, :size]


def _detail(patch: np.ndarray) -> float:
    """How much steeper it is across its edges than along them. Noise, which cannot be learned, is steep both ways."""
    eigenvalues = cv2.cornerEigenValsAndVecs(cv2.cvtColor(patch, cv2.COLOR_BGR2GRAY), blockSize=5, ksize=3)[..., :2]
    slopes = np.sqrt(eigenvalues.clip(min=0))
    return float((slopes[..., 0] - slopes[..., 1]).mean())
