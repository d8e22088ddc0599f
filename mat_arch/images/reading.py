"""Reading image files at the depth that they store.

Pillow reads the headers and most pixels. It holds colour in 8 bits only, so imagecodecs decodes PNGs, and tifffile
decodes TIFFs of more than 8 bits.
"""

import io
import logging
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import cv2
import imagecodecs
import numpy as np
from PIL import Image, UnidentifiedImageError
from PIL.ExifTags import Base
from tqdm import tqdm

from mat_arch.errors import InputError
from mat_arch.images.picture import GREY_16_MODES, Picture, collapse_grey_palette, from_pil, has_alpha, max_value

MAX_PIXELS = 150_000_000  # The largest input. Pillow refuses to open images above 179 million pixels.
FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF")  # Some of Pillow's other formats start external programs.
_PNG_COLOUR = (b"gAMA", b"cHRM", b"sRGB", b"cICP")
_BMP_V5 = 124  # The size of the header that can hold a colour profile.
_MP_ENTRIES = 0xB002

logging.getLogger("imagecodecs").setLevel(logging.ERROR)  # libpng warns about every interlaced file.


@contextmanager
def open_image(content: bytes) -> Iterator[Image.Image]:
    """Open and check an image file's bytes without decoding them. Errors inside the `with` block become InputError."""
    try:
        image = Image.open(io.BytesIO(content), formats=FORMATS)
        check_image(image)
        yield image
    except (InputError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise InputError(f"it exceeds the limit of {MAX_PIXELS:,} pixels. Cut it into parts.") from None
    except Exception as error:  # Each decoder has errors of its own.
        raise InputError(_describe_failure(content, error)) from error


def _describe_failure(content: bytes, error: Exception) -> str:
    """Tell a complete file in a layout that Pillow lacks from a damaged one, and from one of another format."""
    unknown = isinstance(error, UnidentifiedImageError)
    if content.startswith(b"BM") and len(content) >= max(int.from_bytes(content[2:6], "little"), 26):
        return f"it is a BMP in a layout that cannot be read ({'unknown' if unknown else error}). Save it as PNG."
    if unknown and content.startswith(b"\xff\xd8") and content.rstrip(b"\0").endswith(b"\xff\xd9"):
        return "it is a JPEG in a layout that cannot be read, such as 12 bits. Save it as a 16-bit PNG."
    if unknown and (layout := _describe_complete_tiff(content)):
        return f"it is a TIFF in a layout that cannot be read ({layout}). Save it as a PNG of 8 or 16 bits."
    if unknown and not content.startswith((b"\x89PNG", b"\xff\xd8", b"RIFF", b"II*\0", b"MM\0*", b"BM", b"GIF8")):
        return "not a PNG, JPEG, WebP, TIFF, BMP or GIF. Save it as PNG."
    return f"cut off or damaged ({'its header' if unknown else error}). Copy or save it again."


def _describe_complete_tiff(content: bytes) -> str | None:
    import tifffile

    with suppress(Exception), tifffile.TiffFile(io.BytesIO(content)) as tiff:
        page = tiff.pages.first
        if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) <= len(content):
            return f"{page.samplesperpixel} channels of {page.dtype}"
    return None


def read_bgr(content: bytes, name: object, is_source: bool = False) -> np.ndarray:
    """Decode an image for a dataset: (H, W, 3) BGR without alpha, as uint8 or uint16. `name` is for errors.

    If it `is_source` for `prepare`, a grey image is (H, W), and the loss of transparency is reported.
    """
    try:
        with open_image(content) as image:
            pixels = decode(image, content).pixels
    except InputError as error:
        is_valid = str(error).startswith("it ")  # It is too large, an animation, or in a layout that we cannot read.
        raise InputError(f"{name}{'' if is_valid else ' is damaged or is not an image'}: {error}") from None
    if is_source and has_alpha(pixels) and pixels[..., -1].min() < max_value(pixels):
        tqdm.write(f"{name}: using its colours without their transparency", sys.stderr)
    if pixels.shape[2] > 2:
        return cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    return np.array(pixels[..., 0]) if is_source else cv2.cvtColor(pixels[..., 0], cv2.COLOR_GRAY2BGR)


def check_image(image: Image.Image) -> None:
    """Raise InputError if the header shows that the image is too large or has several frames or pages."""
    check_size(*image.size)
    if (count := _count_frames(image)) > 1:
        raise InputError(f"it is an animation or has several pages ({count} images). Save each as a file of its own.")


def check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise InputError(
            f"it is {width} × {height}, and the limits are 1 and {MAX_PIXELS:,} pixels. Cut it into parts."
        )


def decode(image: Image.Image, content: bytes) -> Picture:
    """Decode the `image` that `open_image` has opened from `content`."""
    if image.format == "PNG":
        return _decode_png(image, content)
    if image.format == "BMP" and content[14] == _BMP_V5 and content[70:74] == b"DEBM":  # Pillow ignores this profile.
        offset, length = struct.unpack_from("<2I", content, 126)
        image.info["icc_profile"] = content[14 + offset :][:length]
    is_deep_tiff = image.format == "TIFF" and np.max(image.getexif().get(Base.BitsPerSample, 1)) > 8
    if is_deep_tiff and image.mode in ("RGB", "RGBA", *GREY_16_MODES):
        return _decode_deep_tiff(image, content)
    return from_pil(image)


def _count_frames(image: Image.Image) -> int:
    """Return the number of frames or pages, not counting previews and the HDR gain maps that phones add."""
    frames = getattr(image, "n_frames", 1)
    if image.format == "MPO":
        kinds = [entry["Attribute"]["MPType"] for entry in getattr(image, "mpinfo", {})[_MP_ENTRIES]]
        return 1 + sum(kind.startswith("Multi-Frame") for kind in kinds[1:])
    if image.format == "TIFF" and frames > 1:
        position, pages = image.tell(), 1
        for frame in range(1, frames):
            image.seek(frame)
            pages += not image.getexif().get(Base.NewSubfileType, 0) & 1  # The bit for "reduced resolution".
        image.seek(position)
        return pages
    return frames


def _decode_png(image: Image.Image, content: bytes) -> Picture:
    chunks, position = {}, 8  # Pillow has no public way to read the colour chunks, or an EXIF chunk after the pixels.
    while position + 8 <= len(content) and b"IEND" not in chunks:
        length, name = struct.unpack_from(">I4s", content, position)
        chunks[name] = b"" if name == b"IDAT" else content[position + 8 : position + 8 + length]
        position += length + 12
    pixels = np.atleast_3d(imagecodecs.png_decode(content))
    image.info["exif"] = b"Exif\0\0" + chunks[b"eXIf"] if b"eXIf" in chunks else image.info.get("exif")
    picture = from_pil(image, collapse_grey_palette(image, pixels))
    return replace(picture, png_colour={name: chunks[name] for name in _PNG_COLOUR if name in chunks})


def _decode_deep_tiff(image: Image.Image, content: bytes) -> Picture:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as tiff:
        page = tiff.pages.first
        pixels = np.moveaxis(page.asarray(), page.axes.index("S"), 2) if "S" in page.axes else page.asarray()[..., None]
    pixels = pixels[..., : len(image.getbands())]
    if page.bitspersample != 16:
        pixels = (pixels * np.float32(65535 / (2**page.bitspersample - 1))).round().astype(np.uint16)
    if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
        pixels = 65535 - pixels
    if tifffile.EXTRASAMPLE.ASSOCALPHA in page.extrasamples[:1]:  # The colours are stored multiplied by alpha.
        gain = np.float32(65535) / pixels[..., 3:].clip(min=1)
        pixels[..., :3] = (pixels[..., :3] * gain).round().clip(max=65535)
    return from_pil(image, pixels)
