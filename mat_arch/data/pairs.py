"""Which images a `datasets` entry uses, which LR image belongs to which HR image, and whether their sizes agree."""

import re
from pathlib import Path, PurePosixPath

import numpy as np

from mat_arch.config.validation import Options
from mat_arch.data.hold_out import split_names
from mat_arch.data.stores import Store, open_store
from mat_arch.errors import InputError
from mat_arch.images.headers import Size
from mat_arch.images.lmdb_layout import read_lines
from mat_arch.images.resize import mod_crop


class HRImages:
    """The HR images of a `datasets` entry. Its phase uses `names`, and `held_out` are kept for validation."""

    def __init__(self, opt: Options) -> None:
        self.scale: int = opt["scale"]
        self.patch_size: int = opt["gt_size"] if opt["phase"] == "train" or opt.get("hold_out") else self.scale
        self.gt = open_store(Path(opt["dataroot_gt"]))
        listing = opt.get("meta_info_file")
        self.all_names = _read_listing(Path(listing).expanduser(), self.gt) if listing else self.gt.names
        if not self.all_names:
            raise InputError(f"{listing or self.gt.root} has no images. Correct the path in the option file.")
        self.too_small = self._find_too_small()
        usable = [name for name in self.all_names if name not in self.too_small]
        if not usable:
            raise InputError(
                f"every image in {self.gt.root} has a side of fewer than {self.patch_size} pixels. Lower gt_size, or "
                "add larger images."
            )
        training, self.held_out = split_names(usable, opt.get("hold_out") or 0)
        self.names = self.held_out if opt.get("hold_out") and opt["phase"] != "train" else training

    def _find_too_small(self) -> set[str]:
        """Return the images to leave out because they hold no patch."""
        return {name for name in self.all_names if min(self.gt.size(name)) < self.patch_size}

    def paths(self, name: str) -> tuple[str, str]:
        """Return the paths of the HR and the LR image."""
        return self.gt.path(name), self.gt.path(name)

    def check(self, name: str, decode: bool) -> None:
        """Raise InputError for a bad image. Without `decode`, its header is trusted."""
        if decode:
            self.read_gt(name)

    def read_gt(self, name: str) -> np.ndarray:
        """Return the HR image as (H, W, 3) uint8 BGR, trimmed at the bottom and right to a multiple of the scale."""
        return mod_crop(self.gt.image(name), self.scale)


class Pairs(HRImages):
    """HR images, each with its LR image."""

    def __init__(self, opt: Options) -> None:
        super().__init__(opt)
        self.lq = open_store(Path(opt["dataroot_lq"]))
        self.lq_names = self._match_names(opt.get("filename_tmpl") or "{}")
        if not opt.get("meta_info_file") and (spare := set(self.lq.names).difference(self.lq_names.values())):
            raise InputError(
                f"{self.lq.path(min(spare))} has no HR image in {self.gt.root} ({len(spare)} in all). "
                "Add the HR image or remove the LR one."
            )

    def _find_too_small(self) -> set[str]:
        return set()

    def _match_names(self, template: str) -> dict[str, str]:
        """Map each HR name to its LR name, by `template` or by the endings of DIV2K and the benchmarks."""
        available = set(self.lq.names)
        templates = [template, "{}", *(f"{{}}{mark}{self.scale}" for mark in ("x", "X", "_x", "_LRBI_x"))]
        gt_names: dict[str, str] = {}
        for name in self.all_names:
            folder, slash, stem = name.rpartition("/")
            guesses = (place + each.replace("{}", stem) for place in (folder + slash, "") for each in templates)
            match = next((guess for guess in guesses if guess in available), None)
            if match is None:
                raise InputError(
                    f"{self.gt.path(name)} has no ×{self.scale} LR image in {self.lq.root}. Add it or prepare the set "
                    "again. If LR names have an ending of their own, give it as in `filename_tmpl: '{}_lr'`."
                )
            if gt_names.setdefault(match, name) != name:
                raise InputError(
                    f"{self.lq.path(match)} could belong to {self.gt.path(gt_names[match])} or to "
                    f"{self.gt.path(name)}. Rename one, or give `filename_tmpl`."
                )
        return {name: match for match, name in gt_names.items()}

    def paths(self, name: str) -> tuple[str, str]:
        return self.gt.path(name), self.lq.path(self.lq_names[name])

    def read_pair(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the trimmed HR image and the LR image, as (H, W, 3) uint8 BGR."""
        gt, lq = self.gt.image(name), self.lq.image(self.lq_names[name])
        if problem := self._size_problem(name, gt.shape[:2], lq.shape[:2]):
            raise InputError(problem)
        return mod_crop(gt, self.scale), lq

    def check(self, name: str, decode: bool) -> None:
        gt, lq = self.gt.peek_size(name), self.lq.peek_size(self.lq_names[name])
        if decode or gt is None or lq is None or self._size_problem(name, gt, lq):  # Headers may mislead.
            self.read_pair(name)

    def _size_problem(self, name: str, gt: Size, lq: Size) -> str | None:
        if (gt[0] // self.scale, gt[1] // self.scale) != lq:
            gt_path, lq_path = self.paths(name)
            return (
                f"{gt_path} ({gt[1]} × {gt[0]}) is not {self.scale} times the size of {lq_path} ({lq[1]} × {lq[0]}). "
                f"Point dataroot_lq at the ×{self.scale} images, or correct `scale`."
            )
        if min(gt) < self.patch_size:
            return (
                f"{self.gt.path(name)} ({gt[1]} × {gt[0]}) is smaller than gt_size, {self.patch_size}. "
                "Lower gt_size or leave the image out."
            )
        return None


def open_images(opt: Options) -> HRImages:
    """Return the images of a `datasets` entry, which are pairs if it has `dataroot_lq`."""
    return Pairs(opt) if opt.get("dataroot_lq") else HRImages(opt)


def _read_listing(listing: Path, store: Store) -> list[str]:
    """Return the names in a `meta_info_file`, which has a file name on each line, perhaps followed by a shape."""
    files = (re.sub(r"\s+\(\d+,[\d,\s]*\)[\d\s]*$", "", line).replace("\\", "/") for line in read_lines(listing))
    names = [str(PurePosixPath(file)).rsplit(".", 1)[0] for file in files]
    if absent := set(names).difference(store.names):
        raise InputError(f"{listing} lists {min(absent)}, which is not in {store.root}. Add it or remove the line.")
    return names
