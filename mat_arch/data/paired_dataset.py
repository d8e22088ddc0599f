"""The dataset that our commands use in place of BasicSR's PairedImageDataset."""

from typing import Any

import cv2
import numpy as np
import torch
from basicsr.data.paired_image_dataset import PairedImageDataset
from basicsr.data.transforms import augment, paired_random_crop
from basicsr.utils import bgr2ycbcr, img2tensor
from torchvision.transforms.functional import normalize

from mat_arch.config.validation import Options
from mat_arch.data.detail import most_detailed_pair
from mat_arch.data.pairs import open_images
from mat_arch.images.picture import max_value


class MATPairedDataset(PairedImageDataset):
    """Gives PairedImageDataset's samples, for the same options and the same state of Python's `random`.

    It also reads sets as they are published, names a damaged image, and converts only the patch to float.
    """

    def __init__(self, opt: Options) -> None:
        # The base constructor would pair the files too, but in quadratic time, and only if their names are equal.
        self.opt = opt
        self.images: Any = open_images(opt)
        self.paths = [
            dict(zip(("gt_path", "lq_path"), self.images.paths(name), strict=True)) for name in self.images.names
        ]

    def __getitem__(self, index: int) -> dict[str, Any]:
        index, gt, lq = self.load_pair(index)
        return {"lq": self._to_tensor(lq), "gt": self._to_tensor(gt)} | self.paths[index]

    def load_pair(self, index: int) -> tuple[int, np.ndarray, np.ndarray]:
        """Return the index of the pair that was used, and its HR and LR images or patches as BGR, in 8 or 16 bits."""
        opt = self.opt
        training, draws = opt["phase"] == "train", opt.get("detail_draws") or 1
        if training and draws > 1:
            index, gt, lq = most_detailed_pair(self.images, index, draws)
        else:
            gt, lq = self.images.read_pair(self.images.names[index])
        if training:
            gt, lq = paired_random_crop(gt, lq, opt["gt_size"], opt["scale"])  # This leaves a patch as it is.
            gt, lq = augment([gt, lq], opt["use_hflip"], opt["use_rot"])
        return index, gt, lq

    def _to_tensor(self, image: np.ndarray) -> torch.Tensor:
        image = image.astype(np.float32) / max_value(image)
        if self.opt.get("color") == "grey":  # Unlike BasicSR's Y, this keeps black at 0 and white at 1.
            image = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)[..., None]
        if self.opt.get("color") == "y":
            image = bgr2ycbcr(image, y_only=True)[..., None]
        tensor = img2tensor(image)
        mean, std = self.opt.get("mean"), self.opt.get("std")
        return normalize(tensor, mean or 0.0, std or 1.0, inplace=True) if mean or std else tensor
