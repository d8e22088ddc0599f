"""Finding the image files in a folder, and naming those that are left out."""

import os
import sys
from collections import deque
from pathlib import Path

from mat_arch.errors import InputError

WRITABLE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp")
_HEIF_SUFFIXES = (".heic", ".heif", ".hif", ".avif", ".avifs")
IMAGE_SUFFIXES = (*WRITABLE_SUFFIXES, ".jfif", ".jpe", ".mpo", ".apng", ".gif", *_HEIF_SUFFIXES)
_NOT_IMAGES = (".txt", ".md", ".csv", ".json", ".yml", ".xml", ".xmp", ".db", ".ini")  # Skipped without a word.
_reported: set[str] = set()


def find_files(folder: Path) -> list[Path]:
    """Return the files in and below `folder`, sorted. Hidden ones, such as macOS's `._a.png`, are left out.

    Links are followed, but no folder is entered twice, and neither is one that contains `folder`. A folder
    that cannot be entered is returned among the files.
    """
    found: list[Path] = []
    pending = deque([folder] if folder.is_dir() else [])
    visited = set(folder.resolve().parents)
    while pending:
        current = pending.popleft()
        if current.resolve() in visited:
            report_skipped([current], "that link to a folder already seen")
            continue
        visited.add(current.resolve())
        try:
            entries = sorted(os.scandir(current), key=lambda entry: entry.name)
        except OSError:
            entries = []
            found.append(current)
        for entry in (entry for entry in entries if not entry.name.startswith(".")):
            path = current / entry.name
            if not entry.is_symlink() and entry.is_dir():
                pending.appendleft(path)  # Before any link, so that a folder is found under its own name.
            elif entry.is_symlink() and os.path.isdir(path):  # noqa: PTH112 (it never raises)
                pending.append(path)
            else:
                found.append(path)
    return sorted(found)


def find_images(folder: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> list[Path]:
    """Return the files of `find_files` that have one of `suffixes`, and name whatever else might hold images."""
    return select_images(find_files(folder), suffixes)


def select_images(files: list[Path], suffixes: tuple[str, ...]) -> list[Path]:
    """Return the `files` that have one of `suffixes`. Name the others, and broken links and closed folders."""
    unusable = {path for path in files if not os.path.isfile(path)}  # noqa: PTH113 (it never raises)
    report_skipped(sorted(unusable), "that cannot be opened or entered")
    files = [path for path in files if path not in unusable]
    report_skipped([path for path in files if path.suffix.lower() not in suffixes + _NOT_IMAGES], "of other formats")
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
