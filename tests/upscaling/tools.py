"""Networks whose results are known, and images to give them."""

import struct

import numpy as np
import pytest
import torch

from mat_arch import MAT
from tests.tiny import SHARED, TINY

TRAINED = SHARED / "reference/published_format_x2.pth"
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="needs the benchmarks and a trained checkpoint")


def filter_net(kernel=((0, 0, 0), (0, 1, 0), (0, 0, 0)), channels=3):
    """Return a real MAT ×2 that filters with `kernel` and then repeats each pixel. By default it only repeats."""
    net = MAT(**TINY, num_in_ch=channels, num_out_ch=channels, upscale=2).eval().requires_grad_(False)
    for parameter in net.parameters():
        parameter.zero_()
    for channel in range(channels):
        net.fea_conv.weight[channel, channel] = torch.tensor(kernel)
        net.upsampler[0].weight[4 * channel : 4 * channel + 4, channel, 1, 1] = 1
    return net


def random_net():
    torch.manual_seed(0)
    return MAT(**TINY, upscale=2).eval()


def doubled(pixels):
    return np.asarray(pixels).repeat(2, axis=0).repeat(2, axis=1)


def noise(height, width, channels=3, dtype=np.uint8):
    """Return a random image. Its alpha, if any, is at least a half, so that every colour is visible."""
    peak = np.iinfo(dtype).max
    pixels = np.random.default_rng(height * width).integers(0, peak + 1, (height, width, channels), dtype)
    if channels in (2, 4):
        pixels[..., -1] |= peak // 2 + 1
    return pixels


def icc_profile(space, kind, connection, tags):
    header = struct.pack(">4x4xI4s4s4s12x4s28x3i", 0x02100000, kind, space, connection, b"acsp", 63190, 65536, 54061)
    table, data = len(tags).to_bytes(4), b""
    for name, body in tags.items():
        table += struct.pack(">4s2I", name, 132 + 12 * len(tags) + len(data), len(body))
        data += body + bytes(-len(body) % 4)
    profile = header.ljust(128, b"\0") + table + data
    return len(profile).to_bytes(4) + profile[4:]


def linear_grey_profile():
    return icc_profile(b"GRAY", b"mntr", b"XYZ ", {b"kTRC": b"curv" + bytes(8)})


def cmyk_profile():
    """Return a printer profile in which cyan prints as the grey of L* = 50.2, and every other ink as black."""
    ramp, identity = bytes(range(256)), (np.eye(3) * 65536).astype(">i4").tobytes()
    lab = b"".join(bytes([{0: 255, 8: 128}.get(corner, 0), 128, 128]) for corner in range(16))
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + ramp * 4 + lab + ramp * 3
    return icc_profile(b"CMYK", b"prtr", b"Lab ", {b"A2B0": table})
