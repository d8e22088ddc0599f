"""Choosing the precision to upscale in. docs/performance.md has what bf16 costs."""

import numpy as np
import torch

from mat_arch.archs.mat_arch import MA, MAT
from mat_arch.kernels import Kernels


def fastest_precision(net: MAT, dtype: np.dtype, is_fused: bool) -> str:
    """Return the fastest precision whose error does not show in an output of this `dtype`."""
    # The fused kernels keep sums and the residual stream in fp32. Plain layers would round those too.
    # A GPU's kernels also round the attention, and the cost of that has not been measured.
    if dtype != np.uint8 or net.mean.dtype != torch.float32 or not (net.mean.is_cpu and is_fused):
        return "fp32"
    from mat_arch.kernels.numba import HAS_BF16

    return "bf16" if HAS_BF16 else "fp32"


@torch.no_grad()
def runs_fused(net: MAT) -> bool:
    """Return whether all the network's attention runs on our fused kernels, on the device where it is."""
    layers = [layer for layer in net.modules() if isinstance(layer, MA)]
    ops = net.ops
    return isinstance(ops, Kernels) and bool(layers) and all(ops.fuses_attention(net.mean, ma) for ma in layers)
