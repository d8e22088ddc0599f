"""The constructor keys of a MAT, told from the shapes of its weights, for files that store no configuration."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from mat_arch.archs.mat_arch import MIN_SIDE


def published_dilations(ranges: Sequence[int]) -> list[list[int]]:
    """The authors' sparse attention spreads each range over one training patch."""
    return [[1] * len(ranges), [max(MIN_SIDE // size, 1) for size in ranges]]


def config_from_shapes(state: Mapping[str, Tensor]) -> dict[str, Any]:
    """Raises KeyError for another network's weights. Dilations leave no trace, so they are the published ones."""

    def shapes(pattern: str) -> list[tuple[int, ...]]:
        """Of the keys that match, ordered by the number in them."""
        found = {int(match[1]): value for name, value in state.items() if (match := re.fullmatch(pattern, name))}
        return [tuple(found[index].shape) for index in sorted(found)]

    def outputs(layer: str) -> int:
        return state[f"{layer}.weight"].shape[0]

    def ratio(layer: str) -> float:
        # Half a channel more, so that the network's rounding down gives this width again.
        return outputs(layer) // width if outputs(layer) % width == 0 else (outputs(layer) + 0.5) / width

    width, channels = state["fea_conv.weight"].shape[:2]
    biases = shapes(r"body\.0\.mabs\.0\.attn\.rpb\.(\d+)")
    if not biases:  # Nothing else shows the ranges or the heads.
        raise KeyError("body.0.mabs.0.attn.rpb.0")
    ranges = [(side + 1) // 2 for _, side, _ in biases]
    direct = "upsampler.0.weight" in state
    if direct:
        subpixels = outputs("upsampler.0") // channels
    else:
        subpixels = math.prod(out // in_ for out, in_, *_ in shapes(r"upsampler\.upsample\.(\d+)\.weight"))
    return {
        "num_in_ch": channels,
        "num_out_ch": channels if direct else outputs("upsampler.conv_last"),
        "num_feat": width,
        "num_block": len(shapes(r"body\.(\d+)\.conv\.weight")),
        "depth": len(shapes(r"body\.0\.mabs\.(\d+)\.norm1\.weight")),
        "num_head": sum(heads for heads, *_ in biases),
        "kernel_sizes": ranges,
        "dilations": published_dilations(ranges),
        "expanded_ratio": ratio("body.0.lab.net.0"),
        "squeeze_factor": outputs("body.0.lab.net.0") // outputs("body.0.lab.net.4.attention.1"),
        "local_dwconv": state["body.0.lab.net.2.weight"].shape[-1],
        "mlp_ratio": ratio("body.0.mabs.0.ffn.fc1"),
        "dw_sizes": [shape[-1] for shape in shapes(r"body\.0\.mabs\.0\.ffn\.dwconv\.proj\.(\d+)\.weight")],
        "qkv_bias": "body.0.mabs.0.attn.qkv.bias" in state,
        "upsampler": "pixelshuffledirect" if direct else "pixelshuffle",
        "upscale": math.isqrt(subpixels),
    }
