"""Running the network on an image array: in one pass if memory allows, and otherwise in tiles."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mat_arch.archs.mat_arch import MAT
from mat_arch.errors import InputError, is_out_of_memory
from mat_arch.images.picture import has_alpha, max_value
from mat_arch.upscale import alpha, channel_means, memory, sampling, tiling
from mat_arch.upscale.precision import fastest_precision, runs_fused
from mat_arch.utils.devices import autocast, cuda_math
from mat_arch.utils.parsers import PRECISIONS

USABLE_MEMORY = 0.7  # Fraction of the free memory. The rest is for allocator overhead, and reading and writing files.
LUMA = (0.299, 0.587, 0.114)


@dataclass
class Upscaler:
    """Upscales arrays in tiles of at most `tile` input pixels a side, or as large as the memory allows."""

    net: MAT
    tile: int | None = None
    precision: str | None = None  # By default, the fastest whose error does not show.
    on_message: Callable[[str], object] = lambda message: None  # Receives notices about tiling.
    on_progress: Callable[[float], object] = lambda fraction: None  # Receives the fraction just finished.

    def __post_init__(self) -> None:
        if self.tile is not None and not (isinstance(self.tile, (int, np.integer)) and self.tile >= tiling.MIN_TILE):
            raise InputError(f"tile is {self.tile!r}. Give {tiling.MIN_TILE} or more, or leave it out.")
        if self.precision not in (None, *PRECISIONS):
            raise InputError(f"precision is {self.precision!r}. Give one of {', '.join(PRECISIONS)}, or leave it out.")
        channels = self.net.config["num_in_ch"], self.net.config["num_out_ch"]
        if channels not in ((1, 1), (3, 3)):
            raise InputError("the network takes {} channels and gives {}. Use one for RGB or grey.".format(*channels))

    @cached_property
    def _is_fused(self) -> bool:
        return runs_fused(self.net)

    def __call__(self, pixels: np.ndarray, progress_share: float = 1) -> np.ndarray:
        """Upscale (H, W, C) to (scale × H, scale × W, C) of the same dtype: uint8, uint16, or float32 in [0, 1]."""
        height, width, channels = pixels.shape
        result = np.empty((height * self.net.upscale, width * self.net.upscale, channels), pixels.dtype)
        if not has_alpha(pixels):
            self._upscale_into(pixels, result, progress_share)
            return result
        opacity = np.ascontiguousarray(pixels[..., -1])
        flat = opacity.min() == opacity.max()
        share = progress_share if flat else progress_share / 2
        self._upscale_into(alpha.fill_hidden(pixels[..., :-1], opacity), result[..., :-1], share)
        if flat:
            result[..., -1] = opacity[0, 0]
        else:
            self._upscale_into(pixels[..., -1:], result[..., -1:], share)
            alpha.clamp_to_neighbours(result[..., -1], opacity)
        return result

    def _upscale_into(self, pixels: np.ndarray, result: np.ndarray, progress_share: float) -> None:
        if _is_grey(pixels):  # The network would tint grey that is stored as RGB.
            pixels = pixels[..., :1]
        device = self.net.mean.device
        precision = self.precision or fastest_precision(self.net, result.dtype, self._is_fused)
        with cuda_math(precision) if device.type == "cuda" else nullcontext(), autocast(device, precision):
            self._fill(pixels, result, progress_share)

    def _fill(self, pixels: np.ndarray, result: np.ndarray, progress_share: float) -> None:
        """Fill `result`, halving the tile size whenever memory runs out."""
        tile = min(self.tile or math.inf, self._largest_tile(pixels, result))
        while True:
            try:
                return self._run_tiles(pixels, result, int(tile), progress_share)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if tile // 2 < tiling.MIN_TILE:
                    raise MemoryError from None
            # Retry outside the except block, whose traceback keeps the tensors alive.
            tile //= 2
            torch.cuda.empty_cache()
            self.on_message("out of memory, retrying with smaller tiles")

    def _largest_tile(self, pixels: np.ndarray, result: np.ndarray) -> int:
        """Return the largest tile side that fits in memory, or the image's longer side if the whole image fits."""
        height, width = pixels.shape[:2]
        device = self.net.mean.device
        free = memory.free_memory(device) - (0 if device.type == "cuda" else result.nbytes)  # not resident yet
        area = max(int(free * USABLE_MEMORY), 0) // memory.bytes_per_pixel(self.net, self._is_fused)
        if max(height, self.net.min_side) * max(width, self.net.min_side) <= area:
            return max(height, width)
        return max(math.isqrt(area) - 2 * tiling.margin(self.net), self.net.min_side)

    @torch.inference_mode()
    def _run_tiles(self, pixels: np.ndarray, result: np.ndarray, tile: int, progress_share: float) -> None:
        rows, columns = (tiling.spans(length, tile, self.net) for length in pixels.shape[:2])
        count, peak = len(rows) * len(columns), max_value(pixels)
        if count > 1 and tile != self.tile:
            self.on_message(f"too large for the free memory, so using {len(columns)} × {len(rows)} blended tiles")

        net = self.net
        if count > 1 and channel_means.can_share(net):
            shape = tuple(max(span.read.stop - span.read.start for span in axis) for axis in (rows, columns))
            net = channel_means.with_fixed_means(net, sampling.samples(pixels, shape, net.min_side), _forward)

        def compute(row: slice, column: slice) -> Tensor:
            y = _forward(net, pixels[row, column])
            if not y.sum().isfinite():
                raise InputError(
                    "the network's output is not finite. Use other weights, such as an earlier checkpoint."
                )
            return y

        def store(top: int, left: int, block: Tensor) -> None:
            block = block.clamp_(0, 1) if peak == 1 else block.clamp_(0, 1).mul_(peak).round_()
            planes = block.cpu().expand(result.shape[2], -1, -1).numpy()
            for channel, plane in enumerate(planes):  # NumPy copies fastest one channel at a time.
                result[top : top + plane.shape[0], left : left + plane.shape[1], channel] = plane
            self.on_progress(progress_share / count)

        tiling.blend_tiles(rows, columns, self.net.upscale, compute, store)


def _forward(net: MAT, pixels: np.ndarray) -> Tensor:
    """Upscale grey or RGB (H, W, C) `pixels` to a (C, H, W) tensor, converting if `net` expects the other kind."""
    x = torch.from_numpy(pixels.astype(np.float32, order="C")).to(net.mean.device)
    x = x.div_(max_value(pixels)).permute(2, 0, 1).to(net.mean.dtype)
    if net.config["num_in_ch"] == 1:  # One channel at a time, because fixed channel means hold for a whole batch.
        return torch.cat([net(plane[None, None])[0] for plane in x]).float()
    y = net(x.expand(1, 3, -1, -1))[0].float()
    return y if len(x) == 3 else (y[0] * LUMA[0]).add_(y[1], alpha=LUMA[1]).add_(y[2], alpha=LUMA[2])[None]


def _is_grey(pixels: np.ndarray) -> bool:
    """Return whether all channels are equal. A colour image is recognised at its first row with colour."""
    return all((row == row[:, :1]).all() for row in pixels)
