"""Choosing output paths that mirror the inputs and never collide with each other or with an input."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from mat_arch.errors import InputError
from mat_arch.images.finding import IMAGE_SUFFIXES, WRITABLE_SUFFIXES, find_files, report_skipped, select_images
from mat_arch.images.provenance import digest, read_origin

LOSSLESS_SUFFIXES = (".png", ".webp", ".tif", ".tiff", ".bmp")
SUFFIXES = (*IMAGE_SUFFIXES, ".jxl")  # Phones save JPEG XL too, so it counts as a failure, not as skipped.


class Job(NamedTuple):
    """One input file. `targets` is its output, then any --compare image. `error`, if set, says why it cannot run."""

    source: Path
    targets: tuple[Path, ...]
    error: str | None


def plan_jobs(inputs: Sequence[Path], output: Path, format: str | None = None, compare: bool = False) -> list[Job]:
    """Return a job for every image in `inputs`. The list does not depend on which outputs already exist."""
    inputs = list(dict.fromkeys(inputs))
    if output.suffix.lower() in SUFFIXES and not output.is_dir():
        pairs = [_single_pair(inputs, output, format)]
    else:
        pairs = list(_mirrored_pairs(inputs, output, format))
    folder = next(path for path in pairs[0][1].absolute().parents if path.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):  # Fail before the network has run.
        raise InputError(f"{output}: cannot write there, as {folder} is not a writable folder. Give another -o.")
    protected = {_file_id(source) for source, _ in pairs} - {None}
    source_by_target: dict[Path, Path] = {}
    jobs = []
    for source, target in pairs:
        targets = (target, target.with_name(f"{target.name}.compare.png"))[: 1 + compare]
        error = None if source.exists() else "no such file or folder. Check the path."
        error = "it cannot be entered. Allow that, or move it away." if source.is_dir() else error
        for path in targets:
            if _file_id(path) in protected:
                error = f"its output would overwrite the input {path}. Give another -o."
            elif source_by_target.setdefault(path, source) != source:
                error = f"{source_by_target[path]} is written to {path} too. Rename one of them."
        jobs.append(Job(source, targets, error))
    return jobs


def _single_pair(inputs: list[Path], output: Path, format: str | None) -> tuple[Path, Path]:
    if len(inputs) > 1 or inputs[0].is_dir():
        raise InputError(f"{output} names one image, but the input is a folder or several files. Give -o a folder.")
    if output.suffix.lower() not in WRITABLE_SUFFIXES:
        raise InputError(f"{output}: cannot write this format. Use one of {', '.join(WRITABLE_SUFFIXES)}.")
    if format is not None:
        raise InputError(f"--format is for a folder: the suffix of {output} says its format. Leave one of them out.")
    return inputs[0], output


def _mirrored_pairs(inputs: list[Path], output: Path, format: str | None) -> Iterator[tuple[Path, Path]]:
    if output.exists() and not output.is_dir():
        raise InputError(f"{output} is a file with no image suffix. Give -o a folder, or a name such as big.png.")

    @cache
    def siblings(folder: Path) -> dict[str, list[Path]]:
        found = defaultdict(list)
        for path in folder.iterdir() if os.access(folder, os.R_OK) and folder.is_dir() else ():
            if path.suffix.lower() in SUFFIXES:
                found[_new_name(path, format).casefold()].append(path)
        return found

    for top, relative in zip(inputs, _relative_outputs(inputs), strict=True):
        for source in _images_in(top, output) if top.is_dir() else [top]:
            name = _new_name(source, format)
            # Look for collisions in the file's folder, not in the arguments, so that every run gives the same name.
            if name != source.name and set(siblings(source.parent)[name.casefold()]) - {source}:
                name = source.name + Path(name).suffix
            yield source, (output / relative / source.relative_to(top)).with_name(name)


def _new_name(source: Path, format: str | None) -> str:
    if format is None and source.suffix.lower() in LOSSLESS_SUFFIXES:
        return source.name
    return f"{source.stem}.{format or 'png'}"


def _relative_outputs(inputs: list[Path]) -> list[Path]:
    """Return each input's path in the output folder: its name, with enough parents to tell equal names apart."""
    if len(inputs) == 1 and inputs[0].is_dir():
        return [Path()]
    paths = [Path(os.path.normpath(path.absolute())) for path in inputs]
    parents = defaultdict(list)
    for path in paths:
        parents[path.stem.casefold()].append(path.parent)
    roots = {stem: os.path.commonpath(folders) for stem, folders in parents.items()}
    return [path.relative_to(roots[path.stem.casefold()]) for path in paths]


def _images_in(folder: Path, output: Path) -> list[Path]:
    inside, result = folder.resolve(), output.resolve()
    if inside == result:
        raise InputError(f"{output} is the input folder, so results would be taken for inputs. Give another -o.")
    files = find_files(folder)
    if result.is_relative_to(inside):  # Earlier results are not inputs.
        in_output = {path for path in files if path.parent.resolve().is_relative_to(result)}
        report_skipped(
            sorted(path for path in in_output if not read_origin(path, verify=False)), "in the output folder"
        )
        files = [path for path in files if path not in in_output]
    closed = {path for path in files if os.path.isdir(path)}  # noqa: PTH112 (it never raises)
    found = [*select_images([path for path in files if path not in closed], SUFFIXES), *sorted(closed)]
    if not found:
        raise InputError(f"{folder}: no images in or below it ({', '.join(IMAGE_SUFFIXES)}). Check the path.")
    return _without_results(found)


def _without_results(files: list[Path]) -> list[Path]:
    """Leave out what an earlier run has made from another of `files`."""
    origins = {path: origin for path in files if (origin := read_origin(path, verify=False))}
    sources = {digest(path.read_bytes()) for path in files if origins and path.is_file() and os.access(path, os.R_OK)}
    results = {path for path, origin in origins.items() if origin.source in sources}
    report_skipped(sorted(results), "that were upscaled from other inputs")
    return [path for path in files if path not in results]


def _file_id(path: Path) -> tuple[int, int] | None:
    """Return (device, inode), which is the same through links and on case-insensitive file systems, or None."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
