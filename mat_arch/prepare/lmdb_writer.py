"""Writing an LMDB in BasicSR's layout, one source image at a time, so that an interrupted run can resume."""

import io
import os
from collections.abc import Container
from pathlib import Path

import lmdb
from PIL import Image

from mat_arch.errors import InputError
from mat_arch.images.headers import png_shape
from mat_arch.images.lmdb_layout import META_INFO, damaged_lmdb_error, open_lmdb, required_size, source_of
from mat_arch.utils.files import atomic_write

EARLIER_INDEX = "meta_info.earlier.txt"  # The index of a finished set while more is added to it.


class LmdbWriter:
    """Stores crops as `<name>_s001` and so on. The index is written last, so a database without one is unfinished."""

    def __init__(self, root: Path) -> None:
        self.root = root
        root.mkdir(parents=True, exist_ok=True)
        self._environment = open_lmdb(root)
        self.names = {source_of(key.decode()) for key in self._keys()}
        with self._environment.begin() as transaction:
            for key, crop in transaction.cursor():
                try:
                    Image.open(io.BytesIO(crop)).verify()
                except Exception:  # Pillow raises several kinds for a damaged PNG.
                    raise damaged_lmdb_error(root, f"the crop {key.decode()} fails its checksum") from None

    def mark_unfinished(self) -> None:
        """Set the index aside, so that training refuses the set until `finish`."""
        if (self.root / META_INFO).exists():
            (self.root / META_INFO).replace(self.root / EARLIER_INDEX)

    def _keys(self) -> list[bytes]:
        with self._environment.begin() as transaction:
            return list(transaction.cursor().iternext(values=False))

    def add(self, name: str, crops: list[bytes]) -> None:
        """Store all of an image's crops in one transaction."""
        self._commit({f"{name}_s{number:03}".encode(): crop for number, crop in enumerate(crops, 1)})

    def finish(self, names: Container[str]) -> int:
        """Delete leftover crops of images that are not in `names`, write the index, and return the number of crops."""
        self._commit({key: None for key in self._keys() if source_of(key.decode()) not in names})
        # LMDB never writes a page that one transaction both took and freed, so deleting can make a file look truncated.
        data, length = self.root / "data.mdb", required_size(self._environment)
        if data.stat().st_size < length:
            os.truncate(data, length)
        with self._environment.begin(buffers=True) as transaction, atomic_write(self.root / META_INFO) as index:
            for key, crop in transaction.cursor():
                index.write(b"%b.png (%d,%d,%d) 1\n" % (bytes(key), *png_shape(crop)))
        (self.root / EARLIER_INDEX).unlink(missing_ok=True)
        return self._environment.stat()["entries"]

    def close(self) -> None:
        self._environment.close()

    def _commit(self, changes: dict[bytes, bytes | None]) -> None:
        """Apply `changes` in one transaction. A value of None deletes its key."""
        while True:
            try:
                with self._environment.begin(write=True) as transaction:
                    for key, value in changes.items():
                        if value is None:
                            transaction.delete(key)
                        else:
                            transaction.put(key, value)
                return
            except lmdb.MapFullError:  # Grow on demand: some file systems would allocate all of a large map.
                self._environment.set_mapsize(2 * self._environment.info()["map_size"])
            except lmdb.Error as error:
                raise InputError(
                    f"{self.root} cannot be written ({error}). If the disk is full, free some space and run this again."
                ) from None
