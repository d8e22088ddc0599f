"""Replacement layers for the ablations. An option file can name any class that is decorated with `@variant`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mat_arch.archs.mat_arch import MIN_SIDE, conv

Config = dict[str, Any]

VARIANTS: dict[str, dict[str, type[nn.Module]]] = {"attention": {}, "ffn": {}, "lab": {}}
_MASK_VALUE = -1e4  # Added to the logits of padding. It is finite, even in fp16, as a window may be all padding.


def variant[Layer: type[nn.Module]](place: str) -> Callable[[Layer], Layer]:
    """Register a layer class by name as a choice for `MATVariant`'s option `place`: "attention", "ffn" or "lab".

    An `ffn` or `lab` is built as `cls(config)`, and an `attention` as `cls(config, dilations, ops)`. All keep their
    input's shape. A `lab` takes (B, C, H, W) and adds its own residual. The others take (B, H, W, C), after LayerNorm.
    Any further parameter of the constructor becomes a key of `network_g`.
    """

    def register(layer: Layer) -> Layer:
        VARIANTS[place][layer.__name__] = layer
        return layer

    return register


variant("lab")(nn.Identity)


@variant("ffn")
class FFN(nn.Module):
    """The Transformer's feed-forward network: two linear layers with a GELU between them (Figure 4)."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden = int(config["num_feat"] * config["mlp_ratio"])
        self.fc1 = nn.Linear(config["num_feat"], hidden)
        self.fc2 = nn.Linear(hidden, config["num_feat"])

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x)))


@variant("ffn")
class ConvFFN(FFN):
    """SRFormer's FFN, which has a residual 5 × 5 depth-wise convolution between the linear layers (Figure 4)."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        hidden = self.fc1.out_features
        self.dwconv = conv(hidden, hidden, 5, groups=hidden)

    def forward(self, x: Tensor) -> Tensor:
        x = F.gelu(self.fc1(x))
        return self.fc2(x + F.gelu(self.dwconv(x.permute(0, 3, 1, 2))).permute(0, 2, 3, 1))


@variant("attention")
class WindowAttention(nn.Module):
    """Attention within non-overlapping `window_size` × `window_size` windows: SwinIR's WA and ART's dense attention.

    The windows start `shift` pixels before the image, and their pixels are `interval` apart. Padding is masked out.
    """

    def __init__(self, config: Config, dilations: Sequence[int], ops: Any) -> None:
        super().__init__()
        channels = config["num_feat"]
        self.size, self.heads, self.scale = config["window_size"], config["num_head"], config["qk_scale"]
        self.shift, self.interval = 0, 1
        self.qkv = nn.Linear(channels, 3 * channels, bias=config["qkv_bias"])
        table = nn.init.trunc_normal_(torch.empty(self.heads, 2 * self.size - 1, 2 * self.size - 1), std=0.02)
        self.table = nn.Parameter(table) if config["rel_pos_bias"] else None
        self.proj = nn.Linear(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        batch, height, width, channels = x.shape
        size, interval, shift, span = self.size, self.interval, self.shift, self.size * self.interval
        rows, columns = ((length + shift + span - 1) // span for length in (height, width))

        def to_windows(x: Tensor) -> Tensor:
            """Partition (B, H, W, C) into (B, windows, pixels, C)."""
            x = F.pad(x, (0, 0, shift, columns * span - width - shift, shift, rows * span - height - shift))
            x = x.reshape(x.shape[0], rows, size, interval, columns, size, interval, -1)
            return x.permute(0, 1, 3, 4, 6, 2, 5, 7).flatten(5, 6).flatten(1, 4)

        qkv = to_windows(self.qkv(x)).unflatten(3, (3, self.heads, -1))
        q, k, v = qkv.permute(3, 0, 1, 4, 2, 5).flatten(2, 3)
        padding = _MASK_VALUE * (1 - to_windows(q.new_ones(1, height, width, 1)))
        mask = (padding.mT[:, :, None] + self._bias(q)).flatten(1, 2)
        y = F.scaled_dot_product_attention(q, k, v, mask, scale=self.scale)
        y = y.reshape(batch, rows, interval, columns, interval, self.heads, size, size, -1)
        y = y.permute(0, 1, 6, 2, 3, 7, 4, 5, 8).reshape(batch, rows * span, columns * span, channels)
        return self.proj(y[:, shift : shift + height, shift : shift + width])

    def _bias(self, like: Tensor) -> Tensor:
        """Return the relative position bias, broadcastable to (heads, queries, keys)."""
        if self.table is None:
            return like.new_zeros(self.heads, 1, 1)
        position = torch.arange(self.size, device=like.device)
        offset = position - position[:, None] + self.size - 1
        bias = self.table[:, offset[:, None, :, None], offset[None, :, None, :]]
        return bias.reshape(self.heads, self.size**2, self.size**2).to(like.dtype)


@variant("attention")
class ShiftedWindowAttention(WindowAttention):
    """SwinIR's SWA: the windows are shifted by half their size."""

    def __init__(self, config: Config, dilations: Sequence[int], ops: Any) -> None:
        super().__init__(config, dilations, ops)
        self.shift = self.size - self.size // 2


@variant("attention")
class SparseWindowAttention(WindowAttention):
    """ART's sparse attention: a window's pixels are spread evenly over a square of the training patch's size."""

    def __init__(self, config: Config, dilations: Sequence[int], ops: Any) -> None:
        super().__init__(config, dilations, ops)
        self.interval = max(MIN_SIDE // self.size, 1)
