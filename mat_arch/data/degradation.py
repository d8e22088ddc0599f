"""Making an LR image from an HR one, with the damage of ordinary files: resizing, blur, noise and compression."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np
from PIL import Image

# Pillow's filters, and `aliased`: bilinear without antialiasing, as OpenCV and GPUs resize by default.
FILTERS = ("bicubic", "lanczos", "box", "nearest", "bilinear", "hamming", "aliased")
CODECS = ("jpeg", "webp", "none")
_BLOCK = 16  # The side of a JPEG block with subsampled chroma, and of a WebP macroblock.


@dataclass(frozen=True)
class Degradation:
    """The `degradation` section of a dataset. docs/options.md describes each key.

    A `_prob` is a probability, a pair is a range to draw from uniformly, and a mapping gives relative weights.
    """

    resize: Mapping[str, float] = field(default_factory=lambda: dict(zip(FILTERS, (18, 6, 6, 5, 2, 1, 2), strict=True)))
    rendered_prob: float = 0.5
    clean_prob: float = 0.42
    blur_prob: float = 0.25
    blur_sigma: Sequence[float] = (0.1, 0.6)
    noise_prob: float = 0.3
    noise_sigma: Sequence[float] = (1, 12)
    grey_noise_prob: float = 0.35
    coarse_noise_prob: float = 0.2
    compression: Mapping[str, float] = field(default_factory=lambda: dict(zip(CODECS, (15, 4, 1), strict=True)))
    jpeg_quality: Sequence[int] = (30, 97)
    webp_quality: Sequence[int] = (45, 95)
    chroma_subsampling_prob: float = 0.8
    second_jpeg_prob: float = 0.12
    off_grid_prob: float = 0.8

    def __call__(self, image: np.ndarray, scale: int, rng: np.random.Generator) -> np.ndarray:
        """Return a degraded LR version of `image`, which is (H, W, 3) uint8 BGR with sides that `scale` divides."""
        rendered = rng.random() < self.rendered_prob and _looks_rendered(image)
        resize_filter = "box" if rendered else _choose(self.resize, rng)
        if rng.random() < self.clean_prob:
            return shrink(image, scale, resize_filter)
        if rng.random() < self.blur_prob:
            image = blur(image, rng.uniform(*self.blur_sigma) * scale)
        image = shrink(image, scale, resize_filter)
        if rng.random() < self.noise_prob:
            grey, coarse = rng.random() < self.grey_noise_prob, rng.random() < self.coarse_noise_prob
            image = add_noise(image, rng.uniform(*self.noise_sigma), rng, grey, coarse)
        if (codec := _choose(self.compression, rng)) == "none":
            return image
        image = self._compress(image, codec, rng)
        return self._compress(image, "jpeg", rng) if rng.random() < self.second_jpeg_prob else image

    def _compress(self, image: np.ndarray, codec: str, rng: np.random.Generator) -> np.ndarray:
        lowest, highest = self.jpeg_quality if codec == "jpeg" else self.webp_quality
        quality = int(rng.integers(lowest, highest, endpoint=True))
        subsample = rng.random() < self.chroma_subsampling_prob
        top, left = rng.integers(_BLOCK, size=2) if rng.random() < self.off_grid_prob else (0, 0)
        padded = np.pad(image, ((top, 0), (left, 0), (0, 0)), mode="symmetric")
        return compress(padded, codec, quality, subsample)[top:, left:]


def shrink(image: np.ndarray, scale: int, resize_filter: str) -> np.ndarray:
    """Reduce `image` by `scale` with one of `FILTERS`."""
    size = image.shape[1] // scale, image.shape[0] // scale
    if resize_filter == "aliased":
        return cv2.resize(image, size, interpolation=cv2.INTER_LINEAR)
    return np.asarray(Image.fromarray(image).resize(size, Image.Resampling[resize_filter.upper()]))


def blur(image: np.ndarray, sigma: float) -> np.ndarray:
    """Apply a Gaussian blur whose standard deviation is `sigma` pixels."""
    return cv2.GaussianBlur(image, (0, 0), sigma) if sigma else image


def add_noise(
    image: np.ndarray, sigma: float, rng: np.random.Generator, grey: bool = False, coarse: bool = False
) -> np.ndarray:
    """Add Gaussian noise of `sigma` levels. `coarse` noise is correlated between pixels, as after demosaicing."""
    noise = rng.standard_normal((*image.shape[:2], 1 if grey else 3), np.float32)
    if coarse:
        kernel = cv2.getGaussianKernel(5, 0.7)
        kernel /= np.linalg.norm(kernel)  # This keeps the noise's variance.
        noise = np.atleast_3d(cv2.sepFilter2D(noise, -1, kernel, kernel))
    return (image + sigma * noise).round().clip(0, 255).astype(np.uint8)


def compress(image: np.ndarray, codec: str, quality: int, subsample: bool = True) -> np.ndarray:
    """Encode a BGR image as `jpeg` or `webp`, and decode it again. WebP always subsamples chroma."""
    file = io.BytesIO()
    subsampling = "4:2:0" if subsample else "4:4:4"
    Image.fromarray(image[..., ::-1]).save(file, codec, quality=quality, subsampling=subsampling)
    return np.asarray(Image.open(file))[..., ::-1]


def _choose(weights: Mapping[str, float], rng: np.random.Generator) -> str:
    names = sorted(weights)  # The order in the option file makes no difference.
    shares = np.array([weights[name] for name in names], float)
    return names[rng.choice(len(names), p=shares / shares.sum())]


def _looks_rendered(image: np.ndarray) -> bool:
    """Tell screenshots, drawings and pixel art from photographs: most of their pixels equal their neighbour."""
    rows = image[::4]
    return bool((rows[:, 1:] == rows[:, :-1]).all(axis=2).sum() > 0.65 * rows[..., 0].size)
