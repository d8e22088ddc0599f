"""Reading image files at the depth that they store.

Pillow reads the headers and most pixels. It holds colour in 8 bits only, so imagecodecs decodes PNGs, and tifffile
decodes TIFFs of more than 8 bits. `heif` has HEIC and AVIF.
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
from mat_arch.images.exif import TEXT_TAGS
from mat_arch.images.picture import (
    GREY_16_MODES,
    Picture,
    collapse_grey_palette,
    from_pil,
    has_alpha,
    is_animation,
    max_value,
    to_16_bits,
    unpremultiply,
)

MAX_PIXELS = 150_000_000  # The largest input. Pillow refuses to open images above 179 million pixels.
FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "AVIF")  # Some of Pillow's others start external programs.
_PNG_TEXTS = tuple(f"{key}\0".encode() for key in ("XML:com.adobe.xmp", *(keys[0] for keys in TEXT_TAGS.values())))
_PNG_COLOUR = (b"gAMA", b"cHRM", b"sRGB", b"cICP")
_BMP_V5 = 124  # The size of the header that can hold a colour profile.
_MP_ENTRIES = 0xB002

logging.getLogger("imagecodecs").setLevel(logging.ERROR)  # libpng warns about every interlaced file.


class UnreadableError(InputError):
    """The file is damaged or is not an image, as opposed to a valid image that cannot be used."""


@contextmanager
def open_image(content: bytes) -> Iterator[Image.Image]:
    """Open and check an image file's bytes without decoding them. Errors inside the `with` block become InputError."""
    try:
        image = _open(content)
        check_image(image)
        yield image
    except (InputError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise InputError(f"it exceeds the limit of {MAX_PIXELS:,} pixels. Cut it into parts.") from None
    except ImportError as error:
        raise InputError(f"reading it needs a package that does not load ({error}). Reinstall mat_arch.") from None
    except Exception as error:  # Each decoder has errors of its own.
        raise _explain_failure(content, error) from error


def _open(content: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(content), formats=FORMATS)
    except UnidentifiedImageError:
        if _is_heif_container(content):
            from mat_arch.images.heif import open_heic  # Here, so that other formats do not load libheif.

            if (image := open_heic(content)) is not None:
                return image
        raise


def _is_heif_container(content: bytes) -> bool:
    return content.startswith(b"ftyp", 4)


def _explain_failure(content: bytes, error: Exception) -> InputError:
    """Tell a complete file in a layout that Pillow lacks from a damaged one, and from one of another format."""
    unknown = isinstance(error, UnidentifiedImageError)
    if content.startswith(b"BM") and len(content) >= max(int.from_bytes(content[2:6], "little"), 26):
        cause = "unknown" if unknown else error
        return InputError(f"it is a BMP in a layout that cannot be read ({cause}). Save it as PNG.")
    if unknown and content.startswith(b"\xff\xd8") and content.rstrip(b"\0").endswith(b"\xff\xd9"):
        return InputError("it is a JPEG in a layout that cannot be read, such as 12 bits. Save it as a 16-bit PNG.")
    if unknown and (layout := _describe_complete_tiff(content)):
        return InputError(f"it is a TIFF in a layout that cannot be read ({layout}). Save it as a PNG of 8 or 16 bits.")
    starts = b"\x89PNG", b"\xff\xd8", b"RIFF", b"II*\0", b"MM\0*", b"BM", b"GIF8"
    if unknown and not (content.startswith(starts) or _is_heif_container(content)):
        return UnreadableError("not a PNG, JPEG, HEIC, AVIF, WebP, TIFF, BMP or GIF. Save it as PNG.")
    cause = "its header" if unknown else " ".join(str(error).split())
    return UnreadableError(f"cut off or damaged ({cause}). Copy or save it again.")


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
            if is_animation(image):
                raise InputError("it is an animation. Save the frames that you want as files of their own.")
            picture = decode(image, content)
    except UnreadableError as error:
        raise InputError(f"{name} is damaged or is not an image: {error}") from None
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    pixels = picture.pixels
    if is_source and picture.notice:
        tqdm.write(f"{name}: {picture.notice}", sys.stderr)
    if is_source and has_alpha(pixels) and pixels[..., -1].min() < max_value(pixels):
        tqdm.write(f"{name}: using its colours without their transparency", sys.stderr)
    if pixels.shape[2] > 2:
        return cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    return np.array(pixels[..., 0]) if is_source else cv2.cvtColor(pixels[..., 0], cv2.COLOR_GRAY2BGR)


def check_image(image: Image.Image) -> None:
    """Raise InputError if the header shows that the image is too large or has several pages."""
    check_size(*image.size)
    if (count := _count_pages(image)) > 1:
        raise InputError(f"it has several pages or views ({count} images). Save each as a file of its own.")


def estimate_layout(image: Image.Image) -> tuple[int, int]:
    """Return the bytes in each pixel and the number of frames, as far as they are known before decoding."""
    if is_animation(image):  # Later frames may add colours to the first one's.
        return max(len(image.getbands()), 3), getattr(image, "n_frames", 1)
    return len(image.getbands()), 1


def check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise InputError(
            f"it is {width} × {height}, and the limits are 1 and {MAX_PIXELS:,} pixels. Cut it into parts."
        )


def decode(image: Image.Image, content: bytes) -> Picture:
    """Decode the `image` that `open_image` has opened from `content`."""
    if image.format == "PNG":
        return _decode_png(image, content)
    if image.format in ("HEIF", "AVIF"):
        from mat_arch.images.heif import decode_avif, decode_heic

        return (decode_avif if image.format == "AVIF" else decode_heic)(image, content)
    if image.format == "BMP" and content[14] == _BMP_V5 and content[70:74] == b"DEBM":  # Pillow ignores this profile.
        offset, length = struct.unpack_from("<2I", content, 126)
        image.info["icc_profile"] = content[14 + offset :][:length]
    is_deep_tiff = image.format == "TIFF" and np.max(image.getexif().get(Base.BitsPerSample, 1)) > 8
    if is_deep_tiff and image.mode in ("RGB", "RGBA", *GREY_16_MODES):
        return _decode_deep_tiff(image, content)
    return from_pil(image)


def _count_pages(image: Image.Image) -> int:
    """Return the number of pages or views, not counting previews and the HDR gain maps that phones add."""
    if image.format == "MPO":
        kinds = [entry["Attribute"]["MPType"] for entry in getattr(image, "mpinfo", {})[_MP_ENTRIES]]
        return 1 + sum(kind.startswith("Multi-Frame") for kind in kinds[1:])
    if image.format == "TIFF" and (frames := getattr(image, "n_frames", 1)) > 1:
        position, pages = image.tell(), 1
        for frame in range(1, frames):
            image.seek(frame)
            pages += not image.getexif().get(Base.NewSubfileType, 0) & 1  # The bit for "reduced resolution".
        image.seek(position)
        return pages
    return 1


def _decode_png(image: Image.Image, content: bytes) -> Picture:
    chunks, position = {}, 8  # Pillow has no public way to read the colour chunks, or an EXIF chunk after the pixels.
    while position + 8 <= len(content) and b"IEND" not in chunks:
        length, name = struct.unpack_from(">I4s", content, position)
        chunks[name] = b"" if name == b"IDAT" else content[position + 8 : position + 8 + length]
        if b"IDAT" in chunks and name in (b"tEXt", b"zTXt", b"iTXt") and chunks[name].startswith(_PNG_TEXTS):
            image.load()  # Pillow reaches text after the pixels only by decoding them.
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
    pixels = to_16_bits(pixels[..., : len(image.getbands())], page.bitspersample)
    if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
        pixels = 65535 - pixels
    if tifffile.EXTRASAMPLE.ASSOCALPHA in page.extrasamples[:1]:
        pixels = unpremultiply(pixels)
    return from_pil(image, pixels)
