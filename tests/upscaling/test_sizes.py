"""Any output size: the nearest weights that reach it, and one resizing."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import Base

from mat_arch import upscale_image
from mat_arch.errors import InputError
from mat_arch.images import reading
from mat_arch.upscale import main
from tests.upscaling.tools import doubled, filter_net, noise


def lanczos(pixels, size):
    return Image.fromarray(pixels).resize(size, Image.Resampling.LANCZOS)


@pytest.mark.parametrize(
    ("key", "value", "network", "size"),
    [
        ("scale", 1.5, 2, (15, 11)),
        ("scale", 2.1, 3, (21, 15)),
        ("scale", 8, 4, (80, 56)),
        ("width", 30, 3, (30, 21)),
        ("height", 4, 2, (6, 4)),
    ],
)
def test_the_nearest_weights_that_reach_the_size_are_used(tmp_path, key, value, network, size):
    pixels = noise(7, 10)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    main([str(tmp_path / "a.png"), "-o", str(tmp_path / "big.png"), f"--{key}", str(value)])
    expected = lanczos(upscale_image(pixels, f"MAT_light_real_x{network}"), size)
    np.testing.assert_array_equal(Image.open(tmp_path / "big.png"), expected)
    np.testing.assert_array_equal(upscale_image(pixels, **{key: value}), expected)


def test_the_width_is_that_of_the_upright_image_and_both_sides_stretch(upscale):
    exif = Image.Exif()
    exif[Base.Orientation] = 6
    Image.fromarray(noise(4, 8)).save("a.png", exif=exif)
    upscale("a.png", "-o", "narrow.png", "--width", 10)
    upscale("a.png", "-o", "wide.png", "--width", 30, "--height", 5, "--compare")
    upright = doubled(np.rot90(noise(4, 8), -1))
    np.testing.assert_array_equal(Image.open("narrow.png"), lanczos(upright, (10, 20)))
    np.testing.assert_array_equal(Image.open("wide.png"), lanczos(upright, (30, 5)))


@pytest.mark.parametrize(
    ("flags", "is_stretched"),
    [("--width 20 --height 20", True), ("--width 15 --height 10", False), ("--height 3", False)],
)
def test_stretching_is_reported(upscale, flags, is_stretched):
    Image.fromarray(noise(7, 10)).save("a.png")
    assert ("a.png: stretching 10 × 7" in upscale("a.png", "-o", "big.png", *flags.split())) == is_stretched


@pytest.mark.parametrize(("dtype", "peak"), [(np.uint8, 255), (np.uint16, 65535), (np.float32, 1)])
@pytest.mark.parametrize("width", [18, 60])
def test_resizing_keeps_the_type_the_range_and_flat_alpha(dtype, peak, width):
    pixels = np.zeros((4, 12, 2), dtype)
    pixels[:, 3:9, 1] = pixels[:, 6:, 0] = peak
    grey, alpha = upscale_image(pixels, filter_net(), width=width)[0].T
    assert grey.dtype == dtype and (grey.min(), grey.max()) == (0, peak)
    assert grey[: width // 2 - 2].max() < peak / 8 and grey[width // 2 + 2 :].min() > peak * 7 / 8
    assert (alpha[width // 3 : -width // 3] == peak).all() and not alpha[: width // 6].any()


def test_resizing_keeps_16_bits():
    assert (upscale_image(np.full((3, 3), 1001, np.uint16), filter_net(), width=5) == 1001).all()


@pytest.mark.parametrize("flags", ["", "--width 13", "--height 12", "--width 12 --height 9"])
def test_an_output_of_another_size_does_not_count_as_done(upscale, flags):
    Image.fromarray(noise(4, 4)).save("a.png")
    upscale("a.png", "-o", "big.png", "--width", 12)
    assert "1 there already" in upscale("a.png", "-o", "big.png", "--width", 12)
    assert "other weights, size or settings" in upscale("a.png", "-o", "big.png", *flags.split(), fails=True)


def test_two_scales_on_the_same_weights_are_told_apart(tmp_path):
    Image.fromarray(noise(4, 4)).save(tmp_path / "a.png")
    arguments = [str(tmp_path / "a.png"), "-o", str(tmp_path / "big.png"), "--scale"]
    main([*arguments, "1.5"])
    with pytest.raises(SystemExit):
        main([*arguments, "2"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        *((f"--scale={value}", "above 0") for value in (0, -2, "nan", "inf", 1e9)),
        *((f"--width={value}", "whole number") for value in (0, 10**30)),
        ("--scale 2 --height 9", "cannot be combined"),
        ("--scale 1.5", "upscales by 2, not 1.5"),
        ("--width 1000000", "GB of memory"),
    ],
)
def test_a_bad_size_is_refused_before_decoding(upscale, monkeypatch, flags, message):
    Image.fromarray(noise(4, 4)).save("a.png")
    monkeypatch.delattr(reading, "decode")
    assert message in upscale("a.png", "-o", "out", *flags.split(), fails=True)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("size", "message"),
    [({"scale": 3}, "by 2, not 3"), ({"scale": "2"}, "a number"), ({"width": 9.5}, "whole"), ({"width": 10**6}, "GB")],
)
def test_the_function_refuses_them_too(size, message):
    with pytest.raises(InputError, match=message):
        upscale_image(noise(4, 4), filter_net(), **size)
