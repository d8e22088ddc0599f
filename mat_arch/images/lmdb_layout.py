"""BasicSR's layout for an LMDB of images: `data.mdb` with a PNG for each key, and an index in `meta_info.txt`."""

import os
import re
from pathlib import Path
from typing import Any

import lmdb

from mat_arch.errors import InputError
from mat_arch.images.headers import Size

META_INFO = "meta_info.txt"
_INDEX_LINE = re.compile(r"(.+)\.\w+\s+\((\d+),\s*(\d+)[\d,\s]*\).*")


def source_of(key: str) -> str:
    """Return the name of the image that the crop `<name>_s001` was cut from. Any other key is its own source."""
    return re.sub(r"_s\d+$", "", key)


def open_lmdb(root: Path, **flags: Any) -> lmdb.Environment:
    """Open an LMDB. Raise InputError if it is truncated, since reading past its end would crash the process."""
    try:
        environment = lmdb.open(os.fspath(root), **flags)
    except lmdb.InvalidError as error:
        raise damaged_lmdb_error(root, error) from None
    except lmdb.Error as error:
        raise InputError(f"{root} cannot be opened as an LMDB: {error}") from None
    if (root / "data.mdb").stat().st_size < required_size(environment):
        environment.close()
        raise damaged_lmdb_error(root, "data.mdb is cut short")
    return environment


def required_size(environment: lmdb.Environment) -> int:
    """Return the size in bytes that data.mdb needs to hold every page, used or free."""
    return (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]


def read_index(root: Path, index: str = META_INFO) -> dict[str, Size]:
    """Return the image size for each key in meta_info.txt, whose lines look like `0001_s001.png (480,480,3) 1`."""
    sizes = {}
    for line in read_lines(root / index):
        if not (match := _INDEX_LINE.fullmatch(line)):
            raise damaged_lmdb_error(root, f"{META_INFO} has the line {line!r}")
        sizes[match[1]] = int(match[2]), int(match[3])
    return sizes


def read_lines(path: Path) -> list[str]:
    return [line.strip() for line in path.read_text("utf-8-sig", "replace").splitlines() if line.strip()]


def damaged_lmdb_error(root: Path, cause: object) -> InputError:
    return InputError(f"{root} is damaged ({cause}). Copy it again, or delete it and prepare it again.")
