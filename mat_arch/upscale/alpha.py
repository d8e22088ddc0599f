"""Handling transparency, so that edges get no colour fringes and flat areas of the alpha channel stay exact."""

import cv2
import numpy as np

_NEIGHBOURS = np.ones((3, 3), np.uint8)
_NEARBY = np.ones((15, 15), np.uint8)
_FAINT = 64  # A pixel this many times fainter than one nearby counts as invisible: alpha 3 beside an opaque edge.


def fill_hidden(colour: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Return `colour` (H, W, C) with each invisible pixel replaced by the nearest visible one.

    Editors leave black or noise under transparent pixels, which the network would spread into the edge.
    """
    hidden = alpha <= cv2.dilate(alpha, _NEARBY) / np.float32(_FAINT)
    if hidden.all() or not hidden.any():
        return colour
    # The labels number the visible pixels in row-major order, from 1.
    _, nearest = cv2.distanceTransformWithLabels(hidden.view(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL)
    return colour[~hidden][np.asarray(nearest, np.int32) - 1]


def clamp_to_neighbours(upscaled: np.ndarray, alpha: np.ndarray) -> None:
    """Clamp `upscaled` in place to each 3 × 3 neighbourhood of `alpha`, so that opaque and clear areas stay so."""
    scale = len(upscaled) // len(alpha)
    low, high = cv2.erode(alpha, _NEIGHBOURS), cv2.dilate(alpha, _NEIGHBOURS)
    for row, column in np.ndindex(scale, scale):
        subpixels = upscaled[row::scale, column::scale]
        subpixels.clip(low, high, out=subpixels)
