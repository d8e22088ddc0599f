"""The CPU back end, which runs MAT's layers on Numba kernels. `docs/architecture.md` explains their design."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mat_arch.kernels.fusion import position_biases
from mat_arch.kernels.numba import ops
from mat_arch.kernels.numba.memory import POOL as POOL
from mat_arch.kernels.numba.simd import HAS_BF16 as HAS_BF16


def check_device(device: torch.device) -> str | None:
    """Return why this back end cannot run on `device`, or None if it can."""
    return None if device.type == "cpu" else f"it runs on a CPU, and the input is on {device}"


def check_input(dtype: torch.dtype, head_dim: int, biased: bool) -> str | None:
    """Return why this back end cannot take such an input, or None if it can."""
    return "it computes in float32, and the input is float64" if dtype == torch.float64 else None


def attention(
    qkv: Tensor, biases: Sequence[Tensor], sizes: Sequence[int], dilations: Sequence[int], heads: int, scale: float
) -> Tensor:
    """Compute the arch file's `multi_range_attention`."""
    tables = _bias_tables(qkv, biases, sizes, heads)
    y = _apply(ops.attention, qkv.permute(0, 3, 1, 2), tables, dilations=dilations, scale=scale)
    return y.permute(0, 2, 3, 1).contiguous()


def attention_block(x: Tensor, norm: nn.LayerNorm, attn: Any) -> Tensor:
    """Return x + attn(norm(x))."""
    parameters = [
        *_parameters(norm, attn.qkv, attn.proj),
        *_bias_tables(x, position_biases(attn), attn.sizes, attn.heads),
    ]
    return _apply(ops.attention_block, x, parameters, dilations=attn.dilations, scale=attn.scale, eps=norm.eps)


def star_block(x: Tensor, norm: nn.LayerNorm, ffn: Any) -> Tensor:
    """Return x + ffn(norm(x))."""
    filters = _parameters(*ffn.dwconv.proj)
    return _apply(
        ops.star_block, x, [*_parameters(norm, ffn.fc1, ffn.fc2), *filters[::2], *filters[1::2]], eps=norm.eps
    )


def filter_block(x: Tensor, norm: nn.LayerNorm, ffn: Any) -> Tensor:
    """Return ffn.dwconv(ffn.fc1(norm(x)))."""
    filters = _parameters(*ffn.dwconv.proj)
    return _apply(ops.filter_block, x, [*_parameters(norm, ffn.fc1), *filters[::2], *filters[1::2]], eps=norm.eps)


def local_block(x: Tensor, lab: Any) -> Tensor:
    """Return lab(x)."""
    widen, _, local, _, gate, narrow = lab.net
    _, squeeze, _, excite, _ = gate.attention
    return _apply(ops.local_block, x, _parameters(widen, local, squeeze, excite, narrow))


def conv(x: Tensor, layer: nn.Conv2d, residual: Tensor | None) -> Tensor:
    """Return layer(x), plus `residual` if there is one."""
    return _apply(ops.conv, x, _parameters(layer), None if residual is None else residual.float())


def _apply(
    operator: Any,
    x: Tensor,
    parameters: list[Tensor],
    residual: Tensor | None = None,
    dilations: Sequence[int] = (1,),
    scale: float = 1.0,
    eps: float = 0.0,
) -> Tensor:
    """Call `operator` on fp32 tensors, and return its output in the dtype of `x`."""
    parameters = [parameter.float() for parameter in parameters]
    bf16 = HAS_BF16 and torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    inputs = [x, *parameters] if residual is None else [x, residual, *parameters]
    keep = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    return operator(x.float(), parameters, residual, dilations, scale, eps, bf16, keep)[0].to(x.dtype)


def _parameters(*layers: Any) -> list[Tensor]:
    """Return the weight and bias of each layer, with zeros for a missing bias."""
    parameters = []
    for layer in layers:
        weight, bias = layer.weight, layer.bias
        parameters += [weight, weight.new_zeros(len(weight)) if bias is None else bias]
    return parameters


def _bias_tables(like: Tensor, biases: Sequence[Tensor], sizes: Sequence[int], heads: int) -> list[Tensor]:
    """Return the position biases after checking their shapes, or tables of zeros if there are none."""
    shapes = [(heads // len(sizes), 2 * size - 1, 2 * size - 1) for size in sizes]
    if len(biases) and [tuple(table.shape) for table in biases] != shapes:
        raise ValueError(f"the position biases do not have the shapes {shapes} that window sizes {sizes} need")
    return list(biases) or [like.new_zeros(shape) for shape in shapes]
