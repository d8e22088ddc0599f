"""Decoding HEIC and AVIF, which share the HEIF container.

pillow-heif decodes HEIC. It has no AV1 decoder, but it reads the depth, colour codes and crop of an AVIF, which Pillow
does not report. Pillow decodes an AVIF of 8 bits, and imagecodecs a deeper one.
"""

import io
from dataclasses import replace

import imagecodecs
import numpy as np
import pillow_heif
from PIL import Image

from mat_arch.images import nclx
from mat_arch.images.picture import DEPTH_NOTICE, Picture, from_pil, is_animation, to_16_bits, unpremultiply


def open_heic(content: bytes) -> Image.Image | None:
    """Open the primary image without decoding it, and without registering a plugin. Return None if it is no HEIC."""
    is_heic = pillow_heif.get_file_mimetype(content).startswith(("image/heic", "image/heif"))
    return pillow_heif.HeifImageFile(io.BytesIO(content)) if is_heic else None


def decode_heic(image: Image.Image, content: bytes) -> Picture:
    """Decode the primary image. libheif joins its tiles, and crops and rotates it."""
    file, pixels = _open(content), None
    if (depth := file.info["bit_depth"]) > 8:
        pixels = to_16_bits(np.atleast_3d(np.asarray(file)), depth)
        pixels = unpremultiply(pixels) if file.premultiplied_alpha else pixels
    notice = f"using the primary one of its {len(file)} images" if len(file) > 1 else ""
    return replace(_with_colours(from_pil(image, pixels), file), notice=notice)


def decode_avif(image: Image.Image, content: bytes) -> Picture:
    try:
        file = _open(content)
    except ValueError:
        if not is_animation(image):
            raise
        return from_pil(image)  # It need not have a still image's header.
    depth, pixels, crop = file.info["bit_depth"], None, (0, 0, *image.size)
    if depth > 8 and not is_animation(image):
        pixels = to_16_bits(np.atleast_3d(imagecodecs.avif_decode(content)), depth)
    if sorted(file.size) != sorted(image.size):  # No decoder applies the crop, and no public name tells where it is.
        steps = file[file.primary_index]._c_image.transformations
        _, left, top, right, bottom, width, height = next(step for step in steps if step[0] == "clap")
        crop = left, top, width - right, height - bottom
    picture = _with_colours(from_pil(image, pixels, crop), file)
    return replace(picture, notice=DEPTH_NOTICE) if depth > 8 and pixels is None else picture


def _open(content: bytes) -> pillow_heif.HeifFile:
    return pillow_heif.open_heif(io.BytesIO(content), convert_hdr_to_8bit=False, hdr_to_16bit=False)


def _with_colours(picture: Picture, file: pillow_heif.HeifFile) -> Picture:
    if picture.icc or not (codes := file.info.get("nclx_profile")):
        return picture
    return replace(picture, icc=nclx.icc_profile(codes, picture.pixels.shape[2] < 3), png_colour=nclx.png_chunks(codes))
