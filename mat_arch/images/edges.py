"""Measuring how much there is to learn from a patch."""

import cv2
import numpy as np

from mat_arch.images.picture import to_8_bits


def edge_strength(patch: np.ndarray, scale: int = 1) -> float:
    """Return how much steeper a BGR patch is across its edges than along them, once it is reduced by `scale`.

    Noise, which cannot be learned, is steep both ways and so scores low.
    """
    patch = cv2.resize(to_8_bits(patch), None, fx=1 / scale, fy=1 / scale, interpolation=cv2.INTER_AREA)
    eigenvalues = cv2.cornerEigenValsAndVecs(cv2.cvtColor(patch, cv2.COLOR_BGR2GRAY), blockSize=5, ksize=3)[..., :2]
    slopes = np.sqrt(eigenvalues.clip(min=0))
    return float((slopes[..., 0] - slopes[..., 1]).mean())
