"""Scoring one dataset, shared out among the processes."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
import torch.distributed as dist
from basicsr.metrics import calculate_metric
from basicsr.utils import imwrite, tensor2img
from basicsr.utils.dist_util import get_dist_info
from tqdm import tqdm

from mat_arch.errors import InputError
from mat_arch.images.finding import IMAGE_SUFFIXES
from mat_arch.metrics.scores import Scores

_SAMPLE_SIDE = 256  # Of the crop in TensorBoard: whole images would take gigabytes over a run.


def score_dataset(
    dataset: Any,
    restore: Callable[[dict[str, Any]], torch.Tensor],
    metrics: dict[str, dict[str, Any]],
    image_path: Callable[[str], Path] | None,
    interrupted: Callable[[], bool],
) -> tuple[Scores, np.ndarray | None] | None:
    """Every image's scores, and on rank 0 a sample in RGB. None if any process was `interrupted`.

    `restore` gives the network's output for an item of `dataset`, which is saved if there is an `image_path`.
    """
    rank, world_size = get_dist_info()
    scored, sample = {}, None
    indices = range(rank, len(dataset), world_size)
    for index in tqdm(indices, dataset.opt["name"], leave=False, unit="image", disable=True if rank else None):
        if interrupted():
            break
        item = dataset[index]
        name = _image_name(item["lq_path"], dataset.opt.get("dataroot_lq"))
        images = {"img": tensor2img(restore(item))} | ({"img2": tensor2img(item["gt"])} if "gt" in item else {})
        if image_path:
            imwrite(images["img"], str(image_path(name)))
        if index == 0:
            sample = _side_by_side(*images.values())
        scored[index] = name, {key: _score(images, key, metric, item["lq_path"]) for key, metric in metrics.items()}
    if world_size > 1:
        parts: list[Any] = [None] * world_size
        dist.all_gather_object(parts, scored)
        scored = {index: score for part in parts for index, score in part.items()}
    return ([scored[index] for index in sorted(scored)], sample) if len(scored) == len(dataset) else None


def _score(images: dict[str, np.ndarray], key: str, metric: dict[str, Any], path: str) -> float:
    try:
        score = float(calculate_metric(images, {name: value for name, value in metric.items() if name != "better"}))
        if math.isnan(score):
            raise ValueError("too little of it is left within crop_border")
        return score
    except (TypeError, ValueError, AssertionError, cv2.error) as error:
        raise InputError(f"val.metrics.{key} cannot score {path}: {error}. Change the metric or the data.") from None


def _image_name(path: str, root: str | None) -> str:
    """The path below `root`, without the suffix. An LMDB's keys have none, but may have dots."""
    file = Path(path)
    file = file.relative_to(root) if root and file.is_relative_to(root) else Path(file.name)
    return (file.with_suffix("") if file.suffix.lower() in IMAGE_SUFFIXES else file).as_posix()


def _side_by_side(*images: np.ndarray) -> np.ndarray:
    top, left = (max(side - _SAMPLE_SIDE, 0) // 2 for side in images[0].shape[:2])
    crops = [np.atleast_3d(image)[top : top + _SAMPLE_SIDE, left : left + _SAMPLE_SIDE, ::-1] for image in images]
    return np.hstack([crop for crop in crops if crop.shape == crops[0].shape])
