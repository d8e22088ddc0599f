"""A dataset that makes its LR images from HR ones as it reads them."""

import random
import zlib

import numpy as np
from basicsr.data.transforms import augment

from mat_arch.config.schema import Degradation
from mat_arch.config.validation import Options, validate
from mat_arch.data.degradation import degrade
from mat_arch.data.detail import most_detailed_crop
from mat_arch.data.paired_dataset import MATPairedDataset


class MATDegradedDataset(MATPairedDataset):
    """Degrades the images of `dataroot_gt` as the `degradation` section says, unless `dataroot_lq` is given.

    In training, only Python's `random` decides the patch and its damage, so a seeded run resumes exactly. In
    validation, the damage depends only on the image's name, so scores can be compared between runs.
    """

    def __init__(self, opt: Options) -> None:
        super().__init__(opt)
        self.degradation = validate(Degradation, opt.get("degradation") or {}, "degradation")

    def load_pair(self, index: int) -> tuple[int, np.ndarray, np.ndarray]:
        if self.opt.get("dataroot_lq"):
            return super().load_pair(index)
        opt, name = self.opt, self.images.names[index]
        gt = self.images.read_gt(name)
        if opt["phase"] == "train":
            gt = most_detailed_crop(gt, opt["gt_size"], opt["scale"], opt.get("detail_draws") or 1)
            gt = augment(gt.copy(), opt["use_hflip"], opt["use_rot"])
            seed = random.getrandbits(64)
        else:
            seed = zlib.crc32(name.encode(errors="replace"))
        gt = np.ascontiguousarray(gt)
        return index, gt, degrade(gt, opt["scale"], self.degradation, np.random.default_rng(seed))
