"""The exponential and GELU on SIMD blocks, accurate to fp32's precision, and LayerNorm on panels."""

from typing import Any

from mat_arch.kernels.numba.launch import step
from mat_arch.kernels.numba.simd import absolute, fraction, full, put, sqrt, times_power_of_two, where
from mat_arch.kernels.numba.tiles import ROWS, channel

LOG2_E = 1.4426950408889634


@step
def exp2(x: Any) -> Any:
    """Return 2^x for x ≤ 0, including −∞. The polynomial is a minimax fit on [0, 1], accurate to 1e-7."""
    f = fraction(x)
    power = 1.0 + f * (0.693151312 + f * (0.240164446 + f * (0.0557999277 + f * (0.00901700996 + f * 0.00186713968))))
    return times_power_of_two(power, x)


@step
def normal_cdf(x: Any) -> Any:
    """Return Φ(x), the standard normal CDF.

    The polynomial is a minimax fit to log₂ Φ(−|x|), with an error of 2e-8 in Φ. It keeps decreasing as |x| grows.
    """
    a = absolute(x)
    high = -0.000191704343 + a * (-0.000161293512 + a * (3.37377506e-05 + a * -2.33494372e-06))
    tail = exp2(-1.0 + a * (-1.15110604 + a * (-0.459198281 + a * (-0.0525336139 + a * (0.00712686621 + a * high)))))
    return where(x < 0.0, tail, 1.0 - tail)


@step
def gelu(x: Any) -> Any:
    return x * normal_cdf(x)


@step
def gelu_and_slope(x: Any) -> tuple[Any, Any]:
    """Return GELU(x) and its derivative."""
    cdf = normal_cdf(x)
    return x * cdf, cdf + x * 0.3989422804014327 * exp2(x * x * (-0.5 * LOG2_E))  # 1 / √2π


@step
def normalize(panel: Any, channels: int, eps: float) -> Any:
    """Apply LayerNorm without weight and bias in place, and return 1 / the standard deviation."""
    mean = variance = full(1, ROWS, 0.0)
    for c in range(channels):
        mean = mean + channel(panel, c)
    mean = mean * (1.0 / channels)
    for c in range(channels):
        deviation = channel(panel, c) - mean
        variance = variance + deviation * deviation
    scale = 1.0 / sqrt(variance * (1.0 / channels) + eps)
    for c in range(channels):
        put(panel, c, (channel(panel, c) - mean) * scale)
    return scale


@step
def normalize_backward(normalized: Any, scale: Any, channels: int, grads: Any) -> None:
    """Convert `grads` in place from the gradients of `normalize`'s output to those of its input."""
    mean = along = full(1, ROWS, 0.0)
    for c in range(channels):
        mean = mean + channel(grads, c)
        along = along + channel(grads, c) * channel(normalized, c)
    mean, along = mean * (1.0 / channels), along * (1.0 / channels)
    for c in range(channels):
        put(grads, c, (channel(grads, c) - mean - channel(normalized, c) * along) * scale)
