"""Infer MAT's constructor arguments from the shapes of its weights, for files that store no configuration."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mat_arch.archs.mat_arch import MAT, MIN_SIDE


def published_dilations(window_sizes: Sequence[int]) -> list[list[int]]:
    """Return the paper's dilations: 1 for MA, and for SMA the largest at which each window fits a training patch."""
    return [[1] * len(window_sizes), [max(MIN_SIDE // size, 1) for size in window_sizes]]


def config_from_shapes(state: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return MAT's arguments, or raise KeyError for another network. Shapes show no dilations, so use the paper's."""

    def shapes(pattern: str) -> list[tuple[int, ...]]:
        """Return the shapes of the weights whose keys match `pattern`, ordered by the number that it captures."""
        found = {int(match[1]): value for name, value in state.items() if (match := re.fullmatch(pattern, name))}
        return [tuple(found[index].shape) for index in sorted(found)]

    def out_channels(layer: str) -> int:
        return state[f"{layer}.weight"].shape[0]

    def ratio(layer: str) -> float:
        # Add half a channel, so that the network gets the same width when it rounds down.
        return out_channels(layer) // width if out_channels(layer) % width == 0 else (out_channels(layer) + 0.5) / width

    width, channels = state["fea_conv.weight"].shape[:2]
    biases = shapes(r"body\.0\.mabs\.0\.attn\.rpb\.(\d+)")
    if not biases:  # Only the position biases reveal the window sizes and the number of heads.
        raise KeyError("body.0.mabs.0.attn.rpb.0")
    window_sizes = [(side + 1) // 2 for _, side, _ in biases]
    direct = "upsampler.0.weight" in state
    if direct:
        subpixels = out_channels("upsampler.0") // channels
    else:
        subpixels = math.prod(out // in_ for out, in_, *_ in shapes(r"upsampler\.upsample\.(\d+)\.weight"))
    return {
        "num_in_ch": channels,
        "num_out_ch": channels if direct else out_channels("upsampler.conv_last"),
        "num_feat": width,
        "num_block": len(shapes(r"body\.(\d+)\.conv\.weight")),
        "depth": len(shapes(r"body\.0\.mabs\.(\d+)\.norm1\.weight")),
        "num_head": sum(heads for heads, *_ in biases),
        "kernel_sizes": window_sizes,
        "dilations": published_dilations(window_sizes),
        "expanded_ratio": ratio("body.0.lab.net.0"),
        "squeeze_factor": out_channels("body.0.lab.net.0") // out_channels("body.0.lab.net.4.attention.1"),
        "local_dwconv": state["body.0.lab.net.2.weight"].shape[-1],
        "mlp_ratio": ratio("body.0.mabs.0.ffn.fc1"),
        "dw_sizes": [shape[-1] for shape in shapes(r"body\.0\.mabs\.0\.ffn\.dwconv\.proj\.(\d+)\.weight")],
        "qkv_bias": "body.0.mabs.0.attn.qkv.bias" in state,
        "upsampler": "pixelshuffledirect" if direct else "pixelshuffle",
        "upscale": math.isqrt(subpixels),
    }


def shapes_show(state: Mapping[str, Tensor], config: Mapping[str, Any]) -> bool:
    """Return whether a reader that has only the shapes of `state` would build MAT with exactly this `config`."""
    try:
        with torch.device("meta"):
            return MAT(**config_from_shapes(state), backend="torch").config == config
    except (KeyError, ValueError):
        return False
