"""Upscaling an image in overlapping tiles, which are blended so that no seam shows."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from mat_arch.archs.mat_arch import MAT

MIN_TILE = 16
# Neighbours cross-fade over this many input pixels on either side of their border. That hides the small step in tone
# which comes from their different context, and from any layer that averages over a tile and not over the image.
FADE = 16


class Span(NamedTuple):
    """A tile along one axis, in input pixels: the range read, the range used, and the overlap with the next tile."""

    read: slice
    used: slice
    overlap: int


def window_radius(net: MAT) -> int:
    """Return how many pixels the widest attention window extends from its query."""
    sizes, rows = net.config["kernel_sizes"], net.config["dilations"]
    return max(size // 2 * dilation for row in rows for size, dilation in zip(sizes, row, strict=True))


def margin(net: MAT) -> int:
    """Return how many pixels of context a tile reads on each side."""
    return window_radius(net) + FADE


def spans(length: int, tile: int, net: MAT) -> list[Span]:
    """Split an axis into equal tiles of at most `tile` pixels, so that the last is never a sliver.

    Each tile reads enough context that every pixel used, overlaps included, has the same windows as in the full image.
    """
    count = -(-length // tile)
    fade = min(FADE, length // count // 2)
    result = []
    for start, stop in pairwise(length * i // count for i in range(count + 1)):
        before, after = fade * (start > 0), fade * (stop < length)
        first = max(min(start - before - window_radius(net), length - net.min_side), 0)
        last = min(max(stop + after + window_radius(net), first + net.min_side), length)
        result.append(Span(slice(first, last), slice(start - before, stop + after), 2 * after))
    return result


def blend_tiles(
    rows: list[Span],
    columns: list[Span],
    scale: int,
    compute: Callable[[slice, slice], Tensor],
    store: Callable[[int, int, Tensor], None],
) -> None:
    """Upscale each tile to (C, H, W) with `compute`, blend it with its neighbours, and call `store(top, left, block)`.

    Only the strips still to be blended are kept, so there is never a floating-point copy of the whole result.
    """
    above: dict[int, Tensor | None] = {}
    for row in rows:
        left = None
        for index, column in enumerate(columns):
            block = compute(row.read, column.read)[:, _used_in_output(row, scale), _used_in_output(column, scale)]
            block, left = _fade(left, block, column.overlap * scale)
            block, above[index] = _fade(above.get(index), block.mT, row.overlap * scale)
            store(row.used.start * scale, column.used.start * scale, block.mT)
            del block  # before the next tile needs its memory


def _used_in_output(span: Span, scale: int) -> slice:
    return slice((span.used.start - span.read.start) * scale, (span.used.stop - span.read.start) * scale)


def _fade(previous: Tensor | None, block: Tensor, keep: int) -> tuple[Tensor, Tensor]:
    """Fade from `previous` into `block` along the last axis, and split off `keep` pixels for the next tile."""
    if previous is not None:
        width = previous.shape[-1]
        weight = (torch.arange(width, device=block.device) + 0.5) / width
        block[..., :width] = previous.lerp(block[..., :width], weight)
    end = block.shape[-1] - keep
    return block[..., :end], block[..., end:].clone()
