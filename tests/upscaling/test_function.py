"""`upscale_image` on arrays and PIL images, and transparency."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from PIL.ExifTags import Base

from mat_arch import upscale_image
from mat_arch.errors import InputError
from tests.upscaling import png
from tests.upscaling.tools import doubled, filter_net, noise, random_net

BLUR = [[1 / 9] * 3] * 3


@pytest.mark.parametrize("network_channels", [1, 3])
@pytest.mark.parametrize("shape", [(5, 3), (1, 1, 1), (5, 3, 2), (5, 3, 3), (5, 3, 4)])
@pytest.mark.parametrize("dtype", ["u1", "u2", ">u2", "f4", "f8"])
def test_an_array_keeps_its_type_and_channels(network_channels, shape, dtype):
    pixels = noise(*(*shape, 1)[:3]).reshape(shape)
    pixels = (pixels / 255 if "f" in dtype else pixels).astype(dtype)[::-1]
    pixels.flags.writeable = False
    result = upscale_image(pixels, filter_net(channels=network_channels))
    np.testing.assert_allclose(result, doubled(pixels), atol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("mode", "becomes"),
    [*((mode, mode) for mode in ("L", "LA", "RGB", "RGBA", "I;16")), ("1", "L"), ("P", "RGB"), ("CMYK", "RGB")],
)
def test_a_pil_image_keeps_its_mode(mode, becomes):
    image = Image.fromarray(noise(4, 3, 4)[..., : 4 if "A" in mode else 3]).convert("L" if mode == "I;16" else mode)
    result = upscale_image(image := image.convert(mode), filter_net())
    assert result.mode == becomes
    np.testing.assert_array_equal(result, doubled(image.convert(becomes)))


def test_a_photograph_comes_back_upright_with_its_profile(tmp_path, repeating_weights):
    exif = Image.Exif()
    exif[Base.Orientation] = 6
    Image.fromarray(noise(4, 7)).save(tmp_path / "a.jpg", exif=exif, icc_profile=b"profile")
    image = Image.open(tmp_path / "a.jpg")
    result = upscale_image(image, repeating_weights)
    np.testing.assert_array_equal(result, doubled(ImageOps.exif_transpose(image)))
    assert result.info["icc_profile"] == b"profile" and Base.Orientation not in result.getexif()
    assert image.size == (7, 4) and image.getexif()[Base.Orientation] == 6


@pytest.mark.parametrize("outside", [0, 1])
def test_hidden_colours_leave_no_fringe(outside):
    pixels = np.full((24, 24, 4), (0, 0, 0, outside), np.uint8)
    pixels[8:16, 8:16] = 250, 200, 100, 255
    result = upscale_image(pixels, filter_net(BLUR))
    edge = result[..., 3] > 1
    assert ((result[..., 3] > 50) & (result[..., 3] < 200)).any()
    np.testing.assert_array_equal(np.unique(result[edge][:, :3], axis=0), [[250, 200, 100]])


def test_opaque_stays_opaque_and_clear_stays_clear_whatever_the_network_does():
    pixels = noise(12, 12, 4)
    pixels[:, :6, 3], pixels[:, 6:, 3] = 0, 255
    alpha = upscale_image(pixels, random_net())[..., 3]
    assert (alpha[:, :10] == 0).all() and (alpha[:, 14:] == 255).all()


@pytest.mark.parametrize("tile", [None, 16])
@pytest.mark.parametrize("alpha", [False, True])
def test_grey_stored_as_rgb_comes_out_as_the_grey_image_does(alpha, tile):
    grey = noise(20, 24, 1 + alpha)
    as_rgb = [0, 0, 0, 1][: 3 + alpha]
    expected = upscale_image(grey, random_net(), tile=tile)[..., as_rgb]
    np.testing.assert_array_equal(upscale_image(grey[..., as_rgb], random_net(), tile=tile), expected)


def test_grey_works_under_autocast():
    grey = noise(5, 3, 1)
    with torch.autocast("cpu", torch.bfloat16):
        np.testing.assert_array_equal(upscale_image(grey, filter_net()), doubled(grey))


def test_one_coloured_pixel_is_enough_to_keep_the_colours():
    pixels = noise(6, 5, 1)[..., [0, 0, 0]]
    pixels[-1, -1] = 10, 10, 11
    np.testing.assert_array_equal(upscale_image(pixels, filter_net()), doubled(pixels))


def test_the_network_is_left_as_it_was():
    net, pixels = random_net().train(), noise(5, 5)
    assert (upscale_image(pixels, net, self_ensemble=True) != upscale_image(pixels, net)).any()
    assert net.training and not net.self_ensemble


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("a.png", "NumPy array"),
        (np.zeros((3, 8, 8), np.uint8), "shape"),
        (np.zeros((0, 8), np.uint8), "8 × 0"),
        (np.zeros((8, 8), np.int64), "int64"),
        (np.full((8, 8), 255.0), "Scale them"),
        (np.full((8, 8), np.nan), "nan"),
    ],
)
def test_bad_images_are_refused(image, message):
    with pytest.raises(InputError, match=message):
        upscale_image(image, filter_net())


def test_a_transparent_colour_survives_pillows_cut_to_8_bits(tmp_path):
    path = png.write(tmp_path / "a.png", np.array([[[0] * 3, [65535] * 3]], np.uint16), tRNS=b"\xff" * 6)
    np.testing.assert_array_equal(upscale_image(Image.open(path), filter_net()).getchannel("A"), doubled([[255, 0]]))
