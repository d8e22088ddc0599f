"""`upscale_image`, which upscales an array or a PIL image as the `upscale` command does a file."""

import io
import math
from copy import copy, deepcopy
from os import PathLike

import numpy as np
import torch
from PIL import Image

from mat_arch.archs.mat_arch import MAT
from mat_arch.errors import InputError
from mat_arch.images import reading
from mat_arch.images.picture import Picture, from_pil
from mat_arch.images.writing import write_animated_png
from mat_arch.upscale import memory
from mat_arch.upscale.frames import peak_pixels, upscale_picture
from mat_arch.upscale.sizes import OutputSize
from mat_arch.upscale.upscaler import Upscaler
from mat_arch.utils.devices import choose_device
from mat_arch.weights import DEFAULTS
from mat_arch.weights.fitting import load


def upscale_image[AnyImage: (np.ndarray, Image.Image)](
    image: AnyImage,
    weights: MAT | str | PathLike[str] | None = None,
    *,
    scale: float | None = None,
    width: int | None = None,
    height: int | None = None,
    tile: int | None = None,
    self_ensemble: bool | None = None,
    keep_metadata: bool = False,
    precision: str | None = None,
) -> AnyImage:
    """Upscale `image`, and return the same type: an array or a PIL image.

    An array is (H, W) or (H, W, C): grey or RGB with optional straight alpha, as uint8, uint16, or floats in [0, 1].
    A PIL image has its EXIF orientation applied and keeps its ICC profile, and an animation stays one.

    The result's size is given by `scale` (by default 4), or by `width`, `height` or both. The network is the package's
    nearest one that reaches that size, unless you give `weights`: a file or a name such as "MAT_light_real_x4", which
    runs on the best device, or a network, which runs where it is. `scale` can then only be the network's own.

    `tile` is the maximum side of a tile in input pixels. Without it, tiles are used only if memory is low. EXIF and XMP
    data that identifies a place or a device is dropped, unless `keep_metadata` is true. `precision` is fp32, tf32, bf16
    or fp16. By default it is bf16 for 8-bit images on a CPU that has it, and otherwise fp32.
    """
    size = OutputSize(scale, width, height)
    picture = _read_or_raise(image) if isinstance(image, Image.Image) else Picture(_validate_array(image))
    picture = picture if keep_metadata else picture.without_private_data()
    sides = picture.pixels.shape[1], picture.pixels.shape[0]
    source = DEFAULTS[size.network_scale(*sides, DEFAULTS)] if weights is None else weights
    net = source if isinstance(source, MAT) else load(source).to(choose_device())
    if weights is not None:
        size = size.for_weights("the network" if net is weights else weights, net.upscale)
    # Other threads may be using the caller's network, so its settings are changed on a copy.
    net = deepcopy(net).eval() if any(layer.training for layer in net.modules()) else copy(net)
    net.self_ensemble = net.self_ensemble if self_ensemble is None else self_ensemble
    needed = peak_pixels(sides, net.upscale, size.of(*sides), len(picture.frames), 1 + isinstance(image, Image.Image))
    memory.require(needed * picture.pixels[0, 0].nbytes, memory.free_memory(torch.device("cpu")))
    result = upscale_picture(picture, Upscaler(net, tile, precision), size.of(*sides))
    if isinstance(image, Image.Image):
        return _to_pil(result)
    pixels = result.pixels.astype(image.dtype, copy=False)
    return pixels[..., 0] if image.ndim == 2 else pixels


def _read_or_raise(image: Image.Image) -> Picture:
    """Convert `image`. Pillow decodes a file only now, so report its errors as bad input."""
    try:
        return _read_pil(image)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Each decoder has errors of its own.
        raise InputError(
            f"image's file is closed, cut off or damaged ({error!r}). Keep it open until the call, or copy it again."
        ) from error


def _read_pil(image: Image.Image) -> Picture:
    """Convert `image`. Read a HEIC or AVIF that is not loaded yet from its file, since Pillow drops part of it."""
    reading.check_image(image)
    memory.require(math.prod((*image.size, *reading.estimate_layout(image))), memory.free_memory(torch.device("cpu")))
    file = getattr(image, "fp", None)
    if file and not file.closed and image.format in ("HEIF", "AVIF") and image.info.get("primary", True):
        file.seek(0)
        with reading.open_image(content := file.read()) as reopened:
            return reading.decode(reopened, content)
    picture = from_pil(image)
    if picture.pixels.shape[2] == 2 and picture.pixels.dtype == np.uint16:
        raise InputError("Pillow has no mode for 16-bit grey with transparency. Give an array, or a file.")
    return picture


def _to_pil(picture: Picture) -> Image.Image:
    if picture.later_frames:  # Pillow has animations only as open files.
        write_animated_png(picture, file := io.BytesIO())
        return Image.open(file)
    if picture.pixels.dtype == np.uint16 and picture.pixels.shape[2] > 1:  # Cut to 8 bits as Pillow cuts a 16-bit PNG.
        picture = picture.map_frames(lambda pixels: (pixels >> 8).astype(np.uint8))
    return picture.to_pil()


def _validate_array(array: np.ndarray) -> np.ndarray:
    if not isinstance(array, np.ndarray):
        raise InputError(f"image is a {type(array).__name__}. Give a NumPy array or a PIL image.")
    if array.ndim not in (2, 3) or (array.ndim == 3 and not 1 <= array.shape[2] <= 4):
        raise InputError(f"image has the shape {array.shape}. Give (height, width) or (height, width, 1 to 4).")
    reading.check_size(array.shape[1], array.shape[0])
    if array.dtype.kind == "u" and array.itemsize <= 2:
        return np.atleast_3d(array.astype(array.dtype.newbyteorder("="), copy=False))
    if array.dtype.kind != "f":
        raise InputError(f"image has the type {array.dtype}. Give uint8, uint16, or floats in [0, 1].")
    if not -0.5 <= array.min() <= array.max() <= 1.5:  # Resampling overshoots a little. 0 to 255 is a mistake.
        raise InputError(f"image has floats from {array.min()} to {array.max()}. Scale them to [0, 1].")
    return np.atleast_3d(array.astype(np.float32, copy=False))
