"""Nothing old passes for a result, nothing private gets out, and nothing is left out in silence."""

import os
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin
from PIL.ExifTags import GPS, IFD, Base

from mat_arch import upscale_image
from mat_arch.errors import InputError
from mat_arch.images import writing
from mat_arch.weights.checkpoints import write_checkpoint
from tests.tiny import ROOT
from tests.upscaling.test_command import make, widths
from tests.upscaling.tools import doubled, filter_net, noise, random_net


def save_weights(net, path="other.pth"):
    write_checkpoint(path, {"params": net.state_dict()}, net.config)
    return path


def damage_the_middle(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


CHANGES = {
    "input": lambda out: Image.fromarray(255 - noise(30, 30)).save("a.png"),
    "weights": lambda out: ("--weights", save_weights(random_net())),
    "ensemble": lambda out: ("--self-ensemble",),
    "tiles": lambda out: ("--tile", 16),
    "metadata": lambda out: ("--keep-metadata",),
    "cut off": lambda out: os.truncate(out, out.stat().st_size - 9),
    "one bit": damage_the_middle,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "tif", "bmp"])
def test_an_output_is_done_only_if_it_is_whole_and_from_the_same_job(upscale, suffix, change):
    Image.fromarray(noise(30, 30)).save("a.png")
    out = Path(f"big.{suffix}")
    upscale("a.png", "-o", out)
    assert "1 there already" in upscale("a.png", "-o", out)
    flags, before = CHANGES[change](out) or (), out.read_bytes()
    assert f"{out} " in upscale("a.png", "-o", out, *flags, fails=True)
    assert out.read_bytes() == before


def test_a_file_that_appears_during_the_run_is_not_replaced(upscale, monkeypatch):
    make("a.png")
    write = writing._WRITERS["PNG"]
    monkeypatch.setitem(writing._WRITERS, "PNG", lambda *given: (write(*given), Path("big.png").write_text("theirs")))
    assert "big.png" in upscale("a.png", "-o", "big.png", fails=True)
    assert Path("big.png").read_text() == "theirs"


def test_results_are_inputs_only_without_their_sources(upscale):
    make("in/a.png", "in/b.bmp")
    for out in "one", "two", "one":
        upscale("in", "-o", f"in/{out}")
    assert widths("in/one") == widths("in/two") == {"a.png": 1, "b.bmp": 2}
    upscale("in/one", "-o", "again")
    assert widths("again") == {"a.png": 2, "b.bmp": 4}


def test_the_temporary_file_of_a_killed_run_goes_but_that_of_a_live_one_stays(upscale):
    make("a.png")
    upscale("a.png", "-o", "out")
    script = "import pathlib, mat_arch.utils.files as f\nwith f.atomic_write(pathlib.Path('out/b')): print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"PYTHONPATH": str(ROOT)}}
    with subprocess.Popen([sys.executable, "-uc", script], **pipes) as writer:
        writer.stdout.readline()
        upscale("a.png", "-o", "out")
        assert len(list(Path("out").iterdir())) == 2
        writer.kill()
    upscale("a.png", "-o", "out")
    assert widths("out") == {"a.png": 1}


def test_a_replaced_file_keeps_its_permissions(upscale):
    make("a.png", "big.png")
    Path("big.png").chmod(0o640)
    upscale("a.png", "-o", "big.png", "--overwrite")
    assert Path("big.png").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
def test_place_and_device_are_dropped_unless_asked_and_authorship_stays(upscale, suffix):
    exif = Image.Exif()
    exif.update({Base.Artist: "Ann", Base.Copyright: "Ann's", Base.HostComputer: "SECRET", Base.Model: "SECRET"})
    exif[IFD.Exif] = {Base.BodySerialNumber: "SECRET", Base.LensSerialNumber: "SECRET", Base.MakerNote: b"SECRET"}
    exif[IFD.GPSInfo] = {GPS.GPSMapDatum: "SECRET"}
    Image.fromarray(noise(4, 4)).save("a.jpg", exif=exif)
    upscale("a.jpg", "-o", f"plain.{suffix}")
    upscale("a.jpg", "-o", f"kept.{suffix}", "--keep-metadata")
    assert [Path(f"{name}.{suffix}").read_bytes().count(b"SECRET") for name in ("plain", "kept")] == [0, 6]
    assert dict(Image.open(f"plain.{suffix}").getexif()) == {Base.Artist: "Ann", Base.Copyright: "Ann's"}
    results = [upscale_image(Image.open("a.jpg"), filter_net(), keep_metadata=keep) for keep in (False, True)]
    assert [result.info["exif"].count(b"SECRET") for result in results] == [0, 6]


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "tif"])
@pytest.mark.parametrize("source", ["exif.jpg", "xmp.jpg", "text.png", "tags.tif"])
def test_copyright_survives_from_any_field_in_any_language(upscale, source, suffix):
    credit, image, exif, text = "© Zoë 猫", Image.fromarray(noise(4, 4)), Image.Exif(), PngImagePlugin.PngInfo()
    exif[Base.Copyright] = credit.encode()
    text.add_itxt("Copyright", credit)
    image.save("exif.jpg", exif=exif)
    image.save(
        "xmp.jpg", xmp=f'<a xmlns:dc="http://purl.org/dc/elements/1.1/"><dc:rights>{credit}</dc:rights></a>'.encode()
    )
    image.save("text.png", pnginfo=text)
    tifffile.imwrite("tags.tif", noise(4, 4), extratags=[(Base.Copyright, "s", 0, credit.encode())])
    upscale(source, "-o", f"big.{suffix}")
    assert Image.open(f"big.{suffix}").getexif()[Base.Copyright].encode("latin-1").decode() == credit


def test_the_profile_of_a_bmp_is_kept(upscale):
    header = struct.pack("<3i2H2I16x16x4s48xI3I", 124, 1, 1, 1, 24, 0, 4, b"DEBM", 4, 128, 7, 0)
    Path("a.bmp").write_bytes(b"BM" + struct.pack("<3I", 149, 0, 138) + header + b"\1\2\3\0profile")
    upscale("a.bmp", "-o", "big.png")
    assert Image.open("big.png").info["icc_profile"] == b"profile"


def test_links_neither_multiply_nor_leave_the_folder(upscale):
    make("top/in/z/a.png", "top/beside.png", "elsewhere/b.png")
    for link, target in {"self": ".", "up": "..", "z/back": "..", "alias": "z", "far": "../../elsewhere"}.items():
        Path("top/in", link).symlink_to(target)
    upscale("top/in", "-o", "out")
    assert widths("out") == {"z/a.png": 1, "far/b.png": 3}


def test_what_is_left_out_is_named(upscale, monkeypatch):
    make("in/a.png", "in/locked/b.png")
    Path("in/raw.NEF").touch()
    Path("in/loop.png").symlink_to("loop.png")
    Path("in/unmounted").symlink_to("nowhere")
    text = upscale("in", "-o", "out")
    assert "raw.NEF" in text and "unmounted" in text and "loop.png" in text

    def scandir(path, real=os.scandir):  # Permissions do not stop root.
        if Path(path).name == "locked":
            raise PermissionError(13, "Permission denied")
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    assert "locked: it cannot be entered" in upscale("in", "-o", "out", fails=True)


def test_an_output_that_is_not_finite_is_an_error(upscale):
    net = filter_net()
    net.fea_conv.weight *= 1e30
    net.upsampler[0].weight *= 1e30
    make("a.png")
    assert "not finite" in upscale("a.png", "-o", "b.png", "--weights", save_weights(net), fails=True)
    assert not Path("b.png").exists()
    with pytest.raises(InputError, match="not finite"):
        upscale_image(noise(3, 3), net)


def test_threads_that_share_a_network_keep_their_own_settings():
    net, pixels, inside, done = random_net(), noise(5, 5), threading.Event(), threading.Event()
    plain, plus = (upscale_image(pixels, net, self_ensemble=each) for each in (False, True))

    def pause(*_):
        if threading.current_thread() is not threading.main_thread():
            inside.set()
            done.wait(600)

    net.body.register_forward_pre_hook(pause)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(upscale_image, pixels, net, self_ensemble=True)
        inside.wait(600)
        meanwhile = upscale_image(pixels, net)
        done.set()
    np.testing.assert_allclose([meanwhile, other.result()], [plain, plus], atol=1)
    assert np.abs(plain.astype(int) - plus).max() > 2


def test_a_valid_file_in_another_layout_is_not_called_damaged(upscale):
    tifffile.imwrite("a.tif", np.zeros((4, 4, 3), np.float32), photometric="rgb")
    Path("a.jpg").write_bytes(imagecodecs.jpeg8_encode(np.zeros((8, 8, 3), np.uint16), bitspersample=12))
    Image.new("P", (4, 4)).save("a.bmp")
    content = Path("a.bmp").read_bytes()
    Path("a.bmp").write_bytes(content[:28] + b"\2" + content[29:])  # Two bits for each pixel.
    for name, kind in {"a.tif": "TIFF", "a.jpg": "JPEG", "a.bmp": "BMP"}.items():
        assert f"it is a {kind} in a layout that cannot be read" in upscale(name, "-o", "out", fails=True)
        os.truncate(name, Path(name).stat().st_size - 20)
        assert "cut off or damaged" in upscale(name, "-o", "out", fails=True)


def test_16_bit_planes_with_lzw_are_read(upscale):
    pixels = noise(4, 5, 3, np.uint16)
    tifffile.imwrite("a.tif", np.moveaxis(pixels, 2, 0), photometric="rgb", planarconfig="separate", compression="lzw")
    upscale("a.tif", "-o", "big.tif")
    np.testing.assert_array_equal(tifffile.imread("big.tif"), doubled(pixels))
