"""The networks that MAT is measured against. Each raises ImportError if its package is not installed."""

from unittest.mock import patch

from torch import nn

import mat_arch  # noqa: F401  (patches BasicSR so that it can be imported)

CLASSICAL = {
    "num_feat": 156,
    "num_block": 6,
    "depth": 6,
    "kernel_sizes": [13, 15, 17],
    "dilations": [[1, 1, 1], [4, 4, 3]],
    "expanded_ratio": 2,
    "squeeze_factor": 2,
    "upsampler": "pixelshuffle",
}
LIGHT = {"depths": [6] * 4, "embed_dim": 60, "num_heads": [6] * 4, "mlp_ratio": 2, "upsampler": "pixelshuffledirect"}


class Padded(nn.Module):
    """Pads the input to a multiple of the window size and crops the output, as these networks' test scripts do."""

    def __init__(self, net: nn.Module, window: int, scale: int) -> None:
        super().__init__()
        self.net, self.window, self.scale = net, window, scale

    def forward(self, x):
        height, width = x.shape[2:]
        x = nn.functional.pad(x, (0, -width % self.window, 0, -height % self.window), mode="reflect")
        return self.net(x)[:, :, : height * self.scale, : width * self.scale]


def padded_size(height: int, width: int, window: int) -> tuple[int, int]:
    """Return the padded input size. Built for any other size, the networks recompute their masks in every call."""
    return height + -height % window, width + -width % window


def swinir_light(height: int, width: int, scale: int = 4) -> nn.Module:
    from basicsr.archs.swinir_arch import SwinIR

    return Padded(SwinIR(img_size=padded_size(height, width, 8), window_size=8, upscale=scale, **LIGHT), 8, scale)


def srformer_light(height: int, width: int, scale: int = 4) -> nn.Module:
    with patch("torch.jit.script", lambda function: function, create=True):  # Its package needs what torch dropped.
        from spandrel_extra_arches.architectures.SRFormer import SRFormer

    # Its constructor takes only square sizes.
    net, size = SRFormer(img_size=64, window_size=16, upscale=scale, **LIGHT), padded_size(height, width, 16)
    for block in net.modules():
        if getattr(block, "attn_mask", None) is not None:
            block.input_resolution, block.attn_mask = size, block.calculate_mask(size)
    return Padded(net, 16, scale)


def compact(height: int, width: int, scale: int = 4) -> nn.Module:
    """Return the network of Real-ESRGAN's `realesr-general-x4v3`."""
    from basicsr.archs.srvgg_arch import SRVGGNetCompact

    return SRVGGNetCompact(3, 3, 64, 32, scale, "prelu")


def span(height: int, width: int, scale: int = 4) -> nn.Module:
    from spandrel.architectures.SPAN import SPAN

    return SPAN(num_in_ch=3, num_out_ch=3, feature_channels=48, upscale=scale)
