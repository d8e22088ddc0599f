"""Reading an image's size from its header, which is far faster than decoding it."""

import os
import struct
from typing import BinaryIO

from PIL import Image

Size = tuple[int, int]  # height, width

_PNG_START, _PNG_END = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"IEND\xaeB`\x82"
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"


def png_shape(head: bytes | memoryview) -> tuple[int, int, int]:
    """Return the height, width and channels (1 or 3) from the first 26 bytes of a PNG."""
    width, height, _, colour_type = struct.unpack_from(">IIBB", head, len(_PNG_START))
    return height, width, 3 if colour_type & 2 else 1


def peek_size(file: BinaryIO) -> Size | None:
    """Return the size in an image's header, or None if only decoding can tell whether the file is complete."""
    try:
        head = file.read(26)
        if head.startswith(_PNG_START):  # Pillow takes several times as long, and a set has 65,000 of these.
            return png_shape(head)[:2] if _ends_with(file, _PNG_END) else None
        with Image.open(file, formats=["JPEG", "BMP", "WEBP"]) as image:  # Opening a WebP checks its length.
            if head.startswith(_JPEG_START) and not _ends_with(file, _JPEG_END):
                return None
            if image.format == "BMP" and file.seek(0, os.SEEK_END) != int.from_bytes(head[2:6], "little"):
                return None
            return image.height, image.width
    except (OSError, ValueError, struct.error, Image.DecompressionBombError):
        return None


def _ends_with(file: BinaryIO, ending: bytes) -> bool:
    file.seek(-len(ending), os.SEEK_END)
    return file.read() == ending
