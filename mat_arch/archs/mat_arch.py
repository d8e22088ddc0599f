"""MAT, the Multi-Range Attention Transformer for image super-resolution (Xie et al., arXiv:2411.17214).

This file needs only torch 1.13 or later. Copy it into the `archs` folder of a BasicSR fork, and it registers `MAT`
there. If the `mat_arch` package is installed too, its fast kernels run these layers, except any that you edit, replace
or hook. Equation and figure numbers are the paper's. MIT licence.
"""

from __future__ import annotations

import json
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

RGB_MEAN = (0.4488, 0.4371, 0.4040)  # The mean colour of DIV2K.
MIN_SIDE = 64  # Smaller inputs are padded to the training patch's size, which the published dilations span.
TILE = 4  # Queries along each side of an attention tile. Larger tiles gather fewer keys, but mask more logits.
CPU_CHUNK = 1 << 20  # Attention logits computed at once on a CPU, where they should stay in the cache.
CHUNK = 1 << 25  # The same on other devices, where each operation costs a launch. This only bounds the memory.
PASS = threading.local()  # What the blocks share during one pass through the network.


# The network


def conv(inputs: int, outputs: int, size: int, groups: int = 1) -> nn.Conv2d:
    """Return a convolution that keeps the height and width."""
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, groups=groups)


class ChannelAttention(nn.Module):
    """Scales each channel of (B, C, H, W) by a gate computed from the means over the whole image."""

    def __init__(self, channels: int, squeeze_factor: int) -> None:
        super().__init__()
        narrow = channels // squeeze_factor
        self.attention = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), conv(channels, narrow, 1), nn.SiLU(), conv(narrow, channels, 1), nn.Sigmoid()
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.attention(x)


class LAB(nn.Module):
    """Local aggregation block (Figure 2): a depth-wise convolution and channel attention, on (B, C, H, W)."""

    def __init__(self, channels: int, expanded_ratio: float, squeeze_factor: int, size: int) -> None:
        super().__init__()
        wide = int(channels * expanded_ratio)
        self.net = nn.Sequential(
            conv(channels, wide, 1),
            nn.GELU(),
            conv(wide, wide, size, groups=wide),
            nn.GELU(),
            ChannelAttention(wide, squeeze_factor),
            conv(wide, channels, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.net(x)


class MA(nn.Module):
    """Multi-range attention (Eq. 3) on (B, H, W, C): each group of heads has its own window size and dilation.

    A subclass made for `MATVariant` may pass the network's `config` in place of `channels` and the last five arguments.
    """

    def __init__(
        self,
        channels: int | dict[str, Any],
        dilations: Sequence[int],
        ops: Operations,
        heads: int = 6,
        window_sizes: Sequence[int] = (7, 9, 11),
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        position_bias: bool = True,
    ) -> None:
        super().__init__()
        if isinstance(channels, dict):
            keys = "num_head", "kernel_sizes", "qkv_bias", "qk_scale", "rel_pos_bias"
            heads, window_sizes, qkv_bias, qk_scale, position_bias = map(channels.__getitem__, keys)
            channels = int(channels["num_feat"])
        self.ops = ops
        self.sizes, self.dilations, self.heads = list(window_sizes), list(dilations), heads
        self.scale = float(qk_scale or (channels // heads) ** -0.5)
        self.qkv = nn.Linear(channels, 3 * channels, bias=qkv_bias)
        self.rpb = nn.ParameterList()  # A table of relative position biases for each window size.
        for size in self.sizes if position_bias else ():
            table = torch.empty(heads // len(self.sizes), 2 * size - 1, 2 * size - 1)
            self.rpb.append(nn.Parameter(nn.init.trunc_normal_(table, std=0.02)))
        self.proj = nn.Linear(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        biases = [table for table in self.rpb]  # noqa: C416 (torch 2.7's compiler cannot trace list() here)
        x = self.ops.attention(self.qkv(x), biases, self.sizes, self.dilations, self.heads, self.scale)
        return self.proj(x)

    def extra_repr(self) -> str:
        return f"sizes={self.sizes}, dilations={self.dilations}, heads={self.heads}"


class SMA(MA):
    """Sparse multi-range attention (Eq. 5): MA with dilated windows, which reach further at the same cost."""


class MSConv(nn.Module):
    """Multi-scale convolution on (B, C, H, W): residual and depth-wise, with a kernel size for each channel group."""

    def __init__(self, channels: int, sizes: Sequence[int]) -> None:
        super().__init__()
        share, rest = divmod(channels, len(sizes))
        self.widths = [share + rest] + [share] * (len(sizes) - 1)
        self.proj = nn.ModuleList(conv(width, width, sizes[i], groups=width) for i, width in enumerate(self.widths))

    def forward(self, x: Tensor) -> Tensor:
        return x + torch.cat([self.proj[i](group) for i, group in enumerate(x.split(self.widths, dim=1))], dim=1)


class MSConvStar(nn.Module):
    """The feed-forward network (Figure 4): MSConv, then one half of the channels gates the other. On (B, H, W, C)."""

    def __init__(self, channels: int, mlp_ratio: float, sizes: Sequence[int]) -> None:
        super().__init__()
        hidden = int(channels * mlp_ratio)
        self.fc1 = conv(channels, hidden, 1)
        self.dwconv = MSConv(hidden, sizes)
        self.fc2 = conv(hidden // 2, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.dwconv(self.fc1(x.permute(0, 3, 1, 2))).chunk(2, dim=1)
        return self.fc2(F.gelu(gate) * value).permute(0, 2, 3, 1)


class MAB(nn.Module):
    """Multi-range attention block (Figure 2), on (B, H, W, C). The paper counts two of these, MA then SMA, as one."""

    def __init__(self, channels: int, attn: nn.Module, ffn: nn.Module, ops: Operations) -> None:
        super().__init__()
        self.ops = ops
        self.norm1 = nn.LayerNorm(channels)
        self.attn = attn
        self.norm2 = nn.LayerNorm(channels)
        self.ffn = ffn

    def forward(self, x: Tensor) -> Tensor:
        x = self.ops.chain(x, self.norm1, self.attn, residual=x)  # x + attn(norm1(x))
        return self.ops.chain(x, self.norm2, self.ffn, residual=x)  # x + ffn(norm2(x))


class RMAG(nn.Module):
    """Residual multi-range attention group (Figure 2): LAB, the MABs and a convolution. On (B, C, H, W)."""

    def __init__(self, channels: int, lab: nn.Module, mabs: Sequence[nn.Module], ops: Operations) -> None:
        super().__init__()
        self.ops = ops
        self.lab = lab
        self.mabs = nn.ModuleList(mabs)
        self.conv = conv(channels, channels, 3)

    def forward(self, x: Tensor) -> Tensor:
        y = self.ops.chain(x, self.lab).permute(0, 2, 3, 1)
        for mab in self.mabs:
            y = self.ops.chain(y, mab)
        return self.ops.chain(y.permute(0, 3, 1, 2), self.conv, residual=x)


class MAT(nn.Module):
    """Upscales (B, num_in_ch, H, W) in [0, 1] to (B, num_out_ch, upscale H, upscale W). By default, MAT-light ×4.

    `dilations` has a row for the even blocks and a row for the odd ones, with an entry for each of `kernel_sizes`.
    `backend` is auto, torch, numba, triton or natten. `self_ensemble` gives MAT+ in eval mode. `scale` (the same as
    `upscale`) and `window_size` (unused) are there because some forks pass them.
    """

    mean: Tensor

    def __init__(
        self,
        num_in_ch: int = 3,
        num_out_ch: int = 3,
        num_feat: int = 60,
        num_block: int = 4,
        depth: int = 4,
        num_head: int = 6,
        kernel_sizes: Sequence[int] = (7, 9, 11),
        dilations: Sequence[Sequence[int]] = ((1, 1, 1), (9, 7, 5)),
        expanded_ratio: float = 1,
        squeeze_factor: int = 4,
        local_dwconv: int = 3,
        mlp_ratio: float = 2,
        dw_sizes: Sequence[int] = (1, 3, 5, 7),
        rel_pos_bias: bool = True,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        img_range: float = 1,
        upsampler: str = "pixelshuffledirect",
        upscale: int | None = None,
        backend: str = "auto",
        self_ensemble: bool = False,
        scale: int | None = None,
        window_size: int | None = None,
    ) -> None:
        given = {key: as_lists(value) for key, value in locals().items() if key not in NOT_CONFIG}
        super().__init__()
        require(scale is None or upscale in (None, scale), "upscale", upscale, f"equal scale, which is {scale}")
        self.upscale = next(value for value in (upscale, scale, 4) if value is not None)
        self.config = {**given, "upscale": self.upscale, "qk_scale": qk_scale or None}
        check_config(self.config)
        self.self_ensemble = self_ensemble
        self.img_range = img_range
        self.min_side = max(MIN_SIDE, *(size * row[i] for row in dilations for i, size in enumerate(kernel_sizes)))
        mean = RGB_MEAN if num_in_ch == num_out_ch == 3 else (0.0,)
        self.register_buffer("mean", torch.tensor(mean).view(1, -1, 1, 1), persistent=False)

        self.ops = ops = operations_for(backend)

        def block(row: Sequence[int]) -> MAB:
            attention = SMA if max(row) > 1 else MA
            attn = attention(num_feat, row, ops, num_head, kernel_sizes, qkv_bias, qk_scale, rel_pos_bias)
            return MAB(num_feat, attn, MSConvStar(num_feat, mlp_ratio, dw_sizes), ops)

        def group() -> RMAG:
            lab = LAB(num_feat, expanded_ratio, squeeze_factor, local_dwconv)
            return RMAG(num_feat, lab, [block(dilations[i % 2]) for i in range(depth)], ops)

        self.fea_conv = conv(num_in_ch, num_feat, 3)
        self.body = nn.Sequential(*(group() for _ in range(num_block)))
        self.conv_afterbody = conv(num_feat, num_feat, 3)
        self.upsampler = build_upsampler(upsampler, num_feat, num_out_ch, self.upscale)

    def forward(self, x: Tensor) -> Tensor:
        channels = self.config["num_in_ch"]
        if not torch.jit.is_tracing() and (x.dim() != 4 or x.shape[1] != channels or 0 in x.shape[2:]):
            raise ValueError(f"MAT takes (batch, {channels}, height, width), not {tuple(x.shape)}")
        return self.ensemble(x) if self.self_ensemble and not self.training else self.restore(x)

    def restore(self, x: Tensor) -> Tensor:
        """Upscale `x` with one pass through the network (Figure 2)."""
        height, width = x.shape[2:]
        x = reflect_pad(reflect_pad(x, 2, self.min_side), 3, self.min_side)
        x = ((x - self.mean) * self.img_range).permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)  # channels last
        with without_autocast(x.device):
            x = self.ops.chain(x, self.fea_conv)
        with nullcontext() if is_dynamo_compiling() else sharing_tiles():
            x = self.ops.chain(self.ops.chain(x, self.body), self.conv_afterbody, residual=x)
        with without_autocast(x.device):
            x = self.ops.chain(x.to(self.mean.dtype), self.upsampler)
        x = crop(crop(x, 2, height * self.upscale), 3, width * self.upscale)
        return torch.add(self.mean, x, alpha=1 / self.img_range).contiguous()

    def ensemble(self, x: Tensor) -> Tensor:
        """Upscale `x` as MAT+ does: average the results over its 8 flips and transposes."""
        total: Any = 0
        for axes in ([], [2], [3], [2, 3]):
            flipped = x.flip(axes) if axes else x
            pair = self.restore(flipped) + self.restore(flipped.transpose(2, 3)).transpose(2, 3)
            total = total + (pair.flip(axes) if axes else pair)
        return total / 8

    def describe(self) -> dict[str, Any]:
        """Return the class and the configuration, which every state dict records in its `_metadata`."""
        return {"class": vars(type(self)).get("saved_as", type(self).__name__), "config": self.config}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]][RECORD_KEY] = json.dumps(self.describe())

    def _load_from_state_dict(self, state_dict: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        """Report each difference from the saved network as an unexpected key, which only strict loading refuses."""
        _, _, unexpected_keys, _ = rest
        unexpected_keys += compare_networks(json.loads(metadata.get(RECORD_KEY, "{}")), self.describe())
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)


def build_upsampler(kind: str, channels: int, outputs: int, scale: int) -> nn.Sequential:
    """Build the reconstruction module: MAT-light's `pixelshuffledirect`, or classical MAT's `pixelshuffle`."""
    if kind == "pixelshuffledirect":
        return nn.Sequential(conv(channels, outputs * scale**2, 3), nn.PixelShuffle(scale))
    layers = nn.Sequential()
    layers.add_module("conv_before_upsample", nn.Sequential(conv(channels, 64, 3), nn.LeakyReLU()))
    steps = [3] if scale == 3 else [2] * (scale.bit_length() - 1)
    shuffles = [layer for step in steps for layer in (conv(64, 64 * step**2, 3), nn.PixelShuffle(step))]
    layers.add_module("upsample", nn.Sequential(*shuffles))
    layers.add_module("conv_last", conv(64, outputs, 3))
    return layers


def reflect_pad(x: Tensor, dim: int, target: int) -> Tensor:
    """Pad the end of dimension `dim` by reflection, repeatedly if necessary, until it has `target` entries."""
    length = x.shape[dim]
    if not is_recording() and length >= target:
        return x
    # The maximum, in a form that a graph records. Under `jit.trace` a size is a tensor.
    longer: Any = torch.clamp if isinstance(length, Tensor) else getattr(torch, "sym_max", max)
    position = torch.arange(longer(length, target), device=x.device)
    period = (torch.zeros_like(position) + 2 * (length - 1)).clamp(min=1)
    return x.index_select(dim, torch.minimum(position % period, period - position % period))


def crop(x: Tensor, dim: int, length: int) -> Tensor:
    """Keep the first `length` entries of dimension `dim`. An exporter would tie a slice to its example's size."""
    return x.index_select(dim, torch.arange(length, device=x.device)) if is_recording() else x.narrow(dim, 0, length)


def without_autocast(device: torch.device) -> Any:
    """Return a context that turns autocast off, because bf16 can barely hold the 8 bits of a pixel value."""
    return torch.autocast(device.type, enabled=False) if device.type in ("cpu", "cuda") else nullcontext()


def is_recording() -> bool:
    """Return whether `jit.trace`, `compile` or an exporter is recording a graph, which must hold at other sizes."""
    return torch.jit.is_tracing() or is_compiling()


is_compiling, is_dynamo_compiling = (  # torch 2.3 added these
    getattr(getattr(torch, "compiler", None), name, lambda: False) for name in ("is_compiling", "is_dynamo_compiling")
)


# Attention, and the operations that a back end can replace


def window_starts(length: int, size: int, dilation: int, device: torch.device | None = None) -> Tensor:
    """Return, for each position along an axis, the first of the `size` keys in its window, which are `dilation` apart.

    This is the window rule, which every back end follows. A position sees only its sub-grid: the positions with the
    same remainder by `dilation`. Its window is centred on it, and shifts at a border to stay whole.

    You may edit it, if every window still holds its position. If a window can move backwards, or by more than one key,
    from one position of a sub-grid to the next, also set `TILE = 1`.
    """
    position = torch.arange(length, device=device)
    first = position % dilation
    last = position + (length - 1 - position) // dilation * dilation
    return torch.minimum(torch.maximum(position - size // 2 * dilation, first), last - (size - 1) * dilation)


def axis_tiles(length: int, size: int, dilation: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Cut each sub-grid of an axis into tiles of queries, each with a span of keys that holds all their windows.

    Returns the queries (tiles, TILE), the keys (tiles, span), each query's kind (tiles, TILE), and where each position
    is among the queries. A kind numbers the window's place in the span together with the query's place in the window.
    """
    tile = torch.arange((length + TILE * dilation - 1) // (TILE * dilation) * dilation, device=device)[:, None]
    grid, steps = tile % dilation, torch.arange(TILE + size - 1, device=device) * dilation
    last = length - 1 - (length - 1 - grid) % dilation  # A tile that hangs over the border repeats this position.
    queries = torch.minimum((tile - grid) * TILE + grid + steps[:TILE], last)
    starts = window_starts(length, size, dilation, device)[queries]
    keys = torch.minimum(starts[:, :1] + steps, last)
    kinds = ((starts - starts[:, :1]) * size + queries - starts) // dilation
    position = torch.arange(length, device=device)
    places = (position // (TILE * dilation) * dilation + position % dilation) * TILE + position // dilation % TILE
    return queries, keys, kinds, places


class Tiles(NamedTuple):
    """The indices that attention gathers by. A vector is one head's q, k or v at one pixel."""

    queries: Tensor  # (tile rows, B × heads, tile columns, TILE, TILE): the vectors of each tile's queries
    strips: Tensor  # (tile rows, B × heads, W, span): for each column, the vectors in the tile row's span
    spans: Tensor  # (tile rows, B × heads, tile columns, span): the strips that make up each tile's keys
    kinds: Tensor  # As `queries`: the mask that each query takes
    offsets: Tensor  # (kinds × span): each key's place along an axis of the bias table, or past it outside the window
    places: Tensor  # (B, H, W, heads): where each vector is among the queries


def plan_tiles(shape: Sequence[int], size: int, dilation: int, device: torch.device) -> Tiles:
    """Return the tiles for vectors of the shape (B, H, W, heads)."""

    def arange(count: int) -> Tensor:
        return torch.arange(count, device=device)

    def outer_sum(y: Tensor, planes: Tensor, x: Tensor) -> Tensor:
        return y[:, None, None, :, None] + (planes[:, None, None, None] + x[:, None])

    batch, height, width, heads = shape
    query_y, key_y, kind_y, place_y = axis_tiles(height, size, dilation, device)
    query_x, key_x, kind_x, place_x = axis_tiles(width, size, dilation, device)
    plane, kinds = arange(batch * heads), TILE * size
    head = plane % heads
    corner = (plane - head) * (height * width) + head  # Each plane's first vector.
    kind = arange(kinds)[:, None] + place_y[0]  # Plus 0, or exporters would precompute and store the large masks.
    key = arange(TILE + size - 1) - kind // size  # Counted from the window's start.
    first_tile = (place_y[:, None, None] // TILE * (batch * heads) + plane.reshape(-1, 1, 1, heads)) * query_x.shape[0]
    tile, y, x = first_tile + place_x[:, None] // TILE, place_y[:, None, None] % TILE, place_x[:, None] % TILE
    return Tiles(
        queries=outer_sum(query_y * (width * heads), corner, query_x * heads),
        strips=outer_sum(key_y * (width * heads), corner, arange(width)[:, None] * heads)[..., 0],
        spans=(arange(query_y.shape[0])[:, None] * (batch * heads) + plane)[..., None, None] * width + key_x,
        kinds=outer_sum(kind_y * kinds, head * kinds**2, kind_x),
        offsets=(key - kind % size + size - 1).masked_fill((key < 0) | (key >= size), 2 * size - 1).flatten(),
        places=(tile * TILE + y) * TILE + x,
    )


def take(x: Tensor, index: Tensor, *shape: int) -> Tensor:
    """Gather rows of the matrix `x`, and return them as (-1, *shape)."""
    return x.index_select(0, index.reshape(-1)).reshape(-1, *shape)


def attend(
    q: Tensor, k: Tensor, v: Tensor, masks: Tensor, spans: Tensor, queries: Tensor, strips: Tensor, kinds: Tensor
) -> Tensor:
    """Return the result (queries, head_dim) for some tile rows. `q`, `k` and `v` are (vectors, head_dim).

    Neighbouring tiles share most keys. Gathering strips first lets the second, larger gather copy long runs.
    """
    dim, span = q.shape[1], strips.shape[-1]
    k, v = (take(take(x, strips, span * dim), spans, span**2, dim) for x in (k, v))
    q, mask = take(q, queries, TILE**2, dim), take(masks, kinds, TILE**2, span**2)
    weights = torch.baddbmm(mask, q, k.transpose(1, 2)).softmax(2)
    if q.device.type == "cpu" and not is_recording():  # MKL is much slower if the result has few columns.
        return (v.mT @ weights.mT).mT.reshape(-1, dim)
    return (weights @ v).reshape(-1, dim)


def attend_in_chunks(q: Tensor, k: Tensor, v: Tensor, masks: Tensor, tiles: Tiles) -> Tensor:
    """Call `attend` on a few tile rows at a time, or on all of them in a graph, which cannot grow with the image."""
    by_row, limit = (tiles.queries, tiles.strips, tiles.kinds), CPU_CHUNK if q.device.type == "cpu" else CHUNK
    if is_recording() or tiles.queries.numel() * masks.shape[1] <= limit:
        return attend(q, k, v, masks, tiles.spans, *by_row)
    step = max(1, limit // (tiles.queries[0].numel() * masks.shape[1]))
    if q.requires_grad:  # Each chunk's backward pass fills a gradient for the whole image.
        step = max(step, len(tiles.queries) // 8)
    chunks = zip(*(index.split(step) for index in by_row))  # noqa: B905 (Python 3.8)
    return torch.cat([attend(q, k, v, masks, tiles.spans[: len(chunk[0])], *chunk) for chunk in chunks])


def regional_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, size: int, dilation: int, loop: Any = None
) -> Tensor:
    """Compute regional attention (Eq. 2), or with a dilation sparse global attention (Eq. 4), in square windows.

    A window has `size` keys along each side. `q` (already scaled), `k`, `v` and the result are (B, H, W, heads,
    head_dim), and `bias` is (heads, 2 size − 1, 2 size − 1). `loop` takes the place of `attend_in_chunks`.
    """
    heads, dim = q.shape[3:]
    tiles = shared_tiles(q.shape[:4], size, dilation, q.device)
    table = q.new_zeros(heads, 2 * size - 1, 2 * size - 1) if bias is None else bias.to(q.dtype)
    span, offsets = TILE + size - 1, tiles.offsets
    # A mask for each head and kind of query: the biases of a tile's keys, column by column, or −∞ outside the window.
    masks = F.pad(table, (0, 1, 0, 1), value=-math.inf).index_select(1, offsets).reshape(-1, span, 2 * size)
    masks = masks.transpose(1, 2).index_select(1, offsets).reshape(-1, span**2)
    y = (loop or attend_in_chunks)(q.reshape(-1, dim), k.reshape(-1, dim), v.reshape(-1, dim), masks, tiles)
    return take(y, tiles.places, dim).reshape(q.shape)


def multi_range_attention(
    qkv: Tensor, biases: Sequence[Tensor], sizes: Sequence[int], dilations: Sequence[int], heads: int, scale: float
) -> Tensor:
    """Compute attention for each window size, and concatenate the results to (B, H, W, C) (Eq. 3 and 5).

    `qkv` is (B, H, W, 3C), ordered [window size][q, k, v][head][head_dim]. `biases` has a table for each window size,
    or is empty.
    """
    if qkv.dtype in (torch.float16, torch.bfloat16):  # Too coarse for logits, and for the sums in a bias's gradient.
        with without_autocast(qkv.device):
            return multi_range_attention(qkv.float(), biases, sizes, dilations, heads, scale).to(qkv.dtype)
    parts = qkv.reshape(*qkv.shape[:3], 3 * heads, qkv.shape[3] // (3 * heads)).split(heads // len(sizes), dim=3)
    results = []
    for i, size in enumerate(sizes):
        q, k, v = parts[3 * i : 3 * i + 3]
        results.append(regional_attention(q * scale, k, v, biases[i] if biases else None, size, dilations[i]))
    return torch.cat(results, dim=3).flatten(3)


def shared_tiles(*arguments: Any) -> Tiles:
    """Return `plan_tiles(*arguments)`, which is computed once for all the blocks in `sharing_tiles`."""
    if is_dynamo_compiling() or getattr(PASS, "tiles", None) is None:
        return plan_tiles(*arguments)
    key = str(arguments)  # Symbolic sizes have no hash.
    if key not in PASS.tiles:
        PASS.tiles[key] = plan_tiles(*arguments)
    return PASS.tiles[key]


@contextmanager
def sharing_tiles() -> Iterator[None]:
    """Keep tiles for one pass through the network. Kept longer, they would leak between traces and CUDA graphs."""
    PASS.tiles = {}
    try:
        yield
    finally:
        PASS.tiles = None


class Operations:
    """The two operations that a back end can replace. These plain torch versions define what they compute."""

    def attention(self, *arguments: Any) -> Tensor:
        """See `multi_range_attention`."""
        return multi_range_attention(*arguments)

    def chain(self, x: Tensor, *layers: nn.Module, residual: Tensor | None = None) -> Tensor:
        """Pass `x` through `layers` in order, and add `residual` if it is given."""
        for layer in layers:
            x = layer(x)
        return x if residual is None else residual + x


# Validation and registration

RECORD_KEY = "mat_arch"
NOT_CONFIG = ("self", "__class__", "backend", "self_ensemble", "scale", "window_size")


def compare_networks(saved: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    """Return a line for each difference between two results of `MAT.describe`. What `saved` lacks is not compared."""
    before, now = ({"class": each.get("class"), **each.get("config", {})} for each in (saved, wanted))
    known = [key for key in now if key in before and (key != "class" or before[key])]
    return [
        f"{key} is {before[key]} in the file and {now[key]} in the network" for key in known if before[key] != now[key]
    ]


def as_lists(value: Any) -> Any:
    """Convert tuples to lists at any depth, so that configurations compare equal after a trip through JSON."""
    return [as_lists(item) for item in value] if isinstance(value, (list, tuple)) else value


def require(holds: bool, key: str, value: Any, rule: str) -> None:
    """Raise a ValueError that names `key` and its `rule`, unless the condition `holds`."""
    if not holds:
        raise ValueError(f"{key} is {value!r}, but must {rule}")


def check_config(config: dict[str, Any]) -> None:
    """Raise a ValueError that names the key if `config` does not describe a valid network."""

    def check(key: str, holds: bool, rule: str) -> None:
        require(holds, key, config[key], rule)

    def counts(values: Any) -> bool:
        return isinstance(values, list) and len(values) > 0 and all(type(n) is int and n > 0 for n in values)

    for key in ("num_in_ch", "num_out_ch", "num_feat", "num_block", "depth", "num_head", "squeeze_factor", "upscale"):
        check(key, counts([config[key]]), "be a positive whole number")
    for key in ("expanded_ratio", "mlp_ratio", "img_range"):
        check(key, isinstance(config[key], (int, float)) and config[key] > 0, "be a positive number")
    for key in ("rel_pos_bias", "qkv_bias"):
        check(key, config[key] in (True, False), "be true or false")
    for key in ("kernel_sizes", "dw_sizes"):
        check(key, counts(config[key]) and all(size % 2 for size in config[key]), "be a list of positive odd numbers")
    check("local_dwconv", counts([config["local_dwconv"]]) and config["local_dwconv"] % 2, "be positive and odd")
    check("qk_scale", isinstance(config["qk_scale"] or 1, (int, float)), "be a number or null")

    channels, heads, ranges = config["num_feat"], config["num_head"], len(config["kernel_sizes"])
    rows = config["dilations"]
    fits = isinstance(rows, list) and len(rows) == 2 and all(counts(row) and len(row) == ranges for row in rows)
    check("dilations", fits, f"be two lists of {ranges} positive whole numbers, one for each of kernel_sizes")
    check("num_head", channels % heads == 0, f"divide num_feat, which is {channels}")
    check("num_head", heads % ranges == 0, f"be a multiple of the number of kernel_sizes, which is {ranges}")
    wide, hidden = int(channels * config["expanded_ratio"]), int(channels * config["mlp_ratio"])
    check("squeeze_factor", config["squeeze_factor"] <= wide, f"be at most num_feat × expanded_ratio, which is {wide}")
    fits = hidden % 2 == 0 and hidden >= len(config["dw_sizes"])
    check("mlp_ratio", fits, "make num_feat × mlp_ratio even, and at least the number of dw_sizes")
    kind, scale = config["upsampler"], config["upscale"]
    check("upsampler", kind in ("pixelshuffledirect", "pixelshuffle"), "be pixelshuffledirect or pixelshuffle")
    fits = kind == "pixelshuffledirect" or scale == 3 or scale & (scale - 1) == 0
    check("upscale", fits, "be 3 or a power of 2 with the pixelshuffle upsampler")


def operations_for(backend: str) -> Any:
    """Return the package's fast kernels if it is installed, or else the plain operations."""
    if backend == "torch":
        return Operations()
    try:
        from mat_arch.kernels import Kernels
    except ImportError:
        require(backend == "auto", "backend", backend, "be auto or torch, unless you install the mat_arch package")
        return Operations()
    return Kernels(backend, Operations())


def register_with_host() -> None:
    """Register `MAT` with the fork that this file was copied into, in place of any other."""
    host = __name__.partition(".")[0]
    if host == "mat_arch":
        return  # the package registers its own copy, once BasicSR is imported
    # Plugins such as HAT have no registry of their own, and use BasicSR's.
    for name in (f"{host}.utils.registry", "basicsr.utils.registry"):
        try:
            registry = import_module(name).ARCH_REGISTRY
        except ImportError:
            continue
        for spelling in ("MAT", "mat"):
            registry._obj_map.pop(spelling, None)
        registry.register(MAT)
        with suppress(ImportError):
            import_module("mat_arch")  # If the package is installed, this adds its models, datasets and losses.
        return


register_with_host()
