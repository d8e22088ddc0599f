"""Giving every tile the channel attention of the whole image.

Each LAB scales its channels by their means over its input, so a tile of sky would be scaled unlike the whole image.
The means are measured on samples of the image before the first tile, and then fixed in a copy of the network.
"""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from itertools import cycle
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mat_arch.archs.mat_arch import MAT, without_autocast
from mat_arch.kernels import fusion
from mat_arch.upscale.sampling import Sample


def can_share(net: MAT) -> bool:
    """Return whether `net` runs as MAT does, and has an unedited LAB whose means its tiles can share."""
    runs_as_mat = type(net).restore is MAT.restore and fusion.kind(net.body) == "Sequential"
    return runs_as_mat and any(map(_has_published_lab, net.body))


def with_fixed_means(net: MAT, samples: Iterable[Sample], run: Callable[[MAT, Any], object]) -> MAT:
    """Return a copy of `net` whose LABs use their means over `samples`, which `run(net, pixels)` passes through it.

    `run` may make several passes, for the orientations of a self-ensemble or the colours given to a grey network. Each
    has its own means, which the copy uses in the same order, so tiles must go through `run` too. The copy shares the
    weights, and `net` is not changed, so other threads can go on using it.
    """
    groups: dict[int, Any] = {i: group for i, group in enumerate(net.body) if _has_published_lab(group)}
    measured = [_measure(net, groups, sample, run) for sample in samples]
    body = list(net.body)
    for i, group in groups.items():
        passes = torch.stack([means[i] for means in measured]).mean(0)
        labs = cycle([_fix_means(group.lab, means) for means in passes])
        body[i] = _swap_lab(group, partial(lambda labs, x: next(labs), labs))
    return _with_child(net, "body", nn.Sequential(*body))


def _measure(net: MAT, groups: dict[int, Any], sample: Sample, run: Callable[[MAT, Any], object]) -> dict[int, Tensor]:
    """Return the (passes, C) means over `sample` of the LAB in each of `groups`."""
    found: dict[int, list[Tensor]] = {i: [] for i in groups}

    def record(i: int, x: Tensor) -> nn.Module:
        lab = groups[i].lab
        found[i].append(sample.means(lab.net[:4](x.contiguous(memory_format=torch.channels_last))))
        return _fix_means(lab, found[i][-1])  # The LAB's own means would include the false edges.

    last = max(groups)
    body = list(net.body)[: last + 1]  # Nothing after the last LAB affects the means.
    for i, group in groups.items():
        body[i] = _swap_lab(group, partial(record, i))
    body[last] = _with_child(body[last], "mabs", nn.ModuleList())
    run(_with_child(net, "body", nn.Sequential(*body)), sample.pixels)
    return {i: torch.stack(means) for i, means in found.items()}


def _fix_means(lab: Any, means: Tensor) -> nn.Module:
    """Return a copy of `lab` that uses `means` whatever its input.

    They are folded into the bias of the layer that reads them, so the copy is an ordinary LAB, which back ends fuse.
    """
    with torch.inference_mode(False):  # Its parameters are ordinary tensors, as those of any other layer are.
        fixed = copy.deepcopy(lab)
    squeeze = fixed.net[4].attention[1]
    with without_autocast(means.device):
        squeeze.bias.copy_(F.linear(means.to(squeeze.bias.dtype), squeeze.weight.flatten(1), squeeze.bias))
    squeeze.weight.zero_()
    return fixed


def _swap_lab(group: Any, choose: Callable[[Tensor], nn.Module]) -> nn.Module:
    """Return a copy of `group` that hands its back end `choose(x)` in place of its LAB. A hook would stop fusion."""

    def chain(x: Tensor, layer: nn.Module, residual: Tensor | None = None) -> Tensor:
        return group.ops.chain(x, choose(x) if layer is group.lab else layer, residual=residual)

    swapped = copy.copy(group)
    swapped.ops = SimpleNamespace(chain=chain)
    return swapped


def _with_child(module: Any, name: str, child: nn.Module) -> Any:
    """Return a shallow copy of `module` with another child. Assigning the child would change `module` too."""
    result = copy.copy(module)
    result._modules = {**module._modules, name: child}
    return result


def _has_published_lab(group: Any) -> bool:
    return fusion.kind(group) == "RMAG" and fusion.kind(group.lab) == "LAB"
