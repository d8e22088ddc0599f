"""Feature maps in the kernels' layout, in memory that is used again.

Fresh memory costs a page fault for every page, which takes as long as a layer's arithmetic.
"""

import weakref
from collections import Counter
from threading import RLock

import numpy as np
import torch
from torch import Tensor

LINE = 16  # floats in a cache line
LARGE = 1 << 24  # floats; buffers from this size up are not kept from one pass to the next
MARGIN = 3  # rows by which a tile or a 7 × 7 kernel hangs over the image
SLACK = 1.5  # the pool holds at most this many times what was ever in use at once


class Pool:
    def __init__(self) -> None:
        self.lock = RLock()
        self.free: dict[int, list[np.ndarray]] = {}  # by size, the size least recently given back first
        self.lent: Counter[bool] = Counter()  # floats in use, in large buffers and in others
        self.peak = 0

    def take(self, size: int, margin: int) -> Tensor:
        """Uninitialised floats that start on a cache line, and come back when no tensor shares them any more."""
        with self.lock:
            self.lent[size >= LARGE] += size
            if self.free.get(size):
                buffer = self.free[size].pop()
            else:
                self._make_room()
                buffer = _allocate(size, margin)
        view = buffer[:]
        weakref.finalize(view, self._give_back, buffer).atexit = False
        return torch.from_numpy(view)

    def _give_back(self, buffer: np.ndarray) -> None:
        size = buffer.size
        with self.lock:
            self.lent[size >= LARGE] -= size
            self.free[size] = [*self.free.pop(size, []), buffer]
            if size >= LARGE and not self.lent[True]:
                self._make_room()

    def _make_room(self) -> None:
        self.peak = max(self.peak, self.lent[False])
        room, kept = SLACK * self.peak - self.lent[False], {}
        for size, buffers in reversed(list(self.free.items())):
            if buffers and size < LARGE and size <= room:
                kept[size] = buffers[: int(room // max(size, 1))]
                room -= size * len(kept[size])
        self.free = dict(reversed(kept.items()))


POOL = Pool()


def _allocate(size: int, margin: int) -> np.ndarray:
    """The margins are touched, because a load whose masked lanes fall on an absent page takes hundreds of cycles."""
    whole = np.empty(size + 2 * margin + LINE, np.float32)  # NumPy asks for huge pages
    start = margin + (-whole.ctypes.data // whole.itemsize - margin) % LINE
    whole[:start] = whole[start + size :] = 0
    return whole[start : start + size]


def plane_strides(channels: int, height: int, width: int) -> tuple[int, int, int, int]:
    """(B, C, H, W) is stored as (B, H, C, W), each row an odd number of cache lines so as to use every cache set."""
    pitch = ((width + LINE - 1) // (2 * LINE) * 2 + 1) * LINE
    return height * channels * pitch, pitch, channels * pitch, 1


def new_planes(like: Tensor, channels: int) -> Tensor:
    """An uninitialised feature map with the batch, height and width of `like`."""
    batch, _, height, width = like.shape
    strides = plane_strides(channels, height, width)
    planes = POOL.take(batch * strides[0], MARGIN * strides[2]).as_strided((batch, channels, height, width), strides)
    return planes.detach()  # autograd refuses in-place changes to an operator's result that is a view


def as_planes(x: Tensor) -> Tensor:
    """`x` in a layout that the kernels can read: with contiguous rows."""
    return x if x.stride(3) == 1 else new_planes(x, x.shape[1]).copy_(x)


def scratch_space(*shape: int) -> Tensor:
    """Uninitialised floats of `shape` for each part of a kernel's work."""
    return torch.empty(torch.get_num_threads(), *shape, dtype=torch.float32, device="cpu")


def thread_sums(*shape: int) -> Tensor:
    """Zeros of `shape` for each part of a kernel's work, to add its share of a sum to."""
    return scratch_space(*shape).zero_()
