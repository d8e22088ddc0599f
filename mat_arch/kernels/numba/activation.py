"""GELU kernels, which also compute the channel means that LAB's channel attention needs."""

from functools import cache

from torch import Tensor

from mat_arch.kernels.numba.launch import Kernel, View, task_range
from mat_arch.kernels.numba.memory import new_planes, thread_sums
from mat_arch.kernels.numba.precision import Precision
from mat_arch.kernels.numba.simd import LANES, at, full, get, lane_numbers, load, put, store


@cache
def kernels(precision: Precision) -> tuple[Kernel, Kernel]:
    """Return the forward and backward kernels."""
    gelu, gelu_and_slope = precision.gelu, precision.gelu_and_slope

    def activate(part: int, parts: int, x: View, y: View, sums: View) -> None:
        """Write GELU(x) to `y`, and add each channel's sum to `sums`."""
        batch, channels, height, width = x.shape
        for row in task_range(batch * height, part, parts):
            b, top = divmod(row, height)
            totals = at(sums, (part, b))
            for c in range(channels):
                total = full(1, 1, 0.0)
                for left in range(0, width, LANES):
                    index, mask = (b, c, top, left), lane_numbers() < float(width - left)
                    result = gelu(load(at(x, index), 1, 1, 0, 0, mask))
                    store(at(y, index), result, 0, 0, mask)
                    total = total + result
                put(totals, c, get(totals, c, 1, 1) + total)

    def activate_backward(part: int, parts: int, dy: View, dsums: View, x: View) -> None:
        """Replace `dy` with the gradient of `x`, given those of GELU's output and of its channel sums."""
        batch, channels, height, width = x.shape
        for row in task_range(batch * height, part, parts):
            b, top = divmod(row, height)
            for c in range(channels):
                for left in range(0, width, LANES):
                    index, mask = (b, c, top, left), lane_numbers() < float(width - left)
                    _, slope = gelu_and_slope(load(at(x, index), 1, 1, 0, 0, mask))
                    grad = load(at(dy, index), 1, 1, 0, 0, mask) + at(dsums, (b, c))[0]
                    store(at(dy, index), grad * slope, 0, 0, mask)

    return Kernel(activate, precision), Kernel(activate_backward, precision)


def forward(x: Tensor, precision: Precision, in_place: bool = False) -> tuple[Tensor, Tensor]:
    """Return GELU(x) and its mean over the pixels, of shape (B, C)."""
    y, sums = x if in_place else new_planes(x, x.shape[1]), thread_sums(*x.shape[:2], LANES)
    kernels(precision)[0](x, y, sums)
    return y, sums.sum((0, 3)) / (x.shape[2] * x.shape[3])


def backward(dy: Tensor, dmeans: Tensor, x: Tensor, precision: Precision) -> Tensor:
    """Replace `dy` with the gradient of `x`, given those of the two outputs of `forward`, and return it."""
    kernels(precision)[1](dy, dmeans / (x.shape[2] * x.shape[3]), x)
    return dy
