"""Dataset images as BasicSR sees them: through OpenCV, 8 bits deep, BGR, without alpha."""

import os
import struct
from typing import BinaryIO

import cv2
import numpy as np
from PIL import Image

from mat_arch.errors import InputError

Size = tuple[int, int]  # height, width

_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_ENDINGS = {"PNG": b"IEND\xaeB`\x82", "JPEG": b"\xff\xd9"}


def decode(content: bytes, name: object, keep_grey: bool = False) -> np.ndarray:
    """(H, W, 3) uint8, or (H, W) for a grey image with `keep_grey`. An error calls the image `name`."""
    try:
        image = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_ANYCOLOR if keep_grey else cv2.IMREAD_COLOR)
    except cv2.error:
        image = None
    if image is None:
        raise InputError(f"{name} is damaged or is not an image. Replace or remove it.")
    return image


def encode(image: np.ndarray) -> bytes:
    """A PNG. Naming a compression level would turn off OpenCV's fast filter and strategy."""
    return cv2.imencode(".png", image)[1].tobytes()


def png_shape(head: bytes) -> tuple[int, int, int]:
    """Height, width and channels (1 or 3) from the first 26 bytes of a PNG."""
    width, height, _, colour_type = struct.unpack_from(">IIBB", head, len(_PNG_START))
    return height, width, 3 if colour_type & 2 else 1


def peek_size(file: BinaryIO) -> Size | None:
    """The size in an image's header, without decoding it. None if the file looks cut short or foreign."""
    try:
        head = file.read(26)
        if head.startswith(_PNG_START):  # Pillow takes several times as long, and a set has 65,000 of these.
            kind, size = "PNG", png_shape(head)[:2]
        else:
            with Image.open(file) as image:
                kind, size = str(image.format), (image.height, image.width)
        ending = _ENDINGS.get(kind, b"")
        file.seek(-len(ending), os.SEEK_END)
        return size if file.read() == ending else None
    except (OSError, ValueError, struct.error, Image.DecompressionBombError):
        return None
