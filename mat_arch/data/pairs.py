"""Which LR image belongs to which HR image, and whether their sizes agree."""

import re
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from mat_arch.data.codec import Size
from mat_arch.data.hold_out import split_names
from mat_arch.data.resize import trim
from mat_arch.data.stores import Store, open_store, read_lines
from mat_arch.errors import InputError


class Pairs:
    """The HR images of one `datasets` entry in sorted order, each with its LR image if the entry has `dataroot_lq`.

    `held_out` lists the images that `hold_out` keeps for validation, and `too_small` those that hold no patch.
    """

    def __init__(self, opt: dict[str, Any]) -> None:
        self.scale: int = opt["scale"]
        self.patch: int = opt["gt_size"] if opt["phase"] == "train" else 1
        self.gt = open_store(Path(opt["dataroot_gt"]))
        self.lq = open_store(Path(opt["dataroot_lq"])) if opt.get("dataroot_lq") else None
        listing = opt.get("meta_info_file")
        gt_names = _listed(Path(listing).expanduser(), self.gt) if listing else self.gt.names
        if not gt_names:
            raise InputError(f"{listing or self.gt.root} has no images. Correct the path in the option file.")
        lq_names = self._partners(self.lq, gt_names, opt.get("filename_tmpl") or "{}") if self.lq else gt_names
        if self.lq and not listing and (spare := set(self.lq.names).difference(lq_names)):
            raise InputError(
                f"{self.lq.path(min(spare))} has no HR image in {self.gt.root} ({len(spare)} in all). "
                "Add the HR image or remove the LR one."
            )
        partners = dict(zip(gt_names, lq_names, strict=True))
        self.held_out: list[str] = []
        if opt.get("hold_out"):
            training, self.held_out = split_names(gt_names, opt["hold_out"])
            gt_names = training if opt["phase"] == "train" else self.held_out
        least = max(self.patch, self.scale)
        self.too_small = set() if self.lq else {name for name in gt_names if min(self.gt.size(name)) < least}
        self.names = [(name, partners[name]) for name in gt_names if name not in self.too_small]
        if self.too_small and not self.names:
            raise InputError(
                f"every image in {self.gt.root} has a side of fewer than {least} pixels. Lower gt_size, or add larger "
                "images."
            )

    def _partners(self, lq: Store, gt_names: list[str], template: str) -> list[str]:
        """Tries `template`, and the endings with which DIV2K and the benchmarks are published."""
        available = set(lq.names)
        templates = [template, "{}", *(f"{{}}{mark}{self.scale}" for mark in ("x", "X", "_x", "_LRBI_x"))]
        partners: list[str] = []
        owners: dict[str, str] = {}
        for name in gt_names:
            folder, slash, stem = name.rpartition("/")
            guesses = (place + each.replace("{}", stem) for place in (folder + slash, "") for each in templates)
            partner = next((guess for guess in guesses if guess in available), None)
            if partner is None:
                raise InputError(
                    f"{self.gt.path(name)} has no ×{self.scale} LR image in {lq.root}. Add it or prepare the set "
                    "again. If LR names have an ending of their own, give it as in `filename_tmpl: '{}_lr'`."
                )
            if owners.setdefault(partner, name) != name:
                raise InputError(
                    f"{lq.path(partner)} could belong to {self.gt.path(owners[partner])} or to "
                    f"{self.gt.path(name)}. Rename one, or give `filename_tmpl`."
                )
            partners.append(partner)
        return partners

    def __len__(self) -> int:
        return len(self.names)

    def paths(self, index: int) -> tuple[str, str]:
        gt, lq = self.names[index]
        return self.gt.path(gt), (self.lq or self.gt).path(lq)

    def gt_image(self, index: int) -> np.ndarray:
        """Return the HR image as (H, W, 3) uint8 BGR, trimmed to a multiple of the scale."""
        return trim(self.gt.image(self.names[index][0]), self.scale)

    def images(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """HR and LR as (H, W, 3) uint8 BGR. HR loses what exceeds a multiple of the scale, at the bottom and right."""
        assert self.lq is not None
        gt_name, lq_name = self.names[index]
        gt, lq = self.gt.image(gt_name), self.lq.image(lq_name)
        if fault := self._fault(index, gt.shape[:2], lq.shape[:2]):
            raise InputError(fault)
        return gt[: lq.shape[0] * self.scale, : lq.shape[1] * self.scale], lq

    def looks_sound(self, index: int) -> bool:
        """Judges by headers alone. Where they raise a doubt, `images` decides."""
        assert self.lq is not None
        gt_name, lq_name = self.names[index]
        gt, lq = self.gt.peek(gt_name), self.lq.peek(lq_name)
        return gt is not None and lq is not None and not self._fault(index, gt, lq)

    def _fault(self, index: int, gt: Size, lq: Size) -> str | None:
        if (gt[0] // self.scale, gt[1] // self.scale) != lq:
            gt_path, lq_path = self.paths(index)
            return (
                f"{gt_path} ({gt[1]} × {gt[0]}) is not {self.scale} times the size of {lq_path} ({lq[1]} × {lq[0]}). "
                f"Point dataroot_lq at the ×{self.scale} images, or correct `scale`."
            )
        if min(gt) < self.patch:
            return (
                f"{self.paths(index)[0]} ({gt[1]} × {gt[0]}) is smaller than gt_size, {self.patch}. "
                "Lower gt_size or leave the image out."
            )
        return None


def _listed(listing: Path, store: Store) -> list[str]:
    """The names in a `meta_info_file`: a file name on each line, perhaps followed by a shape."""
    files = (re.sub(r"\s+\(\d+,[\d,\s]*\)[\d\s]*$", "", line).replace("\\", "/") for line in read_lines(listing))
    names = [str(PurePosixPath(file)).rsplit(".", 1)[0] for file in files]
    if absent := set(names).difference(store.names):
        raise InputError(f"{listing} lists {min(absent)}, which is not in {store.root}. Add it or remove the line.")
    return names
