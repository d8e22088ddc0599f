"""Which images a `datasets` entry uses, which LR image belongs to which HR image, and whether their sizes agree."""

import re
from itertools import chain
from pathlib import Path, PurePosixPath

import numpy as np

from mat_arch.config.validation import Options
from mat_arch.data.hold_out import split_names
from mat_arch.data.stores import Store, open_store
from mat_arch.errors import InputError
from mat_arch.images.headers import Size
from mat_arch.images.lmdb_layout import read_lines
from mat_arch.images.resize import mod_crop

_HR_ENDING = re.compile(r"[-_. ](hr|gt|hq)$", re.IGNORECASE)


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
        if opt.get("dataroot_lq") == opt["dataroot_gt"]:  # One folder may hold both a_HR.png and a_LR.png.
            self.all_names = [name for name in self.all_names if _HR_ENDING.search(name)] or self.all_names
        self.too_small = {name for name in self.all_names if min(self.gt.size(name)) < self.patch_size}
        usable = [name for name in self.all_names if name not in self.too_small]
        if not usable:
            height, width = self.gt.size(self.all_names[0])
            raise InputError(
                f"{self.gt.path(self.all_names[0])} ({width} × {height}) is smaller than gt_size, {self.patch_size}, "
                "like every other image. Lower gt_size, or add larger images."
            )
        training, self.held_out = split_names(usable, opt.get("hold_out") or 0)
        self.names = self.held_out if opt.get("hold_out") and opt["phase"] != "train" else training

    def paths(self, name: str) -> tuple[str, str]:
        """Return the paths of the HR and the LR image."""
        return self.gt.path(name), self.gt.path(name)

    def check(self, name: str, decode: bool) -> None:
        """Raise InputError for a bad image. Without `decode`, its header is trusted."""
        if decode:
            self.read_gt(name)

    def read_gt(self, name: str) -> np.ndarray:
        """Return the HR image as (H, W, 3) BGR, trimmed at the bottom and right to a multiple of the scale."""
        return mod_crop(self.gt.image(name), self.scale)


class Pairs(HRImages):
    """HR images, each with its LR image."""

    def __init__(self, opt: Options) -> None:
        super().__init__(opt)
        self.lq = open_store(Path(opt["dataroot_lq"]))
        # In a folder that holds both, an HR image is no LR image. Without endings, each is its own, as at scale 1.
        self._same_files = set(self.all_names) if self.lq.root == self.gt.root else set()
        self.lq_names = self._match_names(opt.get("filename_tmpl") or "{}")
        spare = set(self.lq.names).difference(self.lq_names.values(), self._same_files)
        if spare and not opt.get("meta_info_file"):
            raise InputError(
                f"{self.lq.path(min(spare))} has no HR image in {self.gt.root} ({len(spare)} in all). "
                "Add the HR image or remove the LR one."
            )

    def _match_names(self, template: str) -> dict[str, str]:
        """Map each HR name to its LR name, by `template` or by the endings of DIV2K and the benchmarks."""
        available = set(self.lq.names) - self._same_files or self._same_files
        templates = [template, "{}", *(f"{{}}{mark}{self.scale}" for mark in ("x", "X", "_x", "_LRBI_x"))]
        parts = (name.rpartition("/") for name in sorted(available))
        by_bare_name = {
            folder + slash + _without_role(stem, self.scale): folder + slash + stem for folder, slash, stem in parts
        }
        gt_names: dict[str, str] = {}
        for name in self.all_names:
            folder, slash, stem = name.rpartition("/")
            bare, places = _without_role(stem, self.scale), (folder + slash, "")
            guesses = (
                place + each.replace("{}", base) for base in (stem, bare) for place in places for each in templates
            )
            candidates = chain(guesses, (by_bare_name.get(place + bare, "") for place in places))
            match = next((guess for guess in candidates if guess in available), None)
            if match is None:
                raise InputError(
                    f"{self.gt.path(name)} has no ×{self.scale} LR image in {self.lq.root}. Add it or prepare the set "
                    "again. If LR names have an ending of their own, give it as in `filename_tmpl: '{}_small'`."
                )
            if gt_names.setdefault(match, name) != name:
                raise InputError(
                    f"{self.lq.path(match)} could belong to {self.gt.path(gt_names[match])} or to "
                    f"{self.gt.path(name)}. Rename one, or give `filename_tmpl`."
                )
        return {name: match for match, name in gt_names.items()}

    def paths(self, name: str) -> tuple[str, str]:
        return self.gt.path(name), self.lq.path(self.lq_names[name])

    def read_pair(self, name: str, lq: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the trimmed HR image and the LR image, as (H, W, 3) BGR. `lq` is the latter, if already decoded."""
        gt, lq = self.gt.image(name), self.lq.image(self.lq_names[name]) if lq is None else lq
        if problem := self._size_problem(name, gt.shape[:2], lq.shape[:2]):
            raise InputError(problem)
        return mod_crop(gt, self.scale), lq[: gt.shape[0] // self.scale, : gt.shape[1] // self.scale]

    def check(self, name: str, decode: bool) -> None:
        gt, lq = self.gt.peek_size(name), self.lq.peek_size(self.lq_names[name])
        if decode or gt is None or lq is None or self._size_problem(name, gt, lq):  # Headers may mislead.
            self.read_pair(name)

    def _size_problem(self, name: str, gt: Size, lq: Size) -> str | None:
        if any(
            abs(high - low * self.scale) >= self.scale for high, low in zip(gt, lq, strict=True)
        ):  # Rounded either way.
            gt_path, lq_path = self.paths(name)
            return (
                f"{gt_path} ({gt[1]} × {gt[0]}) is not {self.scale} times the size of {lq_path} ({lq[1]} × {lq[0]}). "
                f"Point dataroot_lq at the ×{self.scale} images, or correct `scale`."
            )
        return None


def _without_role(stem: str, scale: int) -> str:
    """Return a name without the part that says which side of a pair it is, such as `_HR`, `_LRx4` or `LR_`."""
    role = rf"(hr|gt|hq|lr|lq)([-_]?x?{scale})?"
    return re.sub(rf"^{role}[-_. ]|[-_. ]{role}$", "", stem, count=1, flags=re.IGNORECASE)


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
