"""Pixels through a function in overlapping tiles, blended so that no seam shows."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from mat_arch.archs.mat_arch import MAT

MIN_TILE = 16
# Neighbours cross-fade over this many input pixels on either side of their border. That hides the small step in tone
# which comes from channel attention averaging over one tile and not over the image.
FADE = 16


class Span(NamedTuple):
    """Along one axis, in input pixels: what a tile sees, what is used of it, and how much of that the next shares."""

    seen: slice
    used: slice
    shared: int


def reach(net: MAT) -> int:
    """How far the widest attention window extends from its query."""
    sizes, rows = net.config["kernel_sizes"], net.config["dilations"]
    return max(size // 2 * dilation for row in rows for size, dilation in zip(sizes, row, strict=True))


def margin(net: MAT) -> int:
    """What a tile sees beyond its own pixels, on each side."""
    return reach(net) + FADE


def spans(length: int, tile: int, net: MAT) -> list[Span]:
    """Equal tiles of at most `tile` pixels, so the last is never a sliver.

    Each sees so far that every pixel used, in a fade too, has the windows that it has in the whole image.
    """
    count = -(-length // tile)
    fade = min(FADE, length // count // 2)
    result = []
    for start, stop in pairwise(length * i // count for i in range(count + 1)):
        before, after = fade * (start > 0), fade * (stop < length)
        first = max(min(start - before - reach(net), length - net.min_side), 0)
        last = min(max(stop + after + reach(net), first + net.min_side), length)
        result.append(Span(slice(first, last), slice(start - before, stop + after), 2 * after))
    return result


def blend_tiles(
    rows: list[Span],
    columns: list[Span],
    scale: int,
    compute: Callable[[slice, slice], Tensor],
    store: Callable[[int, int, Tensor], None],
) -> None:
    """`compute` enlarges a region to (C, H, W), and `store` gets each finished block with its top and left.

    Only the strips still to be faded are kept, so there is never a floating-point copy of the whole result.
    """
    above: dict[int, Tensor | None] = {}
    for row in rows:
        left = None
        for index, column in enumerate(columns):
            block = compute(row.seen, column.seen)[:, _used(row, scale), _used(column, scale)]
            block, left = _fade(left, block, column.shared * scale)
            block, above[index] = _fade(above.get(index), block.mT, row.shared * scale)
            store(row.used.start * scale, column.used.start * scale, block.mT)
            del block  # before the next tile needs its memory


def _used(span: Span, scale: int) -> slice:
    return slice((span.used.start - span.seen.start) * scale, (span.used.stop - span.seen.start) * scale)


def _fade(previous: Tensor | None, block: Tensor, keep: int) -> tuple[Tensor, Tensor]:
    """Fade from `previous` into `block` along the last axis, and split off `keep` pixels for the next tile."""
    if previous is not None:
        width = previous.shape[-1]
        weight = (torch.arange(width, device=block.device) + 0.5) / width
        block[..., :width] = previous.lerp(block[..., :width], weight)
    end = block.shape[-1] - keep
    return block[..., :end], block[..., end:].clone()
