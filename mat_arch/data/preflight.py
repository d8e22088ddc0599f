"""Checks the files of our datasets, before a run creates anything."""

import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from mat_arch.config.schema import OUR_DATASETS
from mat_arch.config.validation import Options
from mat_arch.data.hold_out import HELD_OUT, MIN_SOURCES
from mat_arch.data.pairs import open_images
from mat_arch.errors import InputError
from mat_arch.images.layout import prepare_command
from mat_arch.images.lmdb_layout import META_INFO


def check_datasets(opt: Options) -> list[str]:
    """Raise InputError for data that would fail or mislead later, and return lines for the log.

    This drops absent benchmarks from `opt`, and adds the held-out images as the first validation set.
    """
    datasets = opt["datasets"]
    ours = {key: dataset for key, dataset in datasets.items() if dataset["type"] in OUR_DATASETS}
    benchmarks = [key for key in datasets if key != "train"]
    absent = [key for key in benchmarks if key in ours and not any(root.exists() for root in _roots(ours[key]))]
    skipped = {key: ours.pop(key) for key in absent} if absent != benchmarks else {}
    if missing := [line for key, dataset in ours.items() if (line := _describe_missing(key, dataset))]:
        enough = ["One benchmark is enough: the others are then skipped."] if len(absent) > 1 and not skipped else []
        help_ = "HR_DIR is a folder of the set's HR images. docs/data.md says where to get them."
        raise InputError("\n".join(["data is missing.", *missing, help_, *enough]))

    notes = [f"Skipping {each['name']}: {each['dataroot_gt']} does not exist." for each in skipped.values()]
    opt["datasets"] = {key: dataset for key, dataset in datasets.items() if key not in skipped}
    for key, dataset in ours.items():
        images = open_images(dataset)
        scored = images.held_out if key == "train" else images.names
        with ThreadPoolExecutor() as pool:  # Only the images that are scored are few enough to decode.
            list(pool.map(partial(images.check, decode=True), scored))
        # A resumed run can then tell whether its best score is from the same images.
        dataset["scored_images"] = zlib.crc32(str([(name, images.gt.size(name)) for name in scored]).encode())
        for name in images.names if key == "train" else ():
            images.check(name, decode=False)
        if images.too_small:
            examples = ", ".join(map(images.gt.path, sorted(images.too_small)[:10]))
            notes.append(
                f"Skipping images that are too small for a patch: {len(images.too_small)}, such as {examples}."
            )
        if dataset.get("hold_out") and not images.held_out:
            notes.append(f"{dataset['name']} has fewer than {MIN_SOURCES} images: training on all, with none held out.")
        elif key == "train" and images.held_out:
            opt["datasets"] = {"val_held_out": dataset | {"name": HELD_OUT, "phase": "val"}} | opt["datasets"]
        if (dataset.get("io_backend") or {}).get("type") == "memcached":
            notes.append(f"Reading {dataset['name']} from its files, without memcached.")
    return notes


def _roots(dataset: Options) -> list[Path]:
    return [Path(dataset[key]) for key in ("dataroot_gt", "dataroot_lq") if dataset.get(key)]


def _describe_missing(key: str, dataset: Options) -> str | None:
    """Return which folder of a dataset is missing and how to make it, or None if all are there."""
    for root in (roots := _roots(dataset)):
        if not root.is_dir():
            cause = "is not a folder" if root.exists() else "does not exist"
        elif (root / "data.mdb").exists() and not (root / META_INFO).exists():
            cause = f"is unfinished (it has no {META_INFO})"
        else:
            continue
        if command := prepare_command(roots, dataset["scale"]):
            return f"{dataset['name']}: {root} {cause}. Run\n    {command}"
        job = "train" if dataset["phase"] == "train" else "benchmark"
        return (
            f"{dataset['name']}: {root} {cause}. Correct the paths in datasets.{key}, or point them at the output of\n"
            f"    python -m mat_arch.prepare {job} HR_DIR OUT"
        )
    return None
