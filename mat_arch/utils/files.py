"""Write files atomically, and keep two commands from writing to one place at once."""

import os
import re
import socket
import stat
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

from mat_arch.errors import InputError

_HOST = f"{zlib.crc32(socket.gethostname().encode()):08x}"
_ABANDONED_AFTER = 3600  # Seconds without a write, after which another machine's temporary file is deleted.


@contextmanager
def atomic_write(path: Path, overwrite: bool = True) -> Iterator[BinaryIO]:
    """Yield a temporary binary file, and rename it to `path` once it is complete and flushed to disk.

    A file that it replaces passes on its permissions. Without `overwrite`, such a file raises FileExistsError instead.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_once(path.parent.absolute())
    partial = path.with_name(f".{_HOST}-{os.getpid()}-{uuid4().hex}.partial")
    try:
        partial.touch(0o600 if path.exists() else 0o666)
        with partial.open("r+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if overwrite:
            _copy_permissions(path, partial)
            partial.replace(path)
        else:
            _rename_without_replacing(partial, path)
    except OSError as error:
        if not error.errno:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None  # Name the file, not the temporary one.
    finally:
        partial.unlink(missing_ok=True)


def _copy_permissions(old: Path, new: Path) -> None:
    with suppress(OSError):  # There is no old file, or the file system has no permissions.
        before, now = old.stat(), new.stat()
        if before.st_gid != now.st_gid:
            with suppress(OSError):
                os.chown(new, -1, before.st_gid)
        same_group = new.stat().st_gid == before.st_gid
        new.chmod(stat.S_IMODE(before.st_mode) & (0o777 if same_group else 0o700))


def _rename_without_replacing(partial: Path, path: Path) -> None:
    try:
        path.hardlink_to(partial)  # Unlike a rename, this fails if the name is taken.
    except OSError:
        if path.exists():
            raise
        partial.replace(path)  # FAT and some network file systems have no hard links.


def remove_abandoned(folder: Path) -> None:
    """Delete the temporary files that killed processes have left in `folder`."""
    import psutil  # Here, because --help should not wait for it.

    for partial in folder.glob(".*.partial"):
        if match := re.fullmatch(r"\.(?:(\w{8})-(\d+)-)?[0-9a-f]{32}\.partial", partial.name):
            with suppress(OSError):
                is_dead = match[1] == _HOST and not psutil.pid_exists(int(match[2]))
                if is_dead or time.time() - partial.stat().st_mtime > _ABANDONED_AFTER:
                    partial.unlink()


_remove_abandoned_once = cache(remove_abandoned)


@contextmanager
def lock_output(path: Path, fix: str) -> Iterator[None]:
    """Keep other commands from writing to the file or folder `path`. If one is at it, raise InputError with `fix`."""
    from filelock import FileLock, Timeout  # Here, because --help should not wait for it.

    beside = path.resolve().parent / f".{path.resolve().name}.lock"
    with ExitStack() as stack:
        for lock in [beside, path / ".lock"] if path.is_dir() else [beside]:
            try:
                stack.enter_context(FileLock(lock, timeout=0))
            except Timeout:
                raise InputError(f"{path} is in use by a running process. {fix}") from None
            except OSError:  # The folder is read-only, or the file system has no locks.
                continue
            if os.name == "posix":  # filelock does this itself on Windows.
                stack.callback(lock.unlink, missing_ok=True)
            break
        yield
