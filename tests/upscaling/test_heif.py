"""HEIC and AVIF come in with their depth, orientation, alpha and colours, wherever images do."""

import io
import struct
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps
from PIL.ExifTags import Base

from mat_arch import upscale_image
from mat_arch.data.stores import open_store
from mat_arch.errors import InputError
from mat_arch.images.reading import read_bgr
from mat_arch.prepare import main as prepare
from tests.upscaling import png
from tests.upscaling.tools import doubled, filter_net, noise

equal = np.testing.assert_array_equal
OUT = Path("out.png")
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
LOSSLESS_HEIC = {"quality": -1, "chroma": 444, "matrix_coefficients": 0}


def write(path, pixels, depth=8, primaries=1, transfer=13, **heic_options):
    """Write samples of `depth` bits without loss."""
    if Path(path).suffix == ".avif":
        colours = {"primaries": primaries, "transfer": transfer}
        Path(path).write_bytes(imagecodecs.avif_encode(pixels, 100, speed=10, bitspersample=depth, **colours))
        return path
    mode = {1: "L", 3: "RGB", 4: "RGBA"}[pixels.shape[2]] + f";{depth}" * (depth > 8)
    options = LOSSLESS_HEIC | {"color_primaries": primaries, "transfer_characteristics": transfer} | heic_options
    pillow_heif.from_bytes(mode, pixels.shape[1::-1], pixels.tobytes()).save(path, **options)
    return path


def opened(path):
    return Image.open(path) if path.endswith("avif") else pillow_heif.HeifImageFile(path)


@pytest.mark.parametrize("name", ["a.heic", "a.avif"])
@pytest.mark.parametrize(("channels", "depth"), [(1, 8), (3, 8), (4, 8), (1, 10), (3, 10), (4, 10), (3, 12)])
def test_depth_and_alpha_are_kept_by_the_command_and_the_function(upscale, name, channels, depth):
    pixels = noise(9, 14, channels) if depth == 8 else noise(9, 14, channels, np.uint16) >> (16 - depth)
    pixels[0, 0] = 2**depth - 1
    upscale(write(name, pixels, depth), "-o", OUT)
    result = png.read(OUT)
    assert result.dtype == pixels.dtype and (result[0, 0] == np.iinfo(result.dtype).max).all()
    np.testing.assert_allclose(result / np.iinfo(result.dtype).max, doubled(pixels) / (2**depth - 1), atol=1e-5)
    equal(upscale_image(opened(name), filter_net()), Image.open(OUT))


@pytest.mark.parametrize("name", ["a.heic", "a.avif"])
@pytest.mark.parametrize("orientation", [2, 5, 6])
def test_the_rotation_is_applied_once_and_the_profile_kept(upscale, name, orientation):
    image, exif = Image.fromarray(noise(6, 10, 1)[..., 0]), Image.Exif()
    exif[Base.Orientation] = image.getexif()[Base.Orientation] = orientation
    metadata = {"exif": exif.tobytes(), "icc_profile": b"profile"}
    if name == "a.avif":
        image.save(name, quality=100, **metadata)
    else:
        write(name, np.atleast_3d(image), **metadata)
    upscale(name, "-o", OUT, "--keep-metadata")
    for result in Image.open(OUT), upscale_image(opened(name), filter_net()):
        equal(result, doubled(ImageOps.exif_transpose(image)))
        assert result.info["icc_profile"] == b"profile" and Base.Orientation not in result.getexif()


def test_a_grid_is_joined_and_only_the_primary_image_is_used(upscale):
    pixels = noise(70, 130)
    file = pillow_heif.from_bytes("RGB", (8, 8), bytes(192))
    file.add_frombytes("RGB", (130, 70), pixels.tobytes())
    file.save("a.heic", primary_index=1, tile_size=64, **LOSSLESS_HEIC)
    assert pillow_heif.open_heif("a.heic").info["tiling"]
    assert "a.heic: using the primary one of its" in upscale("a.heic", "-o", OUT)
    equal(Image.open(OUT), doubled(pixels))


def test_the_crop_of_an_avif_is_applied_before_its_rotation(upscale):
    pixels, exif = noise(10, 12, 1), Image.Exif()
    exif[Base.Orientation] = 5  # It is stored as two properties, the first of which becomes the crop.
    Image.fromarray(pixels[..., 0]).save("a.avif", quality=100, exif=exif)
    crop = struct.pack(">I4s8i", 40, b"clap", 6, 1, 4, 1, 1, 1, -1, 1)  # 6 × 4, 1 right of the centre and 1 above
    content = bytearray(Path("a.avif").read_bytes())
    start, growth = content.index(b"irot") - 4, len(crop) - 9
    content[start : start + 9] = crop
    for field in (*(content.index(box) - 4 for box in (b"meta", b"iprp", b"ipco")), content.index(b"iloc") + 18):
        content[field : field + 4] = (int.from_bytes(content[field : field + 4]) + growth).to_bytes(4)
    Path("a.avif").write_bytes(content)
    upscale("a.avif", "-o", OUT)
    equal(png.read(OUT), doubled(pixels[2:6, 4:10][::-1]))


@pytest.mark.parametrize("name", ["a.heic", "a.avif"])
@pytest.mark.parametrize(
    ("primaries", "transfer", "stored", "shown"),
    [
        (12, 13, (234, 51, 35), (255, 0, 0)),  # sRGB's red in Display P3
        (1, 8, (55, 55, 55), (128, 128, 128)),  # linear
        (9, 16, (106, 106, 106), (124, 124, 124)),  # PQ: 38.9 cd/m², a fifth of HDR's white
        (9, 18, (97, 97, 97), (101, 101, 101)),  # HLG: the grey card of BT.2408, 26 cd/m²
    ],
)
def test_colour_codes_become_a_profile(upscale, name, primaries, transfer, stored, shown):
    upscale(write(name, np.full((8, 8, 3), stored, np.uint8), 8, primaries, transfer), "-o", OUT)
    for result in Image.open(OUT), upscale_image(opened(name), filter_net()):
        in_srgb = ImageCms.profileToProfile(result, io.BytesIO(result.info["icc_profile"]), SRGB)
        assert result.getpixel((0, 0)) == stored and in_srgb.getpixel((0, 0)) == pytest.approx(shown, abs=3)
    assert png.chunks(OUT).get(b"cICP") == (bytes([9, transfer, 0, 1]) if transfer > 13 else None)


@pytest.mark.parametrize("name", ["a.heic", "a.avif"])
def test_a_file_that_is_cut_off_is_named(upscale, name):
    content = Path(write(name, noise(20, 20))).read_bytes()
    for length in (30, len(content) - 200):
        Path(name).write_bytes(content[:length])
        assert f"{name}: cut off or damaged" in upscale(name, "-o", OUT, fails=True)
        with pytest.raises(InputError, match=f"{name} is damaged"):
            read_bgr(content[:length], name)


def test_prepare_and_dataset_folders_read_them(tmp_path):
    (tmp_path / "hr").mkdir()
    for name in "a.HEIC", "b.avif":
        write(tmp_path / "hr" / name, noise(12, 16))
    prepare(["benchmark", str(tmp_path / "hr"), str(tmp_path / "set"), "--scale", "2"])
    store = open_store(tmp_path / "hr")
    for name in "ab":
        assert store.size(name) == (12, 16)
        equal(store.image(name)[..., ::-1], noise(12, 16))
        equal(png.read(tmp_path / f"set/GTmod2/{name}.png"), noise(12, 16))
