"""Where one side of a dataset lives: a folder of images or an LMDB in BasicSR's layout."""

import os
import re
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any, cast
from weakref import WeakValueDictionary

import lmdb
import numpy as np

from mat_arch.data.codec import Size, decode, peek_size
from mat_arch.errors import InputError
from mat_arch.files import find_images

INDEX = "meta_info.txt"
_INDEX_LINE = re.compile(r"(.+)\.\w+\s+\((\d+),\s*(\d+)[\d,\s]*\).*")

# lmdb refuses to open a database twice in a process, forked workers included. Readers take no lock, so they can share.
_environments: WeakValueDictionary[tuple[int, int], lmdb.Environment] = WeakValueDictionary()


class Store(ABC):
    """Images by name. A name is the path below the root, without its suffix."""

    root: Path
    names: list[str]

    @abstractmethod
    def path(self, name: str) -> str:
        """What logs and errors call the image."""

    @abstractmethod
    def read(self, name: str) -> bytes:
        """The encoded image."""

    @abstractmethod
    def peek(self, name: str) -> Size | None:
        """The image's size, if it can be told without decoding."""

    def size(self, name: str) -> Size:
        """Return the image's height and width, from its header if possible."""
        return self.peek(name) or cast(Size, self.image(name).shape[:2])

    def image(self, name: str) -> np.ndarray:
        """(H, W, 3) uint8, BGR."""
        return decode(self.read(name), self.path(name))


class FolderStore(Store):
    def __init__(self, root: Path) -> None:
        self.root = root
        self._files: dict[str, str] = {}
        depth = len(root.parts)
        for file in find_images(root):
            name = "/".join((*file.parts[depth:-1], file.stem))
            if name in self._files:
                raise InputError(f"{self._files[name]} and {file} differ only in their suffix. Remove or rename one.")
            self._files[name] = os.fspath(file)
        self.names = list(self._files)

    def path(self, name: str) -> str:
        return self._files[name]

    def read(self, name: str) -> bytes:
        return Path(self._files[name]).read_bytes()

    def peek(self, name: str) -> Size | None:
        with Path(self._files[name]).open("rb") as file:
            return peek_size(file)


class LmdbStore(Store):
    def __init__(self, root: Path) -> None:
        self.root = root
        self._sizes = read_index(root)
        self.names = sorted(self._sizes)
        with self._environment.begin() as transaction:
            keys = set(transaction.cursor().iternext(values=False))
        for name in self.names:
            if name.encode() not in keys:
                raise damaged_lmdb(root, f"{INDEX} lists {name}, which it does not hold")

    @cached_property
    def _environment(self) -> lmdb.Environment:
        status = (self.root / "data.mdb").stat()
        identity = status.st_dev, status.st_ino
        environment = _environments.get(identity)
        if environment is None:
            environment = _environments[identity] = open_lmdb(self.root, readonly=True, lock=False, readahead=False)
        return environment

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker opens the database for itself."""
        return {key: value for key, value in vars(self).items() if key != "_environment"}

    def path(self, name: str) -> str:
        return f"{self.root}{os.sep}{name}.png"

    def read(self, name: str) -> bytes:
        try:
            with self._environment.begin() as transaction:
                return transaction.get(name.encode(), b"")
        except lmdb.MapResizedError:
            raise InputError(f"{self.root} has grown since it was opened. Let `prepare` end, and run again.") from None
        except lmdb.Error as error:
            raise damaged_lmdb(self.root, error) from None

    def peek(self, name: str) -> Size | None:
        return self._sizes[name]


def open_store(root: Path) -> Store:
    return LmdbStore(root) if (root / "data.mdb").exists() else FolderStore(root)


def open_lmdb(root: Path, **flags: Any) -> lmdb.Environment:
    """Refuses a database that was copied in part, since reading past its end would kill the process."""
    try:
        environment = lmdb.open(os.fspath(root), **flags)
    except lmdb.InvalidError as error:
        raise damaged_lmdb(root, error) from None
    except lmdb.Error as error:
        raise InputError(f"{root} cannot be opened as an LMDB: {error}") from None
    if (root / "data.mdb").stat().st_size < full_length(environment):
        environment.close()
        raise damaged_lmdb(root, "data.mdb is cut short")
    return environment


def full_length(environment: lmdb.Environment) -> int:
    """The bytes that data.mdb needs for every page, used or free."""
    return (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]


def read_index(root: Path) -> dict[str, Size]:
    """The keys and sizes that an LMDB lists, in lines such as `0001_s001.png (480,480,3) 1`."""
    sizes = {}
    for line in read_lines(root / INDEX):
        if not (match := _INDEX_LINE.fullmatch(line)):
            raise damaged_lmdb(root, f"{INDEX} has the line {line!r}")
        sizes[match[1]] = int(match[2]), int(match[3])
    return sizes


def read_lines(path: Path) -> list[str]:
    return [line.strip() for line in path.read_text("utf-8-sig", "replace").splitlines() if line.strip()]


def damaged_lmdb(root: Path, cause: object) -> InputError:
    return InputError(f"{root} is damaged ({cause}). Copy it again, or delete it and prepare it again.")
