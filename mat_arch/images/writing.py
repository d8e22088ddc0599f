"""Writing image files, losslessly except for JPEG, and checking that a format can hold an image."""

import struct
import zlib
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import cv2
import numpy as np
from PIL import Image, PngImagePlugin
from PIL.ExifTags import Base

from mat_arch.errors import InputError
from mat_arch.images.exif import png_texts, tiff_texts
from mat_arch.images.picture import Picture, has_alpha, max_value, to_8_bits, to_srgb
from mat_arch.images.provenance import PNG_KEYWORD, Origin, seal
from mat_arch.images.xmp import with_toolkit
from mat_arch.utils.files import atomic_write

JPEG_QUALITY = 95
_MAX_SIDES = {"JPEG": 65_500, "WEBP": 16_383, "PNG": 1_000_000}
_MAX_JPEG_METADATA = 65_500  # Bytes of EXIF, and of XMP: each must fit in one segment.
_MAX_WEBP_PLAYS = 65_535
_MAX_PNG_DELAY = 65_535  # The largest numerator in the fraction of a second that a PNG frame lasts.
_NO_DELAY, _BROWSER_DELAY = 10, 100  # Browsers show a frame of up to 10 ms for 100 ms.
_PNG_HEADER = 33  # The signature and IHDR.
_FAST_ZLIB = 3
_PNG_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # The colour type for each number of channels.
_EXIF_PREFIX = b"Exif\0\0"  # JPEG has it before the data, and other formats do not.
_USUAL_GAMMAS = range(45_000, 46_000)  # About 1 / 2.2, which a viewer assumes anyway.


def format_of(path: Path) -> str:
    suffix = path.suffix[1:].upper()
    return {"JPG": "JPEG", "TIF": "TIFF"}.get(suffix, suffix)


def check_format(picture: Picture, path: Path, size: tuple[int, int]) -> None:
    """Raise InputError if the format of `path` cannot hold `picture` once it is upscaled to `size`."""
    kind, pixels = format_of(path), picture.pixels
    side, limit = max(size), _MAX_SIDES.get(kind, 2**31)
    gamma = picture.png_colour.get(b"gAMA")
    odd_gamma = gamma and not picture.icc and int.from_bytes(gamma) not in _USUAL_GAMMAS
    if side > limit:
        lost, suffix = f"a side of {side:,} pixels (its limit is {limit:,})", "tif" if kind == "PNG" else "png"
    elif picture.later_frames and kind not in ("PNG", "WEBP"):
        lost, suffix = "an animation", "png"
    elif kind == "JPEG" and max(len(picture.exif), len(picture.xmp)) > _MAX_JPEG_METADATA:
        lost, suffix = "this much metadata", "png"
    elif kind == "JPEG" and has_alpha(pixels) and pixels[..., -1].min() < max_value(pixels):
        lost, suffix = "its transparency", "png"
    elif kind in ("WEBP", "BMP") and pixels.dtype == np.uint16:
        lost, suffix = "its 16 bits", "png"
    elif kind != "PNG" and odd_gamma:
        lost, suffix = "its gamma", "png"
    else:
        return
    raise InputError(f"{kind} cannot hold {lost}. Write .{suffix}: name it with -o, or give --format {suffix}.")


def write_picture(picture: Picture, path: Path, origin: Origin, overwrite: bool) -> None:
    """Save `picture` atomically in the format of `path`'s suffix, with a record of its `origin`.

    Call `check_format` first. Without `overwrite`, an existing file raises FileExistsError.
    """
    with atomic_write(path, overwrite) as file:
        _WRITERS[format_of(path)](replace(picture, record=origin.record()), file)
        seal(file, origin, format_of(path) == "PNG")


def encode_png(image: np.ndarray) -> bytes:
    """Encode a grey or BGR dataset image as a PNG. Naming a compression level would turn off OpenCV's fast filter."""
    return cv2.imencode(".png", image)[1].tobytes()


def write_animated_png(picture: Picture, file: BinaryIO) -> None:
    """Write an animation as a PNG. Pillow stores what changes between frames, and joins equal neighbours into one."""
    chunks = PngImagePlugin.PngInfo()
    for name, data in _png_chunks(picture):
        chunks.add(name, data)
    image, *later = (replace(picture, pixels=frame).to_pil() for frame in picture.frames)
    durations = [
        each if each <= _MAX_PNG_DELAY else 1000 * min(round(each / 1000), _MAX_PNG_DELAY)
        for each in _durations_for_joining(picture)
    ]
    options = {"append_images": later, "duration": durations, "loop": picture.plays}
    image.save(file, "PNG", save_all=True, pnginfo=chunks, compress_level=_FAST_ZLIB, **options, **_metadata(image))


def _durations_for_joining(picture: Picture) -> list[float]:
    """Return durations that play as those of `picture` do, even after an encoder has added up equal neighbours."""
    durations = list(picture.durations)
    for index, pair in enumerate(pairwise(picture.frames)):
        both = durations[index : index + 2]
        if min(both) <= _NO_DELAY and np.array_equal(*pair):
            durations[index : index + 2] = [_BROWSER_DELAY if each <= _NO_DELAY else each for each in both]
    return durations


def _png_chunks(picture: Picture) -> list[tuple[bytes, bytes]]:
    """Return the names and data of the chunks for colour, the record and text."""
    chunks = [(name, data) for name, data in picture.png_colour.items() if name != b"sRGB" or not picture.icc]
    chunks += [(b"tEXt", PNG_KEYWORD + picture.record.encode())] if picture.record else []
    texts = {key: text.encode() for key, text in png_texts(picture.exif).items()} | {"XML:com.adobe.xmp": picture.xmp}
    # After its key, an iTXt chunk has fields for compression, a language and a translated key.
    return chunks + [(b"iTXt", key.encode() + bytes(5) + text) for key, text in texts.items() if text]


def _write_png(picture: Picture, file: BinaryIO) -> None:
    """Write a PNG. OpenCV encodes the pixels, since Pillow cannot in 16-bit colour. The metadata goes before them."""
    if picture.later_frames:
        return write_animated_png(picture, file)
    height, width, channels = picture.pixels.shape
    pixels = picture.pixels
    if channels == 2:  # OpenCV has no grey with alpha, so pass a type with the same bytes per pixel.
        raw = np.ascontiguousarray(pixels, pixels.dtype.newbyteorder(">"))
        pixels = raw.view(np.uint8) if pixels.itemsize == 2 else raw.view(">u2").astype(np.uint16)
    # With OpenCV's run-length strategy, as small on photographs as zlib's default level and 7 times as fast.
    encoded = _encode(".png", pixels, cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_PAETH)
    header = struct.pack(">2I5B", width, height, 8 * picture.pixels.itemsize, _PNG_TYPES[channels], 0, 0, 0)
    chunks = [(b"IHDR", header), *_png_chunks(picture)]
    if picture.icc:
        chunks.append((b"iCCP", b"ICC Profile\0\0" + zlib.compress(picture.icc)))
    if picture.dpi:
        chunks.append((b"pHYs", struct.pack(">2IB", *(round(dots / 0.0254) for dots in picture.dpi), 1)))  # Per metre.
    if picture.exif:
        chunks.append((b"eXIf", picture.exif.removeprefix(_EXIF_PREFIX)))
    file.write(encoded[:8])
    for name, data in chunks:
        file.write(len(data).to_bytes(4) + name + data + zlib.crc32(name + data).to_bytes(4))
    file.write(encoded[_PNG_HEADER:])


def _write_tiff(picture: Picture, file: BinaryIO) -> None:
    import tifffile  # Neither Pillow nor OpenCV writes 16-bit colour together with a profile.

    pixels, xmp = picture.pixels, [(Base.XMLPacket, "B", len(picture.xmp), picture.xmp)] if picture.xmp else []
    tifffile.imwrite(
        file,
        pixels[..., 0] if pixels.shape[2] == 1 else pixels,
        photometric="rgb" if pixels.shape[2] > 2 else "minisblack",
        planarconfig="contig" if pixels.shape[2] > 1 else None,
        extrasamples=["unassalpha"] if has_alpha(pixels) else None,
        iccprofile=picture.icc,
        resolution=picture.dpi,
        compression="zlib",
        compressionargs={"level": 1},
        predictor=True,
        bigtiff=pixels.nbytes > 2**32 - 2**25,
        metadata=None,
        extratags=[*tiff_texts(picture.exif), *xmp],
        software=picture.record,
    )


def _write_jpeg(picture: Picture, file: BinaryIO) -> None:
    pixels = picture.pixels[..., :-1] if has_alpha(picture.pixels) else picture.pixels
    image = replace(picture, pixels=to_8_bits(pixels)).to_pil()
    image.save(file, "JPEG", quality=JPEG_QUALITY, subsampling="4:4:4", comment=picture.record, **_metadata(image))


def _write_webp(picture: Picture, file: BinaryIO) -> None:
    to_pil = Picture.to_pil if picture.pixels.shape[2] > 2 else _in_srgb  # WebP has no grey.
    image, *later = (to_pil(replace(picture, pixels=frame)) for frame in picture.frames)
    options = _metadata(image) | {"exif": picture.exif.removeprefix(_EXIF_PREFIX)}
    options["xmp"] = with_toolkit(picture.xmp, picture.record)
    if later:
        durations, plays = _durations_for_joining(picture), min(picture.plays, _MAX_WEBP_PLAYS)
        options |= {"save_all": True, "append_images": later, "duration": durations, "loop": plays}
    image.save(file, "WEBP", lossless=True, exact=True, method=0, quality=0, **options)


def _write_bmp(picture: Picture, file: BinaryIO) -> None:
    """Write a BMP. Neither library stores a profile, so convert to sRGB. Only OpenCV writes alpha that viewers show."""
    image = _in_srgb(picture) if picture.icc or picture.pixels.shape[2] == 2 else picture.to_pil()
    if image.mode == "RGBA":
        file.write(_encode(".bmp", np.asarray(image)))
    else:
        image.save(file, "BMP", **_metadata(image))
    file.write(picture.record.encode())  # BMP has no field for it, and readers ignore what follows the pixels.


def _in_srgb(picture: Picture) -> Image.Image:
    image = picture.to_pil()
    converted = to_srgb(image.convert(image.mode.removesuffix("A")))
    if has_alpha(picture.pixels):
        converted.putalpha(image.getchannel("A"))
    converted.info = {key: value for key, value in image.info.items() if key != "icc_profile"}
    return converted


def _metadata(image: Image.Image) -> dict[str, Any]:
    return {str(key): value for key, value in image.info.items()}


def _encode(suffix: str, pixels: np.ndarray, *options: int) -> memoryview:
    if pixels.shape[2] > 2:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGBA2BGRA if has_alpha(pixels) else cv2.COLOR_RGB2BGR)
    done, encoded = cv2.imencode(suffix, pixels, options)
    if not done:
        raise OSError(f"OpenCV could not encode the result as {suffix}")
    return encoded.data


_WRITERS = {"PNG": _write_png, "TIFF": _write_tiff, "JPEG": _write_jpeg, "WEBP": _write_webp, "BMP": _write_bmp}
