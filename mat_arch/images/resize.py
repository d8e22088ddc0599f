"""MATLAB's `imresize(image, 1 / scale)`, with which the standard benchmarks' LR images were made."""

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_BAND = 16  # Output rows at a time, so that their float64 source stays in the cache.


def mod_crop(image: np.ndarray, multiple: int) -> np.ndarray:
    """Crop `image` at the bottom and right so that both sides are divisible by `multiple`."""
    return image[: image.shape[0] // multiple * multiple, : image.shape[1] // multiple * multiple]


def downscale(image: np.ndarray, scale: int) -> np.ndarray:
    """Downscale an integer (H, W) or (H, W, C) image with antialiased bicubic. H and W must be multiples of `scale`.

    The result equals MATLAB's bit for bit: it resizes the height first, and rounds after each of the two passes.
    """
    for _ in range(2):
        image = cv2.transpose(_downscale_height(image, scale))
    return image


def cubic(distance: np.ndarray, unit: int = 1) -> np.ndarray:
    """Return Keys's cubic kernel (a = −0.5) at `distance / unit`, times 2 `unit`³. Integers give integers."""
    x = np.abs(distance).clip(max=2 * unit)
    near = 3 * x**3 - 5 * x**2 * unit + 2 * unit**3
    far = -(x**3) + 5 * x**2 * unit - 8 * x * unit**2 + 4 * unit**3
    return np.where(x <= unit, near, far)


def _taps(scale: int) -> np.ndarray:
    """Return the cubic kernel stretched by `scale`, as integers so that sums and ties are exact."""
    unit = 2 * scale  # Distances from an output pixel's centre are multiples of half an input pixel.
    return cubic(np.arange(-2 * unit + 1 + scale % 2, 2 * unit, 2, dtype=np.float64), unit)


def _downscale_height(image: np.ndarray, scale: int) -> np.ndarray:
    taps = _taps(scale)
    margin = (len(taps) - scale) // 2
    rows = image.reshape(len(image), -1)
    source = np.pad(np.arange(len(rows)), margin, mode="symmetric")
    result = np.empty((len(rows) // scale, rows.shape[1]), image.dtype)
    for top in range(0, len(result), _BAND):
        band = rows[source[top * scale : (top + _BAND) * scale + 2 * margin]].astype(np.float64)
        sums = taps @ sliding_window_view(band, len(taps), axis=0)[::scale].swapaxes(1, 2)
        sums /= taps.sum()
        sums += 0.5
        result[top : top + _BAND] = sums.clip(0, np.iinfo(image.dtype).max, out=sums)  # Halves go up.
    return result.reshape(-1, *image.shape[1:])
