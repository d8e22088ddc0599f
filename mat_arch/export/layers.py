"""MAT's two largest layers with their weights rearranged, so that ONNX runtimes need less time and memory."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mat_arch.archs.mat_arch import MAT, Operations, conv, regional_attention
from mat_arch.kernels import fusion
from mat_arch.kernels.published import find_edited_operation


@torch.no_grad()
def rearrange(net: MAT, loop: Any) -> None:
    """Replace the layers of `net` that are as published, and pass `loop` to their attention."""
    for parent in list(net.modules()):
        for name, layer in parent.named_children():
            if fusion.kind(layer) == "MSConvStar":
                setattr(parent, name, SplitStar(layer))
            elif fusion.kind(layer) == "MA" and _has_published_attention(layer):
                setattr(parent, name, SplitAttention(layer, loop))


def _has_published_attention(layer: Any) -> bool:
    is_plain = type(layer.ops) is Operations and not vars(layer.ops)
    windows = fusion.ma_config(layer)[2:5]
    return is_plain and not find_edited_operation(Operations.attention, Operations.chain, False, windows)


class SplitAttention(nn.Module):
    """MA with a linear layer for each q, k and v. No tensor has all of them, and none is copied out of another."""

    def __init__(self, layer: Any, loop: Any) -> None:
        super().__init__()
        self.sizes, self.dilations, self.loop = layer.sizes, layer.dilations, loop
        self.rpb, self.proj = layer.rpb, layer.proj
        self.head_dim = layer.proj.in_features // layer.heads
        bias = torch.zeros(layer.qkv.out_features) if layer.qkv.bias is None else layer.qkv.bias
        weights, biases = (each.chunk(3 * len(self.sizes)) for each in (layer.qkv.weight, bias))
        factors = [layer.scale, 1, 1] * len(self.sizes)
        self.weights = nn.ParameterList(factor * each for factor, each in zip(factors, weights, strict=True))
        self.biases = nn.ParameterList(factor * each for factor, each in zip(factors, biases, strict=True))

    def forward(self, x: Tensor) -> Tensor:
        pixels, shape, results = x.flatten(0, 2), (*x.shape[:3], -1, self.head_dim), []
        for i, size in enumerate(self.sizes):
            q, k, v = (F.linear(pixels, self.weights[j], self.biases[j]).view(shape) for j in range(3 * i, 3 * i + 3))
            bias = self.rpb[i] if self.rpb else None
            results.append(regional_attention(q, k, v, bias, size, self.dilations[i], self.loop))
        return self.proj(torch.cat(results, dim=3).view(pixels.shape)).view(x.shape)


class SplitStar(nn.Module):
    """MSConvStar with one depth-wise convolution for the gate and one for the value, which include the residual.

    ONNX Runtime has a fast depth-wise kernel only for multiples of 4 channels, and MAT-light's groups have 30.
    """

    def __init__(self, layer: Any) -> None:
        super().__init__()
        filters = [each for part in layer.dwconv.proj for each in zip(part.weight, part.bias, strict=True)]
        half = len(filters) // 2
        self.gate, self.value = (
            nn.Sequential(_rows_of(layer.fc1, rows), _residual_filter(filters[rows]))
            for rows in (slice(half), slice(half, None))
        )
        self.fc2 = layer.fc2

    def forward(self, x: Tensor) -> Tensor:
        x = x.permute(0, 3, 1, 2)
        return self.fc2(F.gelu(self.gate(x)) * self.value(x)).permute(0, 2, 3, 1)


def _rows_of(layer: Any, rows: slice) -> nn.Conv2d:
    return _convolution(layer.weight[rows], layer.bias[rows], groups=1)


def _residual_filter(filters: list[tuple[Tensor, Tensor]]) -> nn.Conv2d:
    """Return the depth-wise convolution that adds each channel to its filter's result."""
    size = max(weight.shape[-1] for weight, _ in filters)
    weights = torch.stack([F.pad(weight, [(size - weight.shape[-1]) // 2] * 4) for weight, _ in filters])
    weights[:, :, size // 2, size // 2] += 1
    return _convolution(weights, torch.stack([bias for _, bias in filters]), groups=len(filters))


def _convolution(weight: Tensor, bias: Tensor, groups: int) -> nn.Conv2d:
    layer = conv(weight.shape[1] * groups, len(weight), weight.shape[-1], groups)
    layer.load_state_dict({"weight": weight, "bias": bias})
    return layer
