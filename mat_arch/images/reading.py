"""Reading image files. Pillow decodes them, except for 16-bit colour, which it would reduce to 8 bits."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO

import cv2
import numpy as np
from PIL import Image, PngImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base

from mat_arch.errors import InputError
from mat_arch.images.picture import Picture, apply_orientation, from_pil, png_depth

MAX_PIXELS = 150_000_000  # The largest input. Pillow refuses to open images above 179 million pixels.
FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF")  # Some of Pillow's other formats start external programs.
_PNG_COLOUR = (b"gAMA", b"cHRM", b"sRGB", b"cICP")
_PNG_GREY, _PNG_GREY_ALPHA = 0, 4  # Colour types, which follow the bit depth in the header.
_MP_ENTRIES = 0xB002


@contextmanager
def open_image(source: Path | bytes) -> Iterator[Image.Image]:
    """Open and check an image without decoding it. Decoding errors inside the `with` block become InputError."""
    # Pass a file object: given a path, Pillow would memory-map a TIFF.
    with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
        try:
            image = Image.open(file, formats=FORMATS)
            check_image(image)
            yield image
        except (InputError, MemoryError):
            raise
        except Image.DecompressionBombError:
            raise InputError(f"it exceeds the limit of {MAX_PIXELS:,} pixels. Cut it into parts.") from None
        except UnidentifiedImageError:
            raise InputError("not a PNG, JPEG, WebP, TIFF, BMP or GIF that can be read. Save it as PNG.") from None
        except Exception as error:  # Each decoder has errors of its own.
            raise InputError(f"cut off or damaged ({error}). Copy or save it again.") from error


def read_bgr(content: bytes, name: object, keep_grey: bool = False) -> np.ndarray:
    """Decode an image to the format of BasicSR's datasets: (H, W, 3) uint8 BGR, without alpha. `name` is for errors.

    With `keep_grey`, a grey image is (H, W).
    """
    try:
        with open_image(content) as image:
            image.verify()  # Decoding does not compare a PNG's checksums.
        with open_image(content) as image:
            pixels = decode(image).pixels
    except InputError as error:
        raise InputError(f"{name} is damaged or unsupported: {error}") from None
    pixels = (pixels >> 8).astype(np.uint8) if pixels.dtype == np.uint16 else pixels
    if pixels.shape[2] > 2:
        return cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    return np.array(pixels[..., 0]) if keep_grey else cv2.cvtColor(pixels[..., 0], cv2.COLOR_GRAY2BGR)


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


def decode(image: Image.Image) -> Picture:
    """Decode an image that `open_image` has opened."""
    if image.format == "PNG":
        return _decode_png(image)
    if image.format == "TIFF" and np.max(image.getexif().get(Base.BitsPerSample, 1)) > 8:
        return _decode_16_bit_tiff(image)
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


def _decode_png(image: Image.Image) -> Picture:
    file = _file_of(image)
    file.seek(8)  # past the signature
    chunks, colour = PngImagePlugin.ChunkStream(file), {}
    while (chunk := chunks.read())[0] != b"IDAT":
        name, start, length = chunk
        if name in _PNG_COLOUR:
            colour[name] = file.read(length)
        file.seek(start + length + 4)  # past the checksum
    pixels16 = None
    if png_depth(file) == 16 and (colour_type := file.read(1)[0]) != _PNG_GREY:
        pixels16 = _decode_with_opencv(file)[..., 2 if colour_type == _PNG_GREY_ALPHA else 0 :]
    return replace(from_pil(image, pixels16), png_colour=colour)


def _decode_16_bit_tiff(image: Image.Image) -> Picture:
    tags, file = dict(image.getexif()), _file_of(image)
    if image.mode not in ("RGB", "RGBA"):
        picture = from_pil(image)
        if picture.pixels.dtype != np.uint16:
            return picture
        # Pillow leaves grey of more than 8 bits as it is stored: perhaps in 12 bits, perhaps with zero for white.
        pixels = (picture.pixels * np.float32(65535 / (2 ** np.max(tags[Base.BitsPerSample]) - 1))).round()
        pixels = 65535 - pixels if tags.get(Base.PhotometricInterpretation) == 0 else pixels
        return replace(picture, pixels=pixels.astype(np.uint16))
    if tags.get(Base.PlanarConfiguration) == 2:  # OpenCV reads planes as if they were interleaved.
        import tifffile

        file.seek(0)
        stored = Picture(np.dstack(list(tifffile.imread(file))))
        pixels16 = apply_orientation(stored, tags.get(Base.Orientation, 1)).pixels
    else:
        pixels16 = _decode_with_opencv(file)  # For TIFF only, OpenCV always applies the orientation.
    pixels16 = pixels16[..., : len(image.mode)]
    if np.ravel(tags.get(Base.ExtraSamples, 0))[0] == 1:  # The colours are stored multiplied by alpha.
        gain = np.float32(65535) / pixels16[..., 3:].clip(min=1)
        pixels16[..., :3] = (pixels16[..., :3] * gain).round().clip(max=65535)
    return from_pil(image, pixels16)


def _file_of(image: Image.Image) -> IO[bytes]:
    return image.fp  # type: ignore[attr-defined]


def _decode_with_opencv(file: IO[bytes]) -> np.ndarray:
    file.seek(0)
    pixels = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise OSError("OpenCV cannot decode it")
    return pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
