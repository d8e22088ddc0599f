"""Feature maps in the kernels' layout, in memory that is used again.

Fresh memory costs a page fault for every page, which takes as long as a layer's arithmetic.
"""

import weakref
from threading import RLock

import numpy as np
import torch
from torch import Tensor

LINE = 16  # floats in a cache line
LARGE = 1 << 24  # floats; buffers from this size up are not kept from one pass to the next
SLACK = 1.5  # the pool holds at most this many times what was ever in use at once


class Pool:
    def __init__(self) -> None:
        self.lock = RLock()
        self.free: list[np.ndarray] = []  # oldest first
        self.used = self.used_large = self.peak = 0

    def take(self, size: int) -> Tensor:
        """Uninitialised floats that start on a cache line, and come back when no tensor shares them any more."""
        with self.lock:
            fits = [i for i, buffer in enumerate(self.free) if len(buffer) == size + LINE]
            buffer = self.free.pop(fits[-1]) if fits else self._allocate(size + LINE)
            self._count(buffer, +1)
        start = -buffer.ctypes.data // buffer.itemsize % LINE
        lent = buffer[start : start + size]
        weakref.finalize(lent, self._give_back, buffer).atexit = False
        return torch.from_numpy(lent)

    def _allocate(self, size: int) -> np.ndarray:
        self._drop_large()
        if size < LARGE:
            self.peak = max(self.peak, self.used + size)
        while self.free and self.used + size * (size < LARGE) + sum(map(len, self.free)) > SLACK * self.peak:
            del self.free[0]
        return np.empty(size, np.float32)  # NumPy asks for huge pages

    def _give_back(self, buffer: np.ndarray) -> None:
        with self.lock:
            self.free.append(buffer)
            self._count(buffer, -1)
            if len(buffer) >= LARGE and not self.used_large:
                self._drop_large()

    def _count(self, buffer: np.ndarray, sign: int) -> None:
        if len(buffer) < LARGE:
            self.used += sign * len(buffer)
        else:
            self.used_large += sign

    def _drop_large(self) -> None:
        self.free = [buffer for buffer in self.free if len(buffer) < LARGE]


POOL = Pool()


def plane_strides(channels: int, height: int, width: int) -> tuple[int, int, int, int]:
    """(B, C, H, W) is stored as (B, H, C, W), each row an odd number of cache lines so as to use every cache set."""
    pitch = ((width + LINE - 1) // (2 * LINE) * 2 + 1) * LINE
    return height * channels * pitch, pitch, channels * pitch, 1


def new_planes(like: Tensor, channels: int) -> Tensor:
    """An uninitialised feature map with the batch, height and width of `like`."""
    batch, _, height, width = like.shape
    strides = plane_strides(channels, height, width)
    return POOL.take(batch * strides[0]).as_strided((batch, channels, height, width), strides)


def as_planes(x: Tensor) -> Tensor:
    """`x` in a layout that the kernels can read: fp32, with contiguous rows."""
    return x if x.stride(3) == 1 and x.dtype == torch.float32 else new_planes(x, x.shape[1]).copy_(x)


def per_thread(*shape: int) -> Tensor:
    """Zeros of `shape` for each part of a kernel's work: its scratch space, or its share of a sum."""
    return torch.zeros(torch.get_num_threads(), *shape, dtype=torch.float32, device="cpu")
