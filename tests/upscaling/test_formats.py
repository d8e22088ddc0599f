"""Images come out as they went in. The network repeats pixels, so every right value is known exactly."""

import io
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps
from PIL.ExifTags import IFD, Base

from tests.tiny import SHARED
from tests.upscaling import png
from tests.upscaling.tools import cmyk_profile, doubled, linear_grey_profile, needs_shared, noise

equal = np.testing.assert_array_equal
ICC = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
OUT = Path("out.png")


def pil(pixels):
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def write_tiff(path, pixels, planar=False, extra=2, **options):
    channels = pixels.shape[2]
    tifffile.imwrite(
        path,
        pixels[..., 0] if channels == 1 else np.moveaxis(pixels, 2, 0) if planar else pixels,
        planarconfig=None if channels == 1 else "separate" if planar else "contig",
        extrasamples=[extra] if channels in (2, 4) else None,
        **{"photometric": "rgb" if channels > 2 else "minisblack"} | options,
    )


@needs_shared
def test_pngsuite(upscale):
    sources = sorted((SHARED / "data/formats/pngsuite").glob("*.png"))
    assert "161 upscaled" in upscale(sources[0].parent, "-o", "out")
    for source in sources:
        target = Path("out", source.name)
        before, after = png.chunks(source), png.chunks(target)
        expected, result = doubled(png.read(source)), png.read(target)
        if before[b"IHDR"][9] == 3 and (expected[..., :2] == expected[..., 1:3]).all():  # a palette of greys
            expected = expected[..., 2:]
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype), source
        if expected.shape[2] in (2, 4):
            equal(result[..., -1], expected[..., -1], str(source))
            visible = expected[..., -1] > np.iinfo(expected.dtype).max / 64
            result, expected = result[visible], expected[visible]
        equal(result, expected, str(source))
        assert all(after.get(name) == before.get(name) for name in (b"gAMA", b"cHRM")), source


@pytest.mark.parametrize("size", [(1, 1), (1, 5), (7, 3)])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_png_keeps_channels_depth_and_colour_chunks(upscale, size, dtype, channels):
    pixels = noise(*size, channels, dtype)
    colour = {"gAMA": (100_000).to_bytes(4), "cICP": bytes([9, 16, 0, 1])}
    upscale(png.write(Path("in.png"), pixels, iCCP=b"p\0\0" + zlib.compress(ICC), **colour), "-o", OUT)
    equal(png.read(OUT), doubled(pixels), strict=True)
    assert all(png.chunks(OUT)[name.encode()] == data for name, data in colour.items())
    assert Image.open(OUT).info["icc_profile"] == ICC


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_an_interlaced_png_keeps_its_16_bits(upscale, channels):
    pixels = noise(9, 11, channels, np.uint16)
    upscale(png.write(Path("in.png"), pixels, interlaced=True), "-o", OUT)
    equal(png.read(OUT), doubled(pixels), strict=True)


@pytest.mark.parametrize("size", [(1, 1), (7, 3)])
@pytest.mark.parametrize(
    ("channels", "dtype", "layout"),
    [(channels, np.uint8, {}) for channels in (1, 2, 3, 4)]
    + [(channels, np.uint16, {"byteorder": order}) for channels in (1, 3, 4) for order in "<>"]
    + [(3, np.uint16, {"planar": True}), (4, np.uint16, {"planar": True, "compression": "zlib"})],
)
def test_tiff_keeps_channels_depth_and_profile(upscale, size, channels, dtype, layout):
    pixels = noise(*size, channels, dtype)
    write_tiff("in.tif", pixels, iccprofile=ICC, **layout)
    upscale("in.tif", "-o", "out")
    equal(np.atleast_3d(tifffile.imread("out/in.tif")), doubled(pixels), strict=True)
    image = Image.open("out/in.tif")
    assert image.info["icc_profile"] == ICC and len(image.getbands()) == channels


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_tiff_with_zero_for_white_or_multiplied_alpha(upscale, dtype):
    peak, grey = np.iinfo(dtype).max, noise(4, 5, 1, dtype)
    write_tiff("a.tif", grey, photometric="miniswhite")
    write_tiff("b.tif", np.full((2, 2, 4), (0, 17, peak // 3, peak // 3), dtype), extra=1)
    upscale("a.tif", "b.tif", "-o", "out", "--format", "png")
    equal(png.read(Path("out/a.png")), doubled(peak - grey))
    equal(png.read(Path("out/b.png"))[0, 0], (0, 51, peak, peak // 3))


@pytest.mark.parametrize("size", [(1, 1), (7, 3)])
@pytest.mark.parametrize(("suffix", "channels"), [("webp", 3), ("webp", 4), ("bmp", 1), ("bmp", 3), ("bmp", 4)])
def test_webp_and_bmp_are_lossless(upscale, size, suffix, channels):
    pixels = noise(*size, channels)
    if suffix == "bmp":
        cv2.imwrite("in.bmp", pixels[..., [2, 1, 0, 3][:channels]] if channels > 1 else pixels)
    else:
        pil(pixels).save("in.webp", lossless=True, icc_profile=ICC)
    upscale(f"in.{suffix}", "-o", "out")
    result = Image.open(f"out/in.{suffix}")
    equal(np.atleast_3d(result), doubled(pixels))
    assert result.info.get("icc_profile") == (ICC if suffix == "webp" else None)


@pytest.mark.parametrize("channels", [1, 3])
def test_jpeg_becomes_png_unless_asked(upscale, channels):
    pil(noise(9, 8, channels)).save("in.jpg", icc_profile=ICC, dpi=(300, 150))
    upscale("in.jpg", "-o", "out")
    upscale("in.jpg", "-o", "out", "--format", "jpg")
    expected = doubled(Image.open("in.jpg"))
    equal(Image.open("out/in.png"), expected)
    assert np.abs(np.array(Image.open("out/in.jpg"), int) - expected).mean() < 4
    for result in map(Image.open, ("out/in.png", "out/in.jpg")):
        assert result.info["icc_profile"] == ICC and result.info["dpi"] == pytest.approx((300, 150), abs=0.1)


@pytest.mark.parametrize("suffix", ["png", "tif", "bmp", "gif"])
@pytest.mark.parametrize(("mode", "becomes"), [("P", "RGB"), ("1", "L")])
def test_palette_and_one_bit(upscale, suffix, mode, becomes):
    image = pil(noise(5, 9)).convert(mode)
    image.save(f"in.{suffix}")
    upscale(f"in.{suffix}", "-o", OUT)
    equal(Image.open(OUT), doubled(image.convert(becomes)))


@pytest.mark.parametrize(("depth", "packed", "key"), [(1, 0b01000000, 1), (2, 0b00100000, 2), (4, 0x07, 7), (8, 0, 0)])
def test_a_transparent_grey_level(upscale, depth, packed, key):
    row = np.array([[[9], [0]]] if depth == 8 else [[[packed]]], np.uint8)
    upscale(png.write(Path("in.png"), row, depth, (2, 1), tRNS=key.to_bytes(2)), "-o", OUT)
    equal(png.read(OUT)[..., 1], doubled([[255, 0]]))


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_cmyk_becomes_rgb_through_its_profile(upscale, suffix):
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    cyan.save(f"plain.{suffix}")
    cyan.save(f"press.{suffix}", icc_profile=cmyk_profile())
    upscale(f"plain.{suffix}", f"press.{suffix}", "-o", "out", "--format", "png")
    assert Image.open("out/plain.png").getpixel((3, 3)) == pytest.approx((0, 255, 255), abs=1)
    press = Image.open("out/press.png")
    assert press.getpixel((3, 3)) == pytest.approx((119, 119, 119), abs=1)  # L* = 50.2 in sRGB
    assert ImageCms.ImageCmsProfile(io.BytesIO(press.info["icc_profile"])).profile.xcolor_space == "RGB "


@pytest.mark.parametrize("suffix", ["bmp", "webp"])
def test_a_profile_that_the_format_cannot_carry_is_applied(upscale, suffix):
    Image.new("LA", (2, 2), (55, 200)).save("in.png", icc_profile=linear_grey_profile())
    upscale("in.png", "-o", f"out.{suffix}")
    result = Image.open(f"out.{suffix}")
    assert result.getpixel((0, 0)) == pytest.approx((128, 128, 128, 200), abs=1)  # 55 / 255 of the light, in sRGB
    assert not result.info.get("icc_profile")


@pytest.mark.parametrize("kind", ["jpg", "png", "webp", "tif", "16.png", "16.tif", "grey.tif", "planar.tif"])
def test_orientation_is_applied_once(upscale, kind):
    Path("in").mkdir()
    deep = kind in ("16.png", "16.tif", "planar.tif")
    pixels = noise(3, 5, 1 if kind == "grey.tif" else 3)
    expected = {}
    for orientation in range(1, 9):
        path, exif = Path(f"in/{orientation}-{kind}.{kind[-4:].lstrip('.')}"), Image.Exif()
        exif[Base.Orientation] = orientation
        if kind.endswith("tif"):
            tags = [(Base.Orientation, "H", 1, orientation)]
            write_tiff(path, pixels * np.uint16(257) if deep else pixels, kind == "planar.tif", extratags=tags)
        elif deep:
            png.write(path, pixels * np.uint16(257), eXIf=exif.tobytes()[6:])
        else:
            pil(pixels).save(path, exif=exif, lossless=True)
        stored = pil(np.array(Image.open(path)) if kind == "jpg" else pixels)
        stored.getexif()[Base.Orientation] = orientation
        expected[Path("out", f"{path.stem}.png")] = np.atleast_3d(ImageOps.exif_transpose(stored))
    upscale("in", "-o", "out", "--format", "png")
    for path, shown in expected.items():
        equal(png.read(path), doubled(shown * np.uint16(257 if deep else 1)), str(path))
        assert Base.Orientation not in Image.open(path).getexif()


def test_the_rest_of_the_exif_stays_and_broken_exif_is_ignored(upscale):
    exif = Image.Exif()
    exif[Base.Artist], exif[Base.Orientation] = "Ann", 6
    exif[IFD.Exif] = {Base.DateTimeOriginal: "2020:01:02 03:04:05", Base.ExifImageWidth: 5}
    pil(noise(3, 5)).save("a.jpg", exif=exif, dpi=(200, 100))
    pil(noise(3, 5)).save("b.jpg", exif=b"Exif\0\0nonsense")
    upscale("a.jpg", "b.jpg", "-o", "out")
    a = Image.open("out/a.png")
    assert a.getexif()[Base.Artist] == "Ann" and a.info["dpi"] == pytest.approx((100, 200), abs=0.1)
    assert a.getexif().get_ifd(IFD.Exif) == {Base.DateTimeOriginal: "2020:01:02 03:04:05"}
    assert Image.open("out/b.png").size == (10, 6)


def test_several_pages_are_refused(upscale):
    pil(noise(4, 4)).save("book.tif", save_all=True, append_images=[pil(255 - noise(4, 4))])
    assert "book.tif: it has several pages or views (2 " in upscale("book.tif", "-o", "out", fails=True)
    assert not Path("out").exists()


def test_a_preview_is_not_a_page_but_a_stereo_pair_is(upscale):
    pil(noise(8, 6)).save("phone.jpg", "MPO", save_all=True, append_images=[pil(noise(4, 3))])
    with tifffile.TiffWriter("scan.tif") as file:
        file.write(noise(8, 6), photometric="rgb")
        file.write(noise(4, 3), photometric="rgb", subfiletype=1)
    upscale("phone.jpg", "scan.tif", "-o", "out")
    equal(Image.open("out/phone.png"), doubled(Image.open("phone.jpg")))
    equal(Image.open("out/scan.tif"), doubled(noise(8, 6)))

    data = Path("phone.jpg").read_bytes()
    second = data.index((0x030000).to_bytes(4, "little"), data.index(b"MPF\0") + 50) + 16  # its entry in the index
    Path("stereo.jpg").write_bytes(data[:second] + (0x020002).to_bytes(4, "little") + data[second + 4 :])
    assert "stereo.jpg: it has several pages or views" in upscale("stereo.jpg", "-o", "out", fails=True)


@pytest.mark.parametrize(
    ("pixels", "chunks", "output", "lost"),
    [
        (noise(2, 2, 4), {}, "out.jpg", "transparency"),
        (noise(2, 2, 3, np.uint16), {}, "out.webp", "16 bits"),
        (noise(2, 2), {"gAMA": (100_000).to_bytes(4)}, "out.tif", "gamma"),
        (noise(1, 8192), {}, "out.webp", "16,384 pixels"),
    ],
)
def test_a_format_that_would_lose_something_is_refused(upscale, pixels, chunks, output, lost):
    assert lost in upscale(png.write(Path("in.png"), pixels, **chunks), "-o", output, fails=True)
    assert not Path(output).exists()


def test_jpeg_takes_sixteen_bits_and_an_opaque_alpha(upscale):
    upscale(png.write(Path("in.png"), np.full((4, 4, 2), (100 * 257, 65535), np.uint16)), "-o", "out.jpg")
    equal(Image.open("out.jpg"), np.full((8, 8), 100))


@pytest.mark.parametrize("side", [12_500, 100_000])
def test_too_many_pixels_are_refused_from_the_header(upscale, side):
    png.write(Path("vast.png"), noise(1, 1), size=(side, side))  # Decoding it would call it damaged.
    assert "150,000,000 pixels" in upscale("vast.png", "-o", OUT, fails=True)


def test_a_palette_of_greys_is_grey_unless_it_has_an_rgb_profile(upscale):
    image = pil(noise(2, 2, 1)).convert("P")
    image.save("a.png")
    image.save("b.png", icc_profile=ICC)
    upscale("a.png", "b.png", "-o", "out")
    assert [Image.open(f"out/{name}.png").mode for name in "ab"] == ["L", "RGB"]
