"""Translating the "nclx" colour codes of HEIC and AVIF (ITU-T H.273) for formats that have ICC profiles instead."""

from typing import Any

import imagecodecs
import numpy as np

_BT709, _UNSPECIFIED, _PQ, _HLG = 1, 2, 16, 18
_GAMMAS = {4: 2.2, 5: 2.8, 8: 1.0}
_HDR_WHITE = 203  # In cd/m², on a display whose peak is 1,000 (ITU-R BT.2408).
_BT709_POINTS = (0.64, 0.33, 0.3, 0.6, 0.15, 0.06, 0.3127, 0.329)  # x and y of red, green, blue and white


def icc_profile(nclx: dict[str, Any], is_grey: bool) -> bytes | None:
    """Return the ICC profile for pillow-heif's `nclx_profile`, or None if browsers show the colours as sRGB."""
    transfer, has_srgb_primaries = nclx["transfer_characteristics"], nclx["color_primaries"] in (_BT709, _UNSPECIFIED)
    if (is_grey or has_srgb_primaries) and transfer not in (_PQ, _HLG, *_GAMMAS):
        return None
    points = [nclx[f"color_primary_{name}_{axis}"] for name in ("red", "green", "blue", "white") for axis in "xy"]
    points = points if all(points) else list(_BT709_POINTS)  # libheif gives zeros for unspecified primaries.
    curve = (_to_linear(np.linspace(0, 1, 1024), transfer) * 65535).round().astype(np.uint16)
    kind: Any = "gray" if is_grey else "rgb"
    return imagecodecs.cms_profile(kind, whitepoint=points[6:], primaries=points[:6], transferfunction=curve)


def png_chunks(nclx: dict[str, Any]) -> dict[bytes, bytes]:
    """Return the cICP chunk that marks a PNG as HDR, if `nclx` is. Viewers that know it prefer it to the profile."""
    primaries, transfer = nclx["color_primaries"], nclx["transfer_characteristics"]
    codes = bytes([_BT709 if primaries == _UNSPECIFIED else primaries, transfer, 0, 1])  # RGB, at full range
    return {b"cICP": codes} if transfer in (_PQ, _HLG) else {}


def _to_linear(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Return the light in [0, 1] for a signal. A profile ends at white, so HDR highlights are compressed into it."""
    if transfer == _PQ:
        power = signal ** (1 / 78.84375)
        nits = 10_000 * ((power - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
    elif transfer == _HLG:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        nits = 1000 * scene**1.2
    elif transfer in _GAMMAS:
        return signal ** _GAMMAS[transfer]
    else:  # sRGB's curve, which browsers also use for video's.
        return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    light = nits / _HDR_WHITE
    return np.where(light <= 0.5, light, 0.5 + 0.5 * np.tanh(2 * light - 1))
