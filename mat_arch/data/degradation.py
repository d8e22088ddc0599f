"""Making an LR image from an HR one, with the damage of ordinary files: resizing, blur, noise and compression."""

import io
from collections.abc import Mapping

import cv2
import numpy as np
from PIL import Image

from mat_arch.config.schema import Degradation
from mat_arch.images.picture import max_value, to_8_bits

_BLOCK = 16  # The side of a JPEG block with subsampled chroma, and of a WebP macroblock.


def degrade(image: np.ndarray, scale: int, opt: Degradation, rng: np.random.Generator) -> np.ndarray:
    """Return a degraded LR version of `image`, which is (H, W, 3) BGR with sides that `scale` divides."""
    rendered = rng.random() < opt.rendered_prob and _looks_rendered(image)
    resize_filter = "box" if rendered else _choose(opt.resize, rng)
    if rng.random() < opt.clean_prob:
        return shrink(image, scale, resize_filter)
    if rng.random() < opt.blur_prob:
        image = blur(image, rng.uniform(opt.blur_sigma[0], opt.blur_sigma[1]) * scale)
    image = shrink(image, scale, resize_filter)
    if rng.random() < opt.noise_prob:
        grey, coarse = rng.random() < opt.grey_noise_prob, rng.random() < opt.coarse_noise_prob
        image = add_noise(image, rng.uniform(opt.noise_sigma[0], opt.noise_sigma[1]), rng, grey, coarse)
    if (codec := _choose(opt.compression, rng)) == "none":
        return image
    image = _compress_randomly(image, codec, opt, rng)
    return _compress_randomly(image, "jpeg", opt, rng) if rng.random() < opt.second_jpeg_prob else image


def _compress_randomly(image: np.ndarray, codec: str, opt: Degradation, rng: np.random.Generator) -> np.ndarray:
    lowest, highest = opt.jpeg_quality if codec == "jpeg" else opt.webp_quality
    quality = int(rng.integers(lowest, highest, endpoint=True))
    subsample = rng.random() < opt.chroma_subsampling_prob
    top, left = rng.integers(_BLOCK, size=2) if rng.random() < opt.off_grid_prob else (0, 0)
    padded = np.pad(image, ((top, 0), (left, 0), (0, 0)), mode="symmetric")
    return compress(padded, codec, quality, subsample)[top:, left:]


def shrink(image: np.ndarray, scale: int, resize_filter: str) -> np.ndarray:
    """Reduce `image` by `scale` with one of Pillow's filters, or with `aliased`."""
    size = image.shape[1] // scale, image.shape[0] // scale
    if resize_filter == "aliased":
        return cv2.resize(image, size, interpolation=cv2.INTER_LINEAR)
    resample = Image.Resampling[resize_filter.upper()]
    if image.dtype == np.uint8:
        return np.asarray(Image.fromarray(image).resize(size, resample))
    planes = [np.asarray(Image.fromarray(each).resize(size, resample)) for each in cv2.split(image.astype(np.float32))]
    return np.dstack(planes).round().clip(0, 65535).astype(np.uint16)  # Pillow has no 16-bit colour.


def blur(image: np.ndarray, sigma: float) -> np.ndarray:
    """Apply a Gaussian blur whose standard deviation is `sigma` pixels."""
    return cv2.GaussianBlur(image, (0, 0), sigma) if sigma else image


def add_noise(
    image: np.ndarray, sigma: float, rng: np.random.Generator, grey: bool = False, coarse: bool = False
) -> np.ndarray:
    """Add Gaussian noise of `sigma` 8-bit levels. `coarse` noise is correlated, as after demosaicing."""
    noise = rng.standard_normal((*image.shape[:2], 1 if grey else 3), np.float32)
    if coarse:
        kernel = cv2.getGaussianKernel(5, 0.7)
        kernel = kernel / np.linalg.norm(kernel)  # This keeps the noise's variance.
        noise = np.atleast_3d(cv2.sepFilter2D(noise, -1, kernel, kernel))
    return (image + sigma * (max_value(image) // 255) * noise).round().clip(0, max_value(image)).astype(image.dtype)


def compress(image: np.ndarray, codec: str, quality: int, subsample: bool = True) -> np.ndarray:
    """Encode a BGR image as `jpeg` or `webp`, and decode it again. WebP always subsamples chroma."""
    file = io.BytesIO()
    subsampling = "4:2:0" if subsample else "4:4:4"
    Image.fromarray(to_8_bits(image)[..., ::-1]).save(file, codec, quality=quality, subsampling=subsampling)
    return np.asarray(Image.open(file))[..., ::-1]


def _choose(weights: Mapping[str, float], rng: np.random.Generator) -> str:
    names = sorted(weights)  # The order in the option file makes no difference.
    shares = np.array([weights[name] for name in names], float)
    return names[rng.choice(len(names), p=shares / shares.sum())]


def _looks_rendered(image: np.ndarray) -> bool:
    """Tell screenshots, drawings and pixel art from photographs: most of their pixels equal their neighbour."""
    rows = image[::4]
    return bool((rows[:, 1:] == rows[:, :-1]).all(axis=2).sum() > 0.65 * rows[..., 0].size)
