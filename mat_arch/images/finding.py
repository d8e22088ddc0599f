"""Finding the image files in a folder."""

import os
from pathlib import Path

from mat_arch.errors import InputError

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp")


def find_images(folder: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> list[Path]:
    """Return the image files in and below `folder`, sorted. Hidden ones, such as macOS's `._a.png`, are left out."""
    found: list[Path] = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(path for path in found if path.suffix.lower() in suffixes)


def require_images(folder: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> list[Path]:
    """Return `find_images(folder)`, and raise InputError if there are none."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give the folder that holds the images, unpacked.")
    if not (files := find_images(folder, suffixes)):
        raise InputError(f"{folder} holds no images ({', '.join(suffixes)}). Check the path.")
    return files
