"""A folder of images or an LMDB, read through BasicSR's FileClient."""

import os
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any, cast
from weakref import WeakValueDictionary

import lmdb
import numpy as np
from basicsr.utils import FileClient

from mat_arch.errors import InputError
from mat_arch.images import headers
from mat_arch.images.finding import find_images
from mat_arch.images.headers import Size
from mat_arch.images.lmdb_layout import META_INFO, damaged_lmdb_error, open_lmdb, read_index
from mat_arch.images.reading import read_bgr

# lmdb refuses to open a database twice in a process, forked workers included. Readers take no lock, so they can share.
_lmdb_clients: WeakValueDictionary[tuple[int, int], FileClient] = WeakValueDictionary()


class Store(ABC):
    """Images by name. A name is the path below the root, without its suffix."""

    root: Path
    names: list[str]

    @abstractmethod
    def path(self, name: str) -> str:
        """Return what logs and errors call the image."""

    @abstractmethod
    def read(self, name: str) -> bytes:
        """Return the encoded image."""

    @abstractmethod
    def peek_size(self, name: str) -> Size | None:
        """Return the image's height and width, or None if that needs decoding."""

    def size(self, name: str) -> Size:
        """Return the image's height and width, from its header if possible."""
        return self.peek_size(name) or cast(Size, self.image(name).shape[:2])

    def image(self, name: str) -> np.ndarray:
        """Return the decoded image as (H, W, 3) BGR, in 8 or 16 bits."""
        return read_bgr(self.read(name), self.path(name))


class FolderStore(Store):
    def __init__(self, root: Path) -> None:
        self.root = root
        self._client = FileClient("disk")
        self._files: dict[str, str] = {}
        self._sizes: dict[str, Size | None] = {}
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
        return self._client.get(self._files[name])

    def peek_size(self, name: str) -> Size | None:
        if name not in self._sizes:
            with Path(self._files[name]).open("rb") as file:
                self._sizes[name] = headers.peek_size(file)
        return self._sizes[name]


class LmdbStore(Store):
    def __init__(self, root: Path) -> None:
        self.root = root
        self._sizes = read_index(root)
        self.names = sorted(self._sizes)
        self._client  # noqa: B018 (opening checks the database)

    @cached_property
    def _client(self) -> FileClient:
        status = (self.root / "data.mdb").stat()
        client = _lmdb_clients.get((status.st_dev, status.st_ino))
        if client is None:
            with open_lmdb(self.root, readonly=True, lock=False) as environment, environment.begin() as transaction:
                keys = {key.decode("ascii", "replace") for key in transaction.cursor().iternext(values=False)}
            if absent := self._sizes.keys() - keys:
                raise damaged_lmdb_error(self.root, f"{META_INFO} lists {min(absent)}, which it does not hold")
            client = _lmdb_clients[status.st_dev, status.st_ino] = FileClient("lmdb", db_paths=[self.root])
        return client

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the client, so that a spawned worker opens the database for itself."""
        return {key: value for key, value in vars(self).items() if key != "_client"}

    def path(self, name: str) -> str:
        return f"{self.root}{os.sep}{name}.png"

    def read(self, name: str) -> bytes:
        try:
            return self._client.get(name) or b""
        except lmdb.MapResizedError:
            raise InputError(f"{self.root} has grown since it was opened. Let `prepare` end, and run again.") from None
        except lmdb.Error as error:
            raise damaged_lmdb_error(self.root, error) from None

    def peek_size(self, name: str) -> Size | None:
        return self._sizes[name]


def open_store(root: Path) -> Store:
    """Open `root` as an LMDB if it is one, and otherwise as a folder."""
    return LmdbStore(root) if (root / "data.mdb").exists() else FolderStore(root)
