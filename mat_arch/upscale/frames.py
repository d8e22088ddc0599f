"""Upscaling every frame of a picture, and resizing the network's output to the size asked for."""

import numpy as np
from PIL import Image

from mat_arch.images.picture import Picture, has_alpha, max_value
from mat_arch.images.provenance import digest
from mat_arch.upscale.upscaler import Upscaler


def upscale_picture(picture: Picture, upscaler: Upscaler, size: tuple[int, int]) -> Picture:
    """Return `picture` at `size` (width, height). A frame that occurs several times is computed once."""
    results: dict[str, np.ndarray] = {}
    share = 1 / len(picture.frames)

    def upscale(frame: np.ndarray) -> np.ndarray:
        key = digest(frame.tobytes()) if picture.later_frames else ""
        if key in results:
            upscaler.on_progress(share)
        else:
            results[key] = resize(upscaler(frame, share), size)
        return results[key]

    return picture.map_frames(upscale)


def resize(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize (H, W, C) `pixels` to `size` (width, height) with antialiased Lanczos, in their own dtype.

    Alpha is resized bilinearly, which does not ring, so that opaque areas stay opaque and clear ones clear.
    """
    if pixels.shape[1::-1] == size:
        return pixels
    result = np.empty((size[1], size[0], pixels.shape[2]), pixels.dtype)
    for channel in range(pixels.shape[2]):
        is_alpha = has_alpha(pixels) and channel == pixels.shape[2] - 1
        plane = Image.fromarray(pixels[..., channel].astype(np.uint8 if pixels.dtype == np.uint8 else np.float32))
        resized = np.asarray(plane.resize(size, Image.Resampling.BILINEAR if is_alpha else Image.Resampling.LANCZOS))
        result[..., channel] = (resized.round() if pixels.dtype == np.uint16 else resized).clip(0, max_value(pixels))
    return result


def peak_pixels(sides: tuple[int, int], scale: int, size: tuple[int, int], frames: int, copies: int) -> int:
    """Return how many pixels are held at once: the input, `copies` of the result, and a frame before its resizing."""
    width, height = sides
    before_resizing = 0 if size == (width * scale, height * scale) else 2 * width * height * scale**2
    return frames * (width * height + copies * size[0] * size[1]) + before_resizing
