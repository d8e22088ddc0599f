"""A record inside each result of `upscale`, which shows what it was made from and that it is unchanged.

The record is the text `mat_arch:<source>:<settings>:<content>`, in the format's field for software or comments. Each
part is a hash: of the input file, of the weights and settings, and of the result's own bytes around the last part.
"""

import hashlib
import mmap
import re
import zlib
from pathlib import Path
from typing import BinaryIO, NamedTuple

_DIGITS = 24
_RECORD = re.compile(rb"mat_arch:([0-9a-f]{24}):([0-9a-f]{24}):([0-9a-f]{24})")
PNG_KEYWORD = b"Software\0"


class Origin(NamedTuple):
    """The hashes of a result's input file, and of the weights and settings."""

    source: str
    settings: str

    def record(self) -> str:
        """Return the text to write into the result. `seal` then fills in its last part."""
        return f"mat_arch:{self.source}:{self.settings}:{'0' * _DIGITS}"


def digest(*parts: bytes | memoryview) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    return hasher.hexdigest()[:_DIGITS]


def seal(file: BinaryIO, origin: Origin, is_png: bool) -> None:
    """Write the hash of a finished result into its record."""
    file.seek(0)
    content, blank = file.read(), origin.record().encode()
    end = content.index(blank) + len(blank)
    sealed = blank[:-_DIGITS] + _content_hash(content, end).encode()
    file.seek(end - len(blank))
    file.write(sealed + (zlib.crc32(b"tEXt" + PNG_KEYWORD + sealed).to_bytes(4) if is_png else b""))


def read_origin(path: Path, verify: bool = True) -> Origin | None:
    """Return what the file was made from. None means that it has no record or, with `verify`, that it has changed."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            match = _RECORD.search(content)
            if not match or (verify and _content_hash(content[:], match.end()) != match[3].decode()):
                return None
            return Origin(match[1].decode(), match[2].decode())
    except (OSError, ValueError):  # It cannot be read, or it is empty.
        return None


def _content_hash(content: bytes, end: int) -> str:
    """Hash a file without the last part of the record that ends at `end`, and the PNG checksum that may follow."""
    return digest(memoryview(content)[: end - _DIGITS], memoryview(content)[end + 4 :])
