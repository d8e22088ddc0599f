"""Reading HR images, and making LR inputs from them in the same way as for the benchmarks."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mat_arch.errors import InputError
from mat_arch.images.picture import to_8_bits
from mat_arch.images.reading import read_bgr
from mat_arch.images.resize import downscale, mod_crop


def read_pair(path: Path, scale: int, min_side: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the HR and LR images as (H, W, 3) uint8 RGB. Raise InputError if an LR side is below `min_side`."""
    if not path.is_file():
        raise InputError(f"{path}: no such file. Give an HR image.")
    image = to_8_bits(read_bgr(path.read_bytes(), path))
    if min(image.shape[:2]) < min_side * scale:
        raise InputError(
            f"{path} is {image.shape[1]} × {image.shape[0]}, and an LR side of {min_side} pixels at ×{scale} needs "
            f"{min_side * scale}. Give a larger image, or a smaller --size where the command has one."
        )
    high = np.ascontiguousarray(mod_crop(image, scale)[..., ::-1])
    return high, downscale(high, scale)


def as_batch(image: np.ndarray, device: torch.device) -> Tensor:
    """Convert an (H, W, 3) image in [0, 255] to a (1, 3, H, W) tensor in [0, 1]."""
    return torch.from_numpy((image / 255).astype(np.float32)).permute(2, 0, 1)[None].contiguous().to(device)


def check_box_inside(flag: str, box: tuple[int, int, int, int], image: np.ndarray, path: Path) -> None:
    """Raise InputError unless `box` (left, top, width, height) lies inside `image`."""
    left, top, width, height = box
    if min(left, top) < 0 or min(width, height) < 1 or left + width > image.shape[1] or top + height > image.shape[0]:
        raise InputError(
            f"{flag} asks for {width} × {height} pixels at x = {left}, y = {top}, which are not within the "
            f"{image.shape[1]} × {image.shape[0]} of {path}. Move it."
        )
