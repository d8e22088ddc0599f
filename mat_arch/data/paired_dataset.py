"""The dataset that our commands use in place of BasicSR's PairedImageDataset."""

from typing import Any

import numpy as np
import torch
from basicsr.data.transforms import augment, paired_random_crop
from basicsr.utils import bgr2ycbcr, img2tensor
from torch.utils.data import Dataset
from torchvision.transforms.functional import normalize

from mat_arch.data.detail import most_detailed_patch
from mat_arch.data.pairs import Pairs

KEYS = frozenset(
    {"dataroot_gt", "dataroot_lq", "io_backend", "meta_info_file", "filename_tmpl", "phase", "scale"}
    | {"gt_size", "use_hflip", "use_rot", "detail_draws", "hold_out", "color", "mean", "std"}
)


class MATPairedDataset(Dataset):
    """Gives PairedImageDataset's samples for the same options and the same state of Python's `random`.

    It also reads sets as they are published, names a damaged image, and converts only the patch to float.
    """

    def __init__(self, opt: dict[str, Any]) -> None:
        self.opt = opt
        self.pairs = Pairs(opt)

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> dict[str, Any]:
        index, gt, lq = self.load_pair(index)
        gt_path, lq_path = self.pairs.paths(index)
        return {"lq": self._tensor(lq), "gt": self._tensor(gt), "lq_path": lq_path, "gt_path": gt_path}

    def load_pair(self, index: int) -> tuple[int, np.ndarray, np.ndarray]:
        """Return the index of the pair that was used, and its HR and LR images or patches as uint8 BGR."""
        opt = self.opt
        training, draws = opt["phase"] == "train", opt.get("detail_draws") or 1
        if training and draws > 1:
            index, gt, lq = most_detailed_patch(self.pairs, index, draws)
        else:
            gt, lq = self.pairs.images(index)
        if training:
            gt, lq = paired_random_crop(gt, lq, opt["gt_size"], opt["scale"])  # A patch stays whole.
            gt, lq = augment([gt, lq], opt["use_hflip"], opt["use_rot"])
        return index, gt, lq

    def _tensor(self, image: np.ndarray) -> torch.Tensor:
        image = image.astype(np.float32) / 255
        if self.opt.get("color") == "y":
            image = bgr2ycbcr(image, y_only=True)[..., None]
        tensor = img2tensor(image)
        mean, std = self.opt.get("mean"), self.opt.get("std")
        return normalize(tensor, mean or 0.0, std or 1.0, inplace=True) if mean or std else tensor
