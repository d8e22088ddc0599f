"""The network's layers, computed by the Triton kernels. They take and return (B, C, H, W), stored channels-last.

Under autocast, matrix products use the autocast dtype, and the residual is added in its own dtype.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mat_arch.kernels.fusion import position_biases
from mat_arch.kernels.triton.attention_ops import attention
from mat_arch.kernels.triton.linear import linear
from mat_arch.kernels.triton.star import star


def attention_block(x: Tensor, norm: nn.LayerNorm, attn: Any) -> Tensor:
    """Return x + attn(norm(x))."""
    x, dtype = _to_bhwc(x), _compute_dtype(x)
    y = attention(
        linear(x, attn.qkv, dtype, norm), position_biases(attn), attn.sizes, attn.dilations, attn.heads, attn.scale
    )
    return _to_bchw(linear(y, attn.proj, dtype, residual=x))


def star_block(x: Tensor, norm: nn.LayerNorm, ffn: Any) -> Tensor:
    """Return x + ffn(norm(x))."""
    x, dtype = _to_bhwc(x), _compute_dtype(x)
    hidden, widths = linear(x, ffn.fc1, dtype, norm), ffn.dwconv.widths
    if len(widths) % 2 == 0 and min(widths) == max(widths):
        y = star(hidden, list(ffn.dwconv.proj))
    else:  # the kernel needs each group of gate channels to line up with a group of value channels
        gate, value = _saturate(ffn.dwconv(_to_bchw(hidden)), dtype).chunk(2, dim=1)
        y = _to_bhwc(_saturate(F.gelu(gate) * value, dtype))
    return _to_bchw(linear(y, ffn.fc2, dtype, residual=x))


def local_block(x: Tensor, lab: Any) -> Tensor:
    """Return lab(x). The depth-wise convolution runs on cuDNN."""
    x, dtype = _to_bhwc(x), _compute_dtype(x)
    expand, _, depthwise, _, gate, project = lab.net
    _, squeeze, _, excite, _ = gate.attention
    y = _to_bhwc(F.gelu(conv(_to_bchw(F.gelu(linear(x, expand, dtype))), depthwise)))
    with torch.autocast(x.device.type, enabled=False):
        gates = _linear_fp32(
            F.silu(_linear_fp32(y.mean((1, 2), keepdim=True, dtype=torch.float32), squeeze)), excite
        ).sigmoid()
    return _to_bchw(linear(y * gates.to(dtype), project, dtype, residual=x))


def conv(x: Tensor, layer: nn.Conv2d, residual: Tensor | None = None) -> Tensor:
    """Return layer(x), computed by cuDNN, plus `residual` if there is one."""
    dtype = _compute_dtype(x)
    y = _saturate(layer(_saturate(x, dtype).contiguous(memory_format=torch.channels_last)), dtype)
    return y if residual is None else _saturate(y + residual, residual.dtype)


def _linear_fp32(x: Tensor, layer: Any) -> Tensor:
    return F.linear(x, layer.weight.flatten(1).float(), layer.bias.float())


def _to_bhwc(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()


def _to_bchw(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def _compute_dtype(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def _saturate(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast `x` to `dtype`. For fp16, clamp it to the finite range first, because an infinity would spread as NaN."""
    largest = torch.finfo(dtype).max
    return (x.clamp(-largest, largest) if dtype == torch.float16 else x).to(dtype)
