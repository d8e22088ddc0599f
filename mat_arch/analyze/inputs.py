"""HR images and the LR inputs made from them, as the benchmarks' are."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mat_arch.errors import InputError
from mat_arch.images.reading import read_bgr
from mat_arch.images.resize import downscale, trim


def read_pair(path: Path, scale: int, least: int) -> tuple[np.ndarray, np.ndarray]:
    """The HR and the LR image as (H, W, 3) RGB bytes. The LR one must have sides of `least` or more."""
    if not path.is_file():
        raise InputError(f"{path}: no such file. Give an HR image.")
    image = read_bgr(path.read_bytes(), path)
    if min(image.shape[:2]) < least * scale:
        raise InputError(
            f"{path} is {image.shape[1]} × {image.shape[0]}, and an input of {least} pixels a side at ×{scale} needs "
            f"{least * scale}. Give a larger image, or a smaller --size where the command has one."
        )
    high = np.ascontiguousarray(trim(image, scale)[..., ::-1])
    return high, downscale(high, scale)


def as_batch(image: np.ndarray, device: torch.device) -> Tensor:
    """(H, W, 3) in [0, 255] to (1, 3, H, W) in [0, 1]."""
    return torch.from_numpy((image / 255).astype(np.float32)).permute(2, 0, 1)[None].contiguous().to(device)


def check_inside(flag: str, box: tuple[int, int, int, int], image: np.ndarray, path: Path) -> None:
    """`box` is left, top, width and height."""
    left, top, width, height = box
    if min(left, top) < 0 or min(width, height) < 1 or left + width > image.shape[1] or top + height > image.shape[0]:
        raise InputError(
            f"{flag} asks for {width} × {height} pixels at x = {left}, y = {top}, which are not within the "
            f"{image.shape[1]} × {image.shape[0]} of {path}. Move it."
        )
