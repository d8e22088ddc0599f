"""The exponential and GELU on SIMD blocks. Their polynomials are minimax fits, in a fine and a rough version."""

from typing import Any

from mat_arch.kernels.numba.launch import step
from mat_arch.kernels.numba.simd import absolute, at_least, fraction, times_power_of_two, where

LOG2_E = 1.4426950408889634


@step
def exp2(x: Any) -> Any:
    """Return 2^x for x ≤ 0, including −∞, with a relative error of 1e-7."""
    f = fraction(x)
    power = 1.0 + f * (0.693151312 + f * (0.240164446 + f * (0.0557999277 + f * (0.00901700996 + f * 0.00186713968))))
    return times_power_of_two(power, x)


@step
def rough_exp2(x: Any) -> Any:
    """Return `exp2` with a relative error of 1e-4, which is far below bf16's rounding."""
    f = fraction(x)
    return times_power_of_two(1.0 + f * (0.69511705 + f * (0.2276438 + f * 0.07706813)), x)


@step
def normal_tail(a: Any) -> Any:
    """Return Φ(−a) for a ≥ 0, where Φ is the standard normal CDF, to within 2e-8. It keeps decreasing as a grows."""
    high = -0.000191704343 + a * (-0.000161293512 + a * (3.37377506e-05 + a * -2.33494372e-06))
    return exp2(-1.0 + a * (-1.15110604 + a * (-0.459198281 + a * (-0.0525336139 + a * (0.00712686621 + a * high)))))


@step
def rough_normal_tail(a: Any) -> Any:
    """Return `normal_tail` to within 3e-4."""
    return rough_exp2(-1.0 + a * (-1.14333256 + a * (-0.48483553 + a * -0.02872461)))


def make_gelu(tail: Any, power: Any) -> tuple[Any, Any]:
    """Return steps for GELU, and for GELU with its derivative, given a version of `normal_tail` and of `exp2`."""

    @step
    def gelu(x: Any) -> Any:
        return at_least(x, 0.0) - absolute(x) * tail(absolute(x))

    @step
    def gelu_and_slope(x: Any) -> tuple[Any, Any]:
        below = tail(absolute(x))
        cdf = where(x < 0.0, below, 1.0 - below)
        return x * cdf, cdf + x * 0.3989422804014327 * power(x * x * (-0.5 * LOG2_E))  # 1 / √2π

    return gelu, gelu_and_slope
