"""Finding the image files in a folder, and naming those that are left out."""

import os
import sys
from collections import deque
from pathlib import Path

from mat_arch.errors import InputError

WRITABLE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp")
IMAGE_SUFFIXES = (*WRITABLE_SUFFIXES, ".jfif", ".jpe", ".mpo", ".apng", ".gif")
# Images that we cannot read. No command passes over one without saying so.
UNREADABLE_SUFFIXES = (
    *(".heic", ".heif", ".avif", ".jxl", ".jp2", ".exr", ".hdr", ".psd", ".tga", ".dds", ".ico", ".qoi"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".dcm"),
)
_reported: set[str] = set()


def find_files(folder: Path) -> list[Path]:
    """Return the files in and below `folder`, sorted. Hidden ones, such as macOS's `._a.png`, are left out.

    Links are followed, but no folder is entered twice, and neither is one that contains `folder`.
    """
    found: list[Path] = []
    pending = deque([folder] if folder.is_dir() else [])
    visited = set(folder.resolve().parents)
    while pending:
        current = pending.popleft()
        if current.resolve() in visited:
            continue
        visited.add(current.resolve())
        try:
            entries = sorted(os.scandir(current), key=lambda entry: entry.name)
        except OSError as error:
            raise InputError(f"{current} cannot be entered ({error.strerror}). Allow that, or move it away.") from None
        for entry in (entry for entry in entries if not entry.name.startswith(".")):
            path = current / entry.name
            if not entry.is_symlink() and entry.is_dir():
                pending.appendleft(path)  # Before any link, so that a folder is found under its own name.
            elif entry.is_symlink() and path.is_dir():
                pending.append(path)
            else:
                found.append(path)
    return sorted(found)


def find_images(folder: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> list[Path]:
    """Return the files of `find_files` that have one of `suffixes`, and name any other image or broken link."""
    files = find_files(folder)
    others = [path for path in files if path.suffix.lower() not in suffixes]
    report_skipped([path for path in others if path.suffix.lower() in UNREADABLE_SUFFIXES], "in formats we cannot read")
    report_skipped([path for path in others if not path.exists()], "that are broken links")
    return [path for path in files if path.suffix.lower() in suffixes]


def require_images(folder: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> list[Path]:
    """Return `find_images(folder)`, and raise InputError if there are none."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give the folder that holds the images, unpacked.")
    if not (files := find_images(folder, suffixes)):
        raise InputError(f"{folder} holds no images ({', '.join(suffixes)}). Check the path.")
    return files


def report_skipped(files: list[Path], reason: str) -> None:
    """Say once on standard error how many `files` are skipped, and name the first ten."""
    names = ", ".join(map(str, files[:10])) + ", …" * (len(files) > 10)
    if files and (message := f"Skipping files {reason} ({len(files)}): {names}") not in _reported:
        _reported.add(message)
        print(message, file=sys.stderr)
