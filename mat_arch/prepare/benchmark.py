"""Making a test set: for each scale, a folder of trimmed HR images and one of LR images with the same names."""

import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from mat_arch.errors import InputError
from mat_arch.images.finding import find_images, require_images
from mat_arch.images.layout import SCALES, benchmark_folders
from mat_arch.images.resize import downscale, mod_crop
from mat_arch.images.writing import encode_png
from mat_arch.prepare.sources import in_parallel, read_source
from mat_arch.utils.files import atomic_write


def prepare_benchmark(source: Path, out: Path, scales: Iterable[int] = SCALES) -> dict[Path, int]:
    """Write a test set and return each folder's image count. New folders appear only once they are complete."""
    # Existing folders of other scales are included, or they could be left with other images of the same names.
    existing = [int(path.name[5:]) for path in out.glob("GTmod*") if path.name[5:].isdecimal() and path != source]
    folders = {scale: benchmark_folders(out, scale) for scale in (*scales, *existing)}
    if min(folders) < 2:
        raise InputError(f"the scale is {min(folders)}. It must be 2 or more.")
    targets = [folder for pair in folders.values() for folder in pair]
    files = _find_sources(source, out, targets)
    staging = out / ".benchmark.partial"  # Otherwise an interrupted run would leave part of a set to be scored.

    def convert(name: str) -> None:
        image = read_source(files[name], max(folders))
        for scale, (gt, lq) in folders.items():
            trimmed = mod_crop(image, scale)
            for folder, version in (gt, trimmed), (lq, downscale(trimmed, scale)):
                if (old := folder / name).exists() and not np.array_equal(read_source(old, 1), version):
                    raise InputError(f"{old} is not from {files[name]}. Delete {out}'s folders, or choose another OUT.")
                with atomic_write(staging / folder.name / name) as file:
                    file.write(encode_png(version))

    shutil.rmtree(staging, ignore_errors=True)  # A run that was killed leaves it behind.
    try:
        for _ in in_parallel(convert, list(files), "Resizing"):
            pass
        for target in targets:
            if target.exists():
                for name in files.keys() - {file.name for file in target.iterdir()}:
                    shutil.move(staging / target.name / name, target / name)
            else:
                (staging / target.name).rename(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return dict.fromkeys(targets, len(files))


def _find_sources(source: Path, out: Path, targets: list[Path]) -> dict[str, Path]:
    """Map output names to HR files. Raise InputError if the run would mix two sets or overwrite the originals."""
    found = require_images(source)
    if source.resolve() == out.resolve():  # Leave out the results of an earlier run.
        found = [file for file in found if not file.parent.name.startswith(("GTmod", "LRbicx"))] or found
    if len(places := sorted({file.parent for file in found})) > 1:
        raise InputError(
            f"{source} has images in several folders, such as {places[0]} and {places[1]}. Give the one with HR images."
        )
    if places[0].resolve() in [target.resolve() for target in targets]:
        raise InputError(f"{places[0]} would be overwritten by the result. Rename it, or choose another OUT.")
    files: dict[str, Path] = {}
    for file in found:
        if (other := files.setdefault(f"{file.stem}.png", file)) != file:
            raise InputError(f"{other} and {file} differ only in their suffix. Remove or rename one.")
    for target in targets:
        if foreign := [file for file in find_images(target) if file.name not in files]:
            raise InputError(f"{foreign[0]} is not from {source}. Delete {target}, or choose another OUT.")
    return files
