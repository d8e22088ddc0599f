"""`Picture`, which holds an image's pixels and metadata, and its conversion from Pillow's modes."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageSequence

from mat_arch.errors import InputError
from mat_arch.images.compositing import composite_frames
from mat_arch.images.exif import is_from_device, public_exif, read_exif
from mat_arch.images.xmp import public_xmp, read_xmp

_PNG_DEPTH_OFFSET = 24  # In the IHDR chunk, which the PNG specification puts first.
GREY_16_MODES = ("I;16", "I;16L", "I;16B", "I;16N")
DEPTH_NOTICE = "using 8 bits, the most that an animation keeps"
_ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")  # In other formats, further images are pages or previews.


@dataclass(frozen=True)
class Picture:
    """Upright (H, W, C) pixels with metadata. C is 1 (grey), 2 (grey, alpha), 3 (RGB) or 4 (RGB, straight alpha)."""

    pixels: np.ndarray
    icc: bytes | None = None
    exif: bytes = b""
    xmp: bytes = b""
    dpi: tuple[float, float] | None = None
    record: str = ""  # What `provenance` writes into a result.
    png_colour: dict[bytes, bytes] = field(default_factory=dict)  # PNG's raw chunks for gamma and primaries
    later_frames: tuple[np.ndarray, ...] = ()  # An animation's frames after `pixels`, each complete and in 8 bits
    durations: tuple[float, ...] = ()  # Of all frames, in milliseconds
    plays: int = 0  # How often the animation runs. 0 is for ever.
    notice: str = ""  # What the file holds that this does not, for the user

    @property
    def frames(self) -> tuple[np.ndarray, ...]:
        return self.pixels, *self.later_frames

    def map_frames(self, function: Callable[[np.ndarray], np.ndarray]) -> "Picture":
        """Return a copy with `function` applied to the pixels of each frame, in order."""
        first, *later = map(function, self.frames)
        return replace(self, pixels=first, later_frames=tuple(later))

    def without_private_data(self) -> "Picture":
        """Return a copy without the metadata that may identify a place or a device."""
        return replace(self, exif=public_exif(self.exif), xmp=public_xmp(self.xmp, partial(is_from_device, self.exif)))

    def to_pil(self) -> Image.Image:
        """Return the first frame, with the metadata in its `info`."""
        image = Image.fromarray(self.pixels[..., 0] if self.pixels.shape[2] == 1 else self.pixels)
        info = {"icc_profile": self.icc, "exif": self.exif, "xmp": self.xmp, "dpi": self.dpi}
        image.info = {key: value for key, value in info.items() if value}
        return image


def has_alpha(pixels: np.ndarray) -> bool:
    return pixels.shape[2] in (2, 4)


def to_8_bits(pixels: np.ndarray) -> np.ndarray:
    """Round uint16 pixels to uint8, and leave uint8 ones as they are."""
    return pixels if pixels.dtype == np.uint8 else ((pixels.astype(np.uint32) + 128) // 257).astype(np.uint8)


def to_16_bits(pixels: np.ndarray, depth: int) -> np.ndarray:
    """Stretch samples of `depth` bits to uint16, so that white stays white and opaque stays opaque."""
    return pixels if depth == 16 else (pixels * np.float32(65535 / (2**depth - 1))).round().astype(np.uint16)


def unpremultiply(pixels: np.ndarray) -> np.ndarray:
    """Return uint16 `pixels` whose colours are stored multiplied by alpha, with straight alpha."""
    colours = pixels[..., :-1] * (np.float32(65535) / pixels[..., -1:].clip(min=1))
    return np.dstack([colours.round().clip(max=65535).astype(np.uint16), pixels[..., -1]])


def max_value(pixels: np.ndarray) -> int:
    """Return the value that means white, or opaque, in the dtype of `pixels`."""
    return 1 if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max


def is_animation(image: Image.Image) -> bool:
    return image.format in _ANIMATED_FORMATS and getattr(image, "is_animated", False)


def from_pil(image: Image.Image, pixels: np.ndarray | None = None, crop: tuple[int, ...] | None = None) -> Picture:
    """Convert a PIL image. If another library has decoded a still's `pixels`, only the metadata comes from `image`.

    `crop` is the left, top, right and bottom of the part to keep, before any rotation.
    """
    picture = _read_pixels(image) if pixels is None else Picture(pixels, image.info.get("icc_profile"))
    orientation, exif = read_exif(image)
    picture = replace(picture, exif=exif, xmp=read_xmp(image.info.get("xmp")), dpi=_read_dpi(image))
    if is_animation(image):
        picture = _read_animation(image, picture)
    if crop:
        picture = picture.map_frames(lambda frame: frame[crop[1] : crop[3], crop[0] : crop[2]])
    return apply_orientation(picture, orientation)


def _read_pixels(image: Image.Image) -> Picture:
    key = _transparent_colour(image)
    image.load()  # Before the orientation is read: loading a TIFF applies it, and removes the tag.
    converted = to_srgb(image) if image.mode in ("CMYK", "LAB") else image
    pixels = np.atleast_3d(_to_array(converted))
    if key is not None:
        opaque = (pixels != key).any(axis=2, keepdims=True)
        pixels = np.dstack([pixels, opaque.astype(pixels.dtype) * max_value(pixels)])
    return Picture(pixels, converted.info.get("icc_profile"))


def _read_animation(image: Image.Image, still: Picture) -> Picture:
    """Return `still` with the frames and timing of `image`."""
    position, frames, durations = image.tell(), [], []
    is_palette = image.format == "GIF" or image.mode == "P"
    shown = composite_frames(image, _to_rgba) if image.format in ("GIF", "PNG") else _decoded_frames(image)
    for frame, duration in shown:
        frames.append(np.asarray(frame))
        durations.append(duration)
    image.seek(position)
    loop = image.info.get("loop")
    if image.format == "GIF":  # It counts the repeats after the first run.
        loop = 1 if loop is None else loop and loop + 1
    frames = _without_unused_channels(frames, can_be_grey=still.pixels.shape[2] < 3 or (is_palette and not still.icc))
    notice = DEPTH_NOTICE if still.pixels.dtype == np.uint16 else ""
    animation = replace(still, pixels=frames[0], later_frames=tuple(frames[1:]), notice=notice)
    return replace(animation, durations=tuple(durations), plays=loop or 0)


def _decoded_frames(image: Image.Image) -> Iterator[tuple[Image.Image, float]]:
    """Yield each RGBA frame of a WebP or AVIF, whose decoders return complete frames, and its duration."""
    for frame in ImageSequence.Iterator(image):
        yield _to_rgba(frame), frame.info["duration"]


def _to_rgba(image: Image.Image) -> Image.Image:
    return Picture(to_8_bits(_read_pixels(image).pixels)).to_pil().convert("RGBA")


def _without_unused_channels(frames: list[np.ndarray], can_be_grey: bool) -> list[np.ndarray]:
    """Return RGBA `frames` without colour if none has any, and without alpha if all are opaque."""
    is_grey = can_be_grey and all(map(_shows_only_greys, frames))
    is_opaque = all(frame[..., -1].min() == 255 for frame in frames)
    mode = ("L" if is_grey else "RGB") + ("" if is_opaque else "A")
    for index, frame in enumerate(frames):  # In place, so that the animation is never held twice.
        frames[index] = np.atleast_3d(np.asarray(Picture(frame).to_pil().convert(mode)))
    return frames


def _shows_only_greys(pixels: np.ndarray) -> bool:
    return bool((pixels[..., :2] == pixels[..., 1:3]).all())


def collapse_grey_palette(image: Image.Image, pixels: np.ndarray) -> np.ndarray:
    """Return the RGB or RGBA `pixels` of a palette image as grey, if they show only greys and there is no profile."""
    is_palette = image.mode in ("P", "PA") and not image.info.get("icc_profile")
    return pixels[..., 2:] if is_palette and _shows_only_greys(pixels) else pixels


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
    if orientation in (5, 6, 7, 8):
        dpi = picture.dpi and (picture.dpi[1], picture.dpi[0])
        picture = replace(picture, dpi=dpi).map_frames(lambda frame: frame.swapaxes(0, 1))
    across, down = (-1 if orientation in flipped else 1 for flipped in ((2, 3, 6, 7), (3, 4, 7, 8)))
    return picture.map_frames(lambda frame: frame[::down, ::across])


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
