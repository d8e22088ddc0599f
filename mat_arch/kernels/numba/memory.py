"""Allocates feature maps in the kernels' layout, from a pool of reusable buffers.

Fresh memory costs a page fault for every page, which takes as long as a layer's arithmetic.
"""

import weakref
from collections import Counter
from math import prod
from threading import RLock

import numpy as np
import torch
from torch import Tensor

LINE = 16  # floats in a cache line
LARGE = 1 << 24  # floats; buffers from this size up are not kept from one pass to the next
MARGIN = 3  # rows by which a tile or a 7 × 7 kernel extends past the image
SLACK = 1.5  # the pool holds at most this many times what was ever in use at once


class Pool:
    """Lends buffers. A request for at least `inexact_from` floats may get a part of a larger buffer."""

    def __init__(self, inexact_from: int = LARGE) -> None:
        self.inexact_from, self.lock = inexact_from, RLock()
        self.free: dict[int, list[np.ndarray]] = {}  # by size, least recently released first
        self.in_use: Counter[bool] = Counter()  # floats in use, keyed by whether their buffer is large
        self.peak = 0

    def take(self, size: int, margin: int) -> Tensor:
        """Return `size` uninitialised floats, aligned to a cache line. They are reused once no tensor holds them."""
        with self.lock:
            sizes = list(self.free) if size >= self.inexact_from else [size]
            if fits := [each for each in sizes if each >= size and self.free.get(each)]:
                buffer = self.free[min(fits)].pop()
            else:
                self._evict(size, size >= LARGE)
                buffer = _allocate(size, margin)
            self.in_use[buffer.size >= LARGE] += buffer.size
        view = buffer[:size]
        weakref.finalize(view, self._release, buffer).atexit = False
        return torch.from_numpy(view)

    def drop_large(self) -> None:
        """Give the large buffers that are not in use back to the system."""
        with self.lock:
            self._evict(0, True)

    def _release(self, buffer: np.ndarray) -> None:
        size = buffer.size
        with self.lock:
            self.in_use[size >= LARGE] -= size
            self.free[size] = [*self.free.pop(size, []), buffer]
            if size >= LARGE and not self.in_use[True]:
                self._evict(0, True)

    def _evict(self, needed: int, drop_large: bool) -> None:
        """Drop the least recently released small buffers until `needed` more floats fit the pool's limit."""
        small = self.in_use[False] + (needed if needed < LARGE else 0)
        self.peak = max(self.peak, small)
        room, kept = SLACK * self.peak - small, {}
        for size, buffers in reversed(list(self.free.items())):
            if size >= LARGE and not drop_large:
                kept[size] = buffers
            elif buffers and size < LARGE and size <= room:
                kept[size] = buffers[: int(room // max(size, 1))]
                room -= size * len(kept[size])
        self.free = dict(reversed(kept.items()))


POOL = Pool()  # of feature maps
SCRATCH = Pool(inexact_from=0)


def _allocate(size: int, margin: int) -> np.ndarray:
    """Allocate `size` floats, aligned to a cache line, with `margin` more on each side.

    The margins are written once, because a load whose masked lanes fall on an unmapped page takes hundreds of cycles.
    """
    padded = np.empty(size + 2 * margin + LINE, np.float32)  # NumPy asks for huge pages
    start = margin + (-padded.ctypes.data // padded.itemsize - margin) % LINE
    padded[:start] = padded[start + size :] = 0
    return padded[start : start + size]


def padded_width(width: int) -> int:
    """Round `width` up to an odd number of cache lines, so that consecutive rows use every cache set."""
    return ((width + LINE - 1) // (2 * LINE) * 2 + 1) * LINE


def plane_strides(channels: int, height: int, width: int) -> tuple[int, int, int, int]:
    """Return the strides that store (B, C, H, W) as (B, H, C, W), with padded rows."""
    pitch = padded_width(width)
    return height * channels * pitch, pitch, channels * pitch, 1


def new_planes(like: Tensor, channels: int) -> Tensor:
    """Return an uninitialised feature map with the batch size, height and width of `like`."""
    batch, _, height, width = like.shape
    strides = plane_strides(channels, height, width)
    planes = POOL.take(batch * strides[0], MARGIN * strides[2]).as_strided((batch, channels, height, width), strides)
    return planes.detach()  # autograd refuses in-place changes to an operator's result that is a view


def margined_width(width: int) -> int:
    """Return the width of a feature map whose rows have room for a vector that starts at any of `width` columns."""
    return padded_width(width + LINE - 1)


def new_planes_with_margin(like: Tensor, channels: int) -> Tensor:
    """Return `new_planes`, with zeros after the width of `like`.

    A vector that overhangs either end of a row then reads only zeros, except before the first row of the first channel.
    """
    batch, _, height, width = like.shape
    planes = new_planes(like.new_empty(()).expand(batch, 1, height, margined_width(width)), channels)
    planes[..., width:] = 0
    return planes


def as_planes(x: Tensor) -> Tensor:
    """Return `x` with contiguous rows, which the kernels need, copying it if necessary."""
    return x if x.stride(3) == 1 else new_planes(x, x.shape[1]).copy_(x)


def scratch_space(*shape: int) -> Tensor:
    """Return an uninitialised tensor of shape (threads, *shape)."""
    shape = torch.get_num_threads(), *shape
    return SCRATCH.take(prod(shape), 0).view(shape)


def thread_sums(*shape: int) -> Tensor:
    """Return zeros of shape (threads, *shape), in which each thread accumulates its partial sums."""
    return scratch_space(*shape).zero_()
