"""Initialise MAT-light so that it is close to bicubic interpolation before any training (`train.init: interpolate`)."""

import math
import re
from itertools import cycle
from typing import Any

import torch

from mat_arch.archs.mat_arch import MA, MSConvStar
from mat_arch.images.resize import cubic

_DAMPING = 0.1  # Scales down the random weights whose noise would hide the interpolated image.
# These three gains were tuned on held-out images.
_EDGE_GAIN = 4
_SIMILARITY_GAIN = 2.5
_GATE_GAIN = 2
_NEIGHBOURS = (0, 1), (0, -1), (1, 0), (-1, 0), (1, 1), (-1, -1), (1, -1), (-1, 1)
# These are the last layer of every residual branch, and the upsampler.
_DAMPED = re.compile(r".*(lab\.net\.5|attn\.proj|ffn\.fc2|body\.\d+\.conv|conv_afterbody|upsampler\.0)\.(weight|bias)")


def _subpixel_offsets(scale: int) -> torch.Tensor:
    """Return the offset of each output pixel from the centre of its input pixel, in input pixels."""
    return (torch.arange(scale) + 0.5) / scale - 0.5


def _cubic_weights(scale: int) -> torch.Tensor:
    """Return the bicubic weights of the three nearest input pixels for each sub-pixel position, shaped (scale, 3)."""
    taps = torch.from_numpy(cubic((_subpixel_offsets(scale)[:, None] - torch.arange(-1, 2)).numpy()))
    return taps / taps.sum(1, keepdim=True)  # The fourth pixel is out of a 3 × 3 kernel's reach.


def _init_local_attention(attention: MA) -> None:
    """Make each head attend to nearby pixels that resemble the query. Random weights would average the whole window."""
    queries, keys, _ = attention.qkv.weight.unflatten(0, (len(attention.sizes), 3, -1)).unbind(1)
    keys.copy_(queries.mul_(_SIMILARITY_GAIN))
    neighbours = cycle(_NEIGHBOURS)
    for tables, size, dilation in zip(attention.rpb, attention.sizes, attention.dilations, strict=False):
        offsets = torch.arange(1.0 - size, size)
        for table in tables:
            row, column = next(neighbours) if dilation == 1 else (0, 0)
            table.copy_(-torch.hypot(offsets[:, None] - row, offsets - column))


@torch.no_grad()
def start_by_interpolating(net: Any, gain: float = 1) -> None:
    """Make the first channels of `fea_conv` copy the image, and the upsampler interpolate them.

    Between the two, the image is multiplied by `gain`, so updates to the body disturb it `gain` times less.
    """
    config = getattr(net, "config", {})
    colours = config.get("num_in_ch")
    if config.get("upsampler") != "pixelshuffledirect" or not config["num_out_ch"] == colours <= config["num_feat"]:
        raise ValueError(
            "interpolate needs MAT with the pixelshuffledirect upsampler and as many channels out as in. Remove it."
        )
    first, last = net.fea_conv, net.upsampler[0]
    for name, param in net.named_parameters():
        if _DAMPED.fullmatch(name):
            param *= _DAMPING
    for layer in net.modules():
        if isinstance(layer, MA):
            _init_local_attention(layer)
        elif isinstance(layer, MSConvStar):  # On small inputs GELU is nearly a straight line.
            layer.fc1.weight *= _GATE_GAIN
    taps, identity = _cubic_weights(net.upscale), torch.eye(colours)
    first.weight[:colours] = 0
    first.weight[:colours, :, 1, 1] = identity
    first.bias.zero_()
    # The other channels get amplified zero-mean filters: flat colour would dominate the LayerNorms and delay learning.
    edges = first.weight[colours:]
    edges.sub_(edges.mean((2, 3), keepdim=True)).mul_(_EDGE_GAIN)
    last.weight[:, colours:] /= _EDGE_GAIN
    # PixelShuffle reads its channels as [colour][row in the pixel][column in the pixel].
    last.weight[:, :colours] = torch.einsum("oc,iy,jx->oijcyx", identity, taps, taps).flatten(0, 2)
    first.weight *= gain
    for param in last.parameters():
        param /= gain


@torch.no_grad()
def resample_upsampler(net: Any, state: dict[str, torch.Tensor]) -> bool:
    """Initialise the upsampler by interpolating the one in `state` from another scale. Return False if it has none."""
    last, colours = net.upsampler[0], net.config["num_out_ch"]
    weight, bias = state.get("upsampler.0.weight"), state.get("upsampler.0.bias")
    if weight is None or bias is None or weight.shape[1:] != last.weight.shape[1:]:
        return False
    old = math.isqrt(len(weight) // colours)  # The scale that `state` was trained for.
    if old == net.upscale or len(weight) != colours * old**2:
        return False
    steps = torch.arange(-1, 2)
    # [new position][neighbouring pixel][old position]
    distances = old * (_subpixel_offsets(net.upscale)[:, None, None] - steps[:, None] - _subpixel_offsets(old))
    taps = torch.from_numpy(cubic(distances.numpy()))
    taps /= taps.sum((1, 2), keepdim=True)
    # [neighbouring pixel][its kernel position][ours]. Positions outside our 3 × 3 kernel are clamped to its edge.
    moves = ((steps[:, None] + steps).clamp(-1, 1)[..., None] == steps).float()
    axis, shares = torch.einsum("inp,nuy->ipuy", taps, moves), taps.sum(1)
    weight, bias = (each.float().unflatten(0, (colours, old, old)) for each in (weight, bias))
    last.weight.copy_(torch.einsum("opqcuv,ipuy,jqvx->oijcyx", weight, axis, axis).flatten(0, 2))
    last.bias.copy_(torch.einsum("opq,ip,jq->oij", bias, shares, shares).flatten())
    return True
