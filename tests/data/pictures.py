"""Small images and datasets for tests."""

import numpy as np
from PIL import Image


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def save(path, image, **settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(path, **settings)
    return path


def load(file):
    with Image.open(file) as image:
        return np.asarray(image)


def entry(gt, lq, phase="train", scale=2, **keys):
    """A `datasets` entry as BasicSR resolves it."""
    return {
        "name": "Pairs",
        "type": "MATPairedDataset",
        "dataroot_gt": str(gt),
        "dataroot_lq": str(lq),
        "io_backend": {"type": "lmdb" if str(gt).endswith(".lmdb") else "disk"},
        "phase": phase,
        "scale": scale,
        "gt_size": 12,
        "use_hflip": True,
        "use_rot": True,
    } | keys
