"""The exponential and GELU on blocks, to fp32's precision."""

from typing import Any

from mat_arch.kernels.numba.launch import step
from mat_arch.kernels.numba.simd import absolute, at_least, low_bits_as_exponent, where

LOG2_E = 1.4426950408889634
# Adding this rounds a float to a whole number, and leaves that plus fp32's exponent bias in the lowest bits.
ROUNDER = 1.5 * 2**23 + 127


@step
def exp2(x: Any) -> Any:
    """2^x for x < 127, and exactly 0 from −127 down. The polynomial is a minimax fit on [−½, ½], good to 1e-7."""
    x = at_least(x, -127.0)
    rounded = x + ROUNDER
    f = x - (rounded - ROUNDER)
    power = 1.0 + f * (0.693146978 + f * (0.24022242 + f * (0.0555073376 + f * (0.00967151798 + f * 0.00132647423))))
    return power * low_bits_as_exponent(rounded)


@step
def normal_cdf(x: Any) -> Any:
    """Φ(x). The polynomial is a minimax fit to log₂ Φ(−|x|) that leaves 2e-8 in Φ, and falls for ever."""
    a = absolute(x)
    high = -0.000191704343 + a * (-0.000161293512 + a * (3.37377506e-05 + a * -2.33494372e-06))
    tail = exp2(-1.0 + a * (-1.15110604 + a * (-0.459198281 + a * (-0.0525336139 + a * (0.00712686621 + a * high)))))
    return where(x < 0.0, tail, 1.0 - tail)


@step
def gelu(x: Any) -> Any:
    return x * normal_cdf(x)


@step
def gelu_and_slope(x: Any) -> tuple[Any, Any]:
    cdf = normal_cdf(x)
    return x * cdf, cdf + x * 0.3989422804014327 * exp2(x * x * (-0.5 * LOG2_E))  # 1 / √2π
