"""Attention through NATTEN, which the paper uses. It is an independent check of the window rule.

`auto` never picks this back end. Release 0.17 runs every configuration. Later ones have no position bias, so they run
only `rel_pos_bias: false`.
"""

from collections.abc import Sequence

import natten
import torch
from natten import functional
from torch import Tensor
from torch.nn import functional as F

HAS_BIAS = hasattr(functional, "na2d_qk")


def check_device(device: torch.device) -> str | None:
    """Return why this back end cannot run on `device`, or None if it can."""
    return None if device.type in ("cpu", "cuda") else f"NATTEN does not run on {device}"


def check_input(dtype: torch.dtype, head_dim: int, biased: bool) -> str | None:
    """Return why this back end cannot take such an input, or None if it can."""
    if biased and not HAS_BIAS:
        return f"NATTEN {natten.__version__} has no position bias: install 0.17, or set rel_pos_bias: false"
    return None


def attention(
    qkv: Tensor, biases: Sequence[Tensor], sizes: Sequence[int], dilations: Sequence[int], heads: int, scale: float
) -> Tensor:
    """Compute the arch file's `multi_range_attention`, one window size at a time."""
    results = []
    for i, inputs in enumerate(qkv.unflatten(3, (len(sizes), 3, heads // len(sizes), -1)).unbind(3)):
        if HAS_BIAS:
            results.append(_unfused(inputs, biases[i] if biases else None, sizes[i], dilations[i], scale))
        else:
            results.append(_fused(inputs, sizes[i], dilations[i], scale))
    return torch.cat(results, dim=3).flatten(3)


def _unfused(qkv: Tensor, bias: Tensor | None, size: int, dilation: int, scale: float) -> Tensor:
    """Compute attention with the separate QK and AV operators of NATTEN 0.17, which support a position bias."""
    q, k, v = qkv.permute(3, 0, 4, 1, 2, 5)
    weights = functional.na2d_qk(q * scale, k, size, dilation, rpb=bias).softmax(dim=-1)
    return functional.na2d_av(weights, v, size, dilation).permute(0, 2, 3, 1, 4)


def _fused(qkv: Tensor, size: int, dilation: int, scale: float) -> Tensor:
    """Compute attention with NATTEN's fused operator, with heads zero-padded to a size that all its kernels take."""
    dim = qkv.shape[-1]
    q, k, v = (part.contiguous() for part in F.pad(qkv, (0, max(16, 1 << (dim - 1).bit_length()) - dim)).unbind(3))
    return functional.na2d(q, k, v, kernel_size=size, dilation=dilation, scale=scale)[..., :dim]
