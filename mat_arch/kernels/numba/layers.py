"""MAT's layers in terms of the operators. Weights are rearranged with torch, so autograd takes gradients back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mat_arch.kernels.numba import ops
from mat_arch.kernels.numba.dense import NORM, PLAIN, STAR
from mat_arch.kernels.numba.simd import HAS_BF16


def device_refusal(device: torch.device) -> str | None:
    return None if device.type == "cpu" else f"it runs on a CPU, and the input is on {device}"


def refusal(dtype: torch.dtype, head_dim: int, biased: bool) -> str | None:
    return "it computes in float32, and the input is float64" if dtype == torch.float64 else None


def attention(
    qkv: Tensor, biases: Sequence[Tensor], sizes: Sequence[int], dilations: Sequence[int], heads: int, scale: float
) -> Tensor:
    y = ops.attend(qkv.permute(0, 3, 1, 2), _tables(qkv, biases, sizes, heads), dilations, scale)
    return y.permute(0, 2, 3, 1).contiguous().to(qkv.dtype)


def attention_block(x: Tensor, norm: nn.LayerNorm, attn: Any) -> Tensor:
    weight, bias = _after_norm(norm, attn.qkv)
    tables = _tables(x, list(attn.rpb), attn.sizes, attn.heads)
    if torch.is_grad_enabled():
        y = ops.attend(_dense(x, weight, bias, form=NORM, eps=norm.eps), tables, attn.dilations, attn.scale)
    else:
        y = ops.project_and_attend(x, weight, bias, norm.eps, _in_bf16(), tables, attn.dilations, attn.scale)
    return _dense(y, attn.proj.weight[None, :, :, None, None], attn.proj.bias, x)


def star_block(x: Tensor, norm: nn.LayerNorm, ffn: Any) -> Tensor:
    hidden = _dense(x, *_after_norm(norm, ffn.fc1), form=NORM, eps=norm.eps)
    return _dense(hidden, ffn.fc2.weight[None], ffn.fc2.bias, x, form=STAR, groups=list(ffn.dwconv.proj))


def local_block(x: Tensor, lab: Any) -> Tensor:
    widen, _, local, _, gate, narrow = lab.net
    y, _ = ops.gelu_and_means(conv(x, widen, None))
    y, means = ops.gelu_and_means(ops.filter_channels(y, _filters([local]), local.kernel_size[0]))
    _, squeeze, _, excite, _ = gate.attention
    with torch.autocast("cpu", enabled=False):
        gates = F.silu(F.linear(means, squeeze.weight.flatten(1), squeeze.bias))
        gates = F.linear(gates, excite.weight.flatten(1), excite.bias).sigmoid()
    return _dense(y, narrow.weight * gates[:, None, :, None, None], narrow.bias, x)


def conv(x: Tensor, layer: Any, residual: Tensor | None) -> Tensor:
    return _dense(x, layer.weight[None], layer.bias, residual)


def _dense(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None = None,
    form: int = PLAIN,
    eps: float = 0.0,
    groups: Sequence[Any] = (),
) -> Tensor:
    filters = _filters(groups) if groups else bias.new_empty(0)
    sizes, widths = [group.kernel_size[0] for group in groups], [group.groups for group in groups]
    return ops.conv(x, weight, bias, residual, filters, sizes, widths, form, eps, _in_bf16())


def _in_bf16() -> bool:
    return HAS_BF16 and torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16


def _after_norm(norm: nn.LayerNorm, layer: Any) -> tuple[Tensor, Tensor]:
    """A linear layer's weight and bias, with the scale and shift of the LayerNorm before it folded in."""
    weight = layer.weight.flatten(1)
    bias = (weight * norm.bias).sum(1)
    return (weight * norm.weight)[None, :, :, None, None], bias if layer.bias is None else bias + layer.bias


def _filters(groups: Sequence[Any]) -> Tensor:
    return torch.cat([torch.cat([group.weight.flatten(1), group.bias[:, None]], 1).flatten() for group in groups])


def _tables(like: Tensor, biases: Sequence[Tensor], sizes: Sequence[int], heads: int) -> list[Tensor]:
    zeros = (like.new_zeros(heads // len(sizes), 2 * size - 1, 2 * size - 1) for size in sizes)
    return [table.float() for table in (biases if len(biases) else zeros)]
