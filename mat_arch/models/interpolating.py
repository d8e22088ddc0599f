"""The interpolating start: an untrained MAT-light that is already close to a cubic upscaler."""

from typing import Any

import torch

_DAMPING = 0.1  # Of the random weights that would drown the interpolation.


def cubic_taps(scale: int) -> torch.Tensor:
    """(scale, 3): Keys' cubic weights of the three nearest pixels, for each output position within a pixel."""
    distance = ((torch.arange(scale)[:, None] + 0.5) / scale - 0.5 - torch.arange(-1, 2)).abs()
    near = 1.5 * distance**3 - 2.5 * distance**2 + 1
    far = -0.5 * distance**3 + 2.5 * distance**2 - 4 * distance + 2
    taps = torch.where(distance <= 1, near, far)
    return taps / taps.sum(1, keepdim=True)  # The fourth pixel is out of a 3 × 3 kernel's reach.


@torch.no_grad()
def start_by_interpolating(net: Any) -> None:
    """Make the first channels of `fea_conv` copy the image, and the upsampler interpolate them."""
    config = getattr(net, "config", {})
    colours = config.get("num_in_ch")
    if config.get("upsampler") != "pixelshuffledirect" or not config["num_out_ch"] == colours <= config["num_feat"]:
        raise ValueError(
            "interpolate needs MAT with the pixelshuffledirect upsampler and as many channels out as in. Remove it."
        )
    first, last = net.fea_conv, net.upsampler[0]
    for param in (*net.conv_afterbody.parameters(), *last.parameters()):
        param *= _DAMPING
    taps, identity = cubic_taps(net.upscale), torch.eye(colours)
    first.weight[:colours] = 0
    first.weight[:colours, :, 1, 1] = identity
    first.bias[:colours] = 0
    # PixelShuffle reads its channels as [colour][row in the pixel][column in the pixel].
    last.weight[:, :colours] = torch.einsum("oc,iy,jx->oijcyx", identity, taps, taps).flatten(0, 2)
