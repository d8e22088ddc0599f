"""Giving every tile the channel attention of the whole image.

Each LAB scales its channels by their means over its input, so a tile of sky would be scaled unlike the whole image. The
exact means would take another full pass. They are estimated in one small pass over a mosaic of patches instead.
"""

import copy
from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mat_arch.archs.mat_arch import MAT, reflect_pad, without_autocast
from mat_arch.kernels import fusion

PATCH = 8  # For the same area, many small patches estimate the means better than a few large ones.
RIM = 3  # A patch's outer pixels are not averaged, because the convolutions there see the false edge to the next patch.
MAX_MOSAIC_SIDE = 256  # 1024 patches, which are 0.5 % of a 12-megapixel image.


def can_share(net: MAT) -> bool:
    """Return whether `net` runs as MAT does, and has an unedited LAB whose means its tiles can share."""
    runs_as_mat = getattr(type(net), "restore", None) is MAT.restore and fusion.kind(net.body) == "Sequential"
    return runs_as_mat and any(map(_has_published_lab, net.body))


def mosaic(pixels: np.ndarray, tile_shape: tuple[int, int], min_side: int) -> np.ndarray:
    """Return a mosaic of patches from all over (H, W, C) `pixels`, which needs no more memory than a tile.

    Each cell of a grid gives one patch, at a random place so that a regular pattern cannot line up with the grid. The
    places depend only on the sizes, so results repeat, and all frames of an animation are sampled alike.
    """
    counts = [max(min(side, MAX_MOSAIC_SIDE) // PATCH, -(-min_side // PATCH)) for side in tile_shape]
    places = np.indices(counts) + np.random.default_rng(0).random((2, *counts))
    indices = []
    for place, count, length in zip(places, counts, pixels.shape[:2], strict=True):
        padded = reflect_pad(torch.arange(length, device="cpu"), 0, min_side).numpy()  # as the network pads it
        starts = (place / count * (len(padded) - PATCH + 1)).astype(int)
        indices.append(padded[starts[..., None] + np.arange(PATCH)])
    patches = pixels[indices[0][..., :, None], indices[1][..., None, :]]
    return patches.swapaxes(1, 2).reshape(counts[0] * PATCH, counts[1] * PATCH, -1)


def with_fixed_means(net: MAT, run_mosaic: Callable[[MAT], object]) -> MAT:
    """Return a copy of `net` whose LABs use the means that they find while `run_mosaic` runs it on a `mosaic`.

    Each tile must then be run by the same calls as the mosaic was. The copy shares the weights, and `net` is not
    changed, so other threads can go on using it.
    """
    groups, recorders = [], []
    for group in net.body:
        if _has_published_lab(group):
            group = copy.copy(group)
            group.ops = _FixedMeans(group.ops, group.lab)
            recorders.append(group.ops)
        groups.append(group)
    fixed = copy.copy(net)
    fixed._modules = {**net._modules, "body": nn.Sequential(*groups)}  # Assigning `body` would change `net` too.
    run_mosaic(fixed)
    for recorder in recorders:
        recorder.replay = cycle(recorder.recorded)
    return fixed


class _FixedMeans:
    """Stands in for a group's `ops`, and hands the back end a LAB with fixed means in place of `lab`.

    It records one for each pass over the mosaic, and replays them in order, because the means differ between the
    orientations of a self-ensemble, and between the colours that a grey network is given.
    """

    def __init__(self, ops: Any, lab: nn.Module) -> None:
        self.ops, self.lab = ops, lab
        self.recorded: list[nn.Module] = []
        self.replay: Iterator[nn.Module] | None = None

    def chain(self, x: Tensor, layer: nn.Module, residual: Tensor | None = None) -> Tensor:
        if layer is self.lab and self.replay is None:
            layer = _fix_means(layer, x)
            self.recorded.append(layer)
        elif layer is self.lab and self.replay is not None:
            layer = next(self.replay)
        return self.ops.chain(x, layer, residual=residual)


def _fix_means(lab: Any, x: Tensor) -> nn.Module:
    """Return a copy of `lab` that always uses its means over the middles of the patches in the mosaic's features `x`.

    They are folded into the bias of the layer that reads them, so the copy is an ordinary LAB, which back ends fuse.
    """
    with torch.inference_mode(False):  # Its parameters are ordinary tensors, as those of any other layer are.
        fixed = copy.deepcopy(lab)
    squeeze = fixed.net[4].attention[1]
    with without_autocast(x.device):
        features = lab.net[:4](x.to(squeeze.weight.dtype).contiguous(memory_format=torch.channels_last))
        patches = features.unflatten(3, (-1, PATCH)).unflatten(2, (-1, PATCH))
        means = patches[:, :, :, RIM:-RIM, :, RIM:-RIM].mean((0, 2, 3, 4, 5))
        squeeze.bias.copy_(F.linear(means, squeeze.weight.flatten(1), squeeze.bias))
    squeeze.weight.zero_()
    return fixed


def _has_published_lab(group: Any) -> bool:
    return fusion.kind(group) == "RMAG" and fusion.kind(group.lab) == "LAB"
