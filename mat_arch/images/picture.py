"""`Picture`, which holds an image's pixels and metadata, and its conversion from Pillow's modes."""

import io
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from PIL import Image, ImageCms

from mat_arch.errors import InputError
from mat_arch.images.exif import read_exif

_PNG_DEPTH_OFFSET = 24  # In the IHDR chunk, which the PNG specification puts first.
GREY_16_MODES = ("I;16", "I;16L", "I;16B", "I;16N")


@dataclass(frozen=True)
class Picture:
    """Upright (H, W, C) pixels with metadata. C is 1 (grey), 2 (grey, alpha), 3 (RGB) or 4 (RGB, straight alpha)."""

    pixels: np.ndarray
    icc: bytes | None = None
    exif: bytes = b""
    dpi: tuple[float, float] | None = None
    record: str = ""  # What `provenance` writes into a result.
    png_colour: dict[bytes, bytes] = field(default_factory=dict)  # PNG's raw chunks for gamma and primaries

    def to_pil(self) -> Image.Image:
        image = Image.fromarray(self.pixels[..., 0] if self.pixels.shape[2] == 1 else self.pixels)
        image.info = {k: v for k, v in (("icc_profile", self.icc), ("exif", self.exif), ("dpi", self.dpi)) if v}
        return image


def has_alpha(pixels: np.ndarray) -> bool:
    return pixels.shape[2] in (2, 4)


def to_8_bits(pixels: np.ndarray) -> np.ndarray:
    """Round uint16 pixels to uint8, and leave uint8 ones as they are."""
    return pixels if pixels.dtype == np.uint8 else ((pixels.astype(np.uint32) + 128) // 257).astype(np.uint8)


def max_value(pixels: np.ndarray) -> int:
    """Return the value that means white, or opaque, in the dtype of `pixels`."""
    return 1 if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max


def from_pil(image: Image.Image, pixels: np.ndarray | None = None) -> Picture:
    """Convert a PIL image. If another library has decoded its `pixels`, only the metadata comes from `image`."""
    icc = image.info.get("icc_profile")
    if pixels is None:
        key = _transparent_colour(image)
        image.load()  # Before the orientation is read: loading a TIFF applies it, and removes the tag.
        converted = to_srgb(image) if image.mode in ("CMYK", "LAB") else image
        pixels, icc = np.atleast_3d(_to_array(converted)), converted.info.get("icc_profile")
        if key is not None:
            opaque = (pixels != key).any(axis=2, keepdims=True)
            pixels = np.dstack([pixels, opaque.astype(pixels.dtype) * max_value(pixels)])
    orientation, exif = read_exif(image)
    return apply_orientation(Picture(pixels, icc, exif, _read_dpi(image)), orientation)


def collapse_grey_palette(image: Image.Image, pixels: np.ndarray) -> np.ndarray:
    """Return the RGB or RGBA `pixels` of a palette image as grey, if they show only greys and there is no profile."""
    is_palette = image.mode in ("P", "PA") and not image.info.get("icc_profile")
    return pixels[..., 2:] if is_palette and (pixels[..., :2] == pixels[..., 1:3]).all() else pixels


def _transparent_colour(image: Image.Image) -> Any:
    """Return the colour that stands for "transparent", if there is one, at the depth of Pillow's pixels."""
    key = image.info.get("transparency") if image.mode in ("1", "L", "RGB", *GREY_16_MODES) else None
    if key is None or image.format != "PNG" or not (file := getattr(image, "fp", None)):
        return key
    file.seek(_PNG_DEPTH_OFFSET)
    depth = file.read(1)[0]
    if image.mode in ("1", "L") and key < 2**depth:  # Newer Pillows have scaled it already, past this bound.
        return key * 255 // (2**depth - 1)
    return np.right_shift(key, 8) if (image.mode, depth) == ("RGB", 16) else key


def apply_orientation(picture: Picture, orientation: int) -> Picture:
    """Return `picture` rotated and flipped as the EXIF `orientation` says."""
    pixels, dpi = picture.pixels, picture.dpi
    if orientation in (5, 6, 7, 8):
        pixels, dpi = pixels.swapaxes(0, 1), dpi and (dpi[1], dpi[0])
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return replace(picture, pixels=pixels, dpi=dpi)


def to_srgb(image: Image.Image) -> Image.Image:
    """Convert `image` to sRGB, through its ICC profile if it has one."""
    icc = image.info.get("icc_profile")
    if not icc or image.mode == "LAB":
        return image.convert("RGB")
    try:
        converted = ImageCms.profileToProfile(image, io.BytesIO(icc), ImageCms.createProfile("sRGB"), outputMode="RGB")
    except ImageCms.PyCMSError as error:
        raise InputError(f"its ICC profile cannot be used ({error}). Convert it to sRGB in an editor.") from None
    assert converted is not None
    return converted


def _to_array(image: Image.Image) -> np.ndarray:
    if image.mode in GREY_16_MODES:
        return np.asarray(image).astype(np.uint16)
    if image.mode in ("I", "F"):
        raise InputError("its samples are signed or have 32 bits, so white is unknown. Convert it to 8 or 16 bits.")
    if image.mode in ("P", "PA"):
        return collapse_grey_palette(image, np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB")))
    mode = {"1": "L", "L": "L", "LA": "LA", "La": "LA", "RGBA": "RGBA", "RGBa": "RGBA"}.get(image.mode, "RGB")
    return np.asarray(image if mode == image.mode else image.convert(mode))


def _read_dpi(image: Image.Image) -> tuple[float, float] | None:
    """Return the (x, y) DPI, if any. It also carries the pixel aspect ratio, which is not 1 in faxes and some scans."""
    x, y = map(float, image.info.get("dpi", (0, 0)))
    across, down = image.info.get("aspect", (0, 0))
    if across and across != down:
        x, y = 72, 72 * down / across
    return (x, y) if 1 < x < 2**16 and 1 < y < 2**16 else None
