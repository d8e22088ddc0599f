"""The interpolating start: an untrained MAT-light that is already close to a cubic upscaler."""

import math
import re
from itertools import cycle
from typing import Any

import torch

from mat_arch.archs.mat_arch import MA, MSConvStar
from mat_arch.images.resize import cubic

_DAMPING = 0.1  # Of the random weights that would drown the interpolation.
# These three gains were tuned on held-out images.
_EDGE_GAIN = 4
_LIKENESS_GAIN = 2.5
_GATE_GAIN = 2
_NEIGHBOURS = (0, 1), (0, -1), (1, 0), (-1, 0), (1, 1), (-1, -1), (1, -1), (-1, 1)
# The last layer of every residual branch, and the upsampler.
_DAMPED = re.compile(r".*(lab\.net\.5|attn\.proj|ffn\.fc2|body\.\d+\.conv|conv_afterbody|upsampler\.0)\.(weight|bias)")


def _centres(scale: int) -> torch.Tensor:
    """Of the output pixels, from the centre of their input pixel."""
    return (torch.arange(scale) + 0.5) / scale - 0.5


def cubic_taps(scale: int) -> torch.Tensor:
    """(scale, 3): Keys' cubic weights of the three nearest pixels, for each output position within a pixel."""
    taps = torch.from_numpy(cubic((_centres(scale)[:, None] - torch.arange(-1, 2)).numpy()))
    return taps / taps.sum(1, keepdim=True)  # The fourth pixel is out of a 3 × 3 kernel's reach.


def _focus(attention: MA) -> None:
    """Make each head favour pixels that are near, and like its own. Random weights average the whole window."""
    queries, keys, _ = attention.qkv.weight.unflatten(0, (len(attention.sizes), 3, -1)).unbind(1)
    keys.copy_(queries.mul_(_LIKENESS_GAIN))
    neighbours = cycle(_NEIGHBOURS)
    for tables, size, dilation in zip(attention.rpb, attention.sizes, attention.dilations, strict=False):
        offsets = torch.arange(1.0 - size, size)
        for table in tables:
            row, column = next(neighbours) if dilation == 1 else (0, 0)
            table.copy_(-torch.hypot(offsets[:, None] - row, offsets - column))


@torch.no_grad()
def start_by_interpolating(net: Any, gain: float = 1) -> None:
    """Make the first channels of `fea_conv` copy the image, and the upsampler interpolate them.

    The image travels between the two multiplied by `gain`, so a step in the body disturbs it that much less.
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
            _focus(layer)
        elif isinstance(layer, MSConvStar):  # On small inputs GELU is nearly a straight line.
            layer.fc1.weight *= _GATE_GAIN
    taps, identity = cubic_taps(net.upscale), torch.eye(colours)
    first.weight[:colours] = 0
    first.weight[:colours, :, 1, 1] = identity
    first.bias.zero_()
    # The other channels see only detail, amplified: flat colour would fill the LayerNorms, and learning start late.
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
    """If `state` has the same upsampler for another scale, make `net`'s interpolate that one's output."""
    last, colours = net.upsampler[0], net.config["num_out_ch"]
    weight, bias = state.get("upsampler.0.weight"), state.get("upsampler.0.bias")
    if weight is None or bias is None or weight.shape[1:] != last.weight.shape[1:]:
        return False
    old = math.isqrt(len(weight) // colours)
    if old == net.upscale or len(weight) != colours * old**2:
        return False
    steps = torch.arange(-1, 2)
    # [new position][neighbouring pixel][old position]
    distances = old * (_centres(net.upscale)[:, None, None] - steps[:, None] - _centres(old))
    taps = torch.from_numpy(cubic(distances.numpy()))
    taps /= taps.sum((1, 2), keepdim=True)
    # [neighbouring pixel][its tap][our tap]. A neighbour's far tap is out of reach, so the nearest stands in.
    moves = ((steps[:, None] + steps).clamp(-1, 1)[..., None] == steps).float()
    axis, shares = torch.einsum("inp,nuy->ipuy", taps, moves), taps.sum(1)
    weight, bias = (each.float().unflatten(0, (colours, old, old)) for each in (weight, bias))
    last.weight.copy_(torch.einsum("opqcuv,ipuy,jqvx->oijcyx", weight, axis, axis).flatten(0, 2))
    last.bias.copy_(torch.einsum("opq,ip,jq->oij", bias, shares, shares).flatten())
    return True
