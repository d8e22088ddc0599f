"""Tests of the upscale command's output names, failures, second runs and torchrun ranks."""

import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from mat_arch.images import reading, writing
from mat_arch.upscale import memory, upscaler
from mat_arch.weights.checkpoints import write_checkpoint
from tests.upscaling.tools import doubled, noise, random_net


def make(*names):
    """Write an image for each name, with the widths 1, 2, 3 and so on."""
    for width, name in enumerate(names, 1):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise(3, width)).save(name)


def widths(folder):
    """Map every file in `folder` to the width of the input that it came from."""
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {path.relative_to(folder).as_posix(): Image.open(path).width // 2 for path in files}


def test_a_folder_is_mirrored_without_collisions(upscale):
    make("in/a.png", "in/a.jpg", "in/b.JPG", "in/süß 写真/my cat.v2.jpeg", "in/c.jpg", "in/C.jpeg", "in/d.TIF")
    Path("in/notes.txt").touch()
    assert "7 upscaled" in upscale("in", "-o", "größer")
    assert widths("größer") == {
        **{"a.png": 1, "a.jpg.png": 2, "b.png": 3, "süß 写真/my cat.v2.png": 4},
        **{"c.jpg.png": 5, "C.jpeg.png": 6, "d.TIF": 7},
    }


def test_a_name_does_not_depend_on_the_other_arguments(upscale):
    make("a.png", "a.jpg")
    upscale("a.jpg", "-o", "out")
    upscale("a.png", "-o", "out")
    assert widths("out") == {"a.png": 1, "a.jpg.png": 2}


def test_several_inputs_keep_what_tells_them_apart(upscale):
    make("x/a.png", "y/a.jpg", "x/b.png", "x/set/c.png", "y/set/c.png", "more/c.png")
    upscale("x/a.png", "y/a.jpg", "x/b.png", "x/b.png", "x/set", "y/set", "more", "-o", "out")
    assert widths("out") == {
        "x/a.png": 1,
        "y/a.png": 2,
        "b.png": 3,
        "x/set/c.png": 4,
        "y/set/c.png": 5,
        "more/c.png": 6,
    }


def test_a_collision_that_remains_is_reported(upscale):
    make("in/a.png", "in/a.jpg", "in/a.jpg.png")
    assert "Rename one" in upscale("in", "-o", "out", "--overwrite", fails=True)
    assert widths("out") == {"a.png": 1, "a.jpg.png": 2}


def test_bad_files_are_named_and_the_rest_are_done(upscale):
    make("in/a.png", "in/z.png")
    Path("in/empty.png").touch()
    Path("in/phone.heic").write_bytes(b"\0\0\0\x18ftypheic")
    Image.new("F", (2, 2)).save("in/float.tif")
    for suffix in ("png", "jpg", "tif", "webp", "bmp"):
        path = Path(f"in/cut-{suffix}.{suffix}")
        Image.fromarray(noise(40, 40)).save(path)
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    text = upscale("in", "absent.png", "-o", "out", fails=True)
    assert "2 upscaled, 9 failed" in text and widths("out") == {"in/a.png": 1, "in/z.png": 2}
    for path in {Path("absent.png"), *Path("in").iterdir()} - {Path("in/a.png"), Path("in/z.png")}:
        assert f"error: {path}: " in text


def test_a_failed_write_leaves_the_old_file_and_nothing_else(upscale, monkeypatch):
    def fill_the_disk(picture, file):
        file.write(b"half")
        raise OSError("No space left on device")

    make("a.png", "b.bmp")
    upscale("a.png", "-o", "out")
    monkeypatch.setitem(writing._WRITERS, "PNG", fill_the_disk)
    assert "a.png: No space left" in upscale("a.png", "b.bmp", "-o", "out", "--overwrite", fails=True)
    assert widths("out") == {"a.png": 1, "b.bmp": 2}


def test_a_second_run_continues_the_first(upscale):
    make("in/a.png", "in/b.jpg")
    upscale("in", "-o", "in/big")
    Path("in/big/b.png").unlink()
    before = Path("in/big/a.png").stat().st_ino
    assert "1 upscaled, 1 there already" in upscale("in", "-o", "in/big")
    assert widths("in/big") == {"a.png": 1, "b.png": 2} and Path("in/big/a.png").stat().st_ino == before
    assert "2 upscaled" in upscale("in", "-o", "in/big", "--overwrite")
    np.testing.assert_array_equal(Image.open("in/big/a.png"), doubled(noise(3, 1)))


def test_an_unrelated_file_at_the_output_path_is_reported(upscale):
    make("a.png", "other.png")
    before = Path("other.png").read_bytes()
    assert "other.png exists, and is not this image at ×2" in upscale("a.png", "-o", "other.png", fails=True)
    assert Path("other.png").read_bytes() == before


@pytest.mark.parametrize(
    "arguments", ["in/a.png -o in/a.png", "in/a.png -o in", "in -o in/../in", "in/a.png -o link", "link/a.png -o in"]
)
def test_an_input_is_never_overwritten(upscale, arguments):
    make("in/a.png")
    Path("link").symlink_to("in")
    before = Path("in/a.png").read_bytes()
    assert "Give another -o" in upscale(*arguments.split(), "--overwrite", fails=True)
    assert Path("in/a.png").read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in -o big.png", "Give -o a folder"),
        ("in/a.png -o big.gif", "cannot write this format"),
        ("in/a.png -o big.png --format jpg", "--format is for a folder"),
        ("in -o in/a.png/out", "not a writable folder"),
        ("empty -o out", "no images"),
        ("in -o out --scale 4", "upscales by 2, not 4"),
        ("in -o out --tile 0", "16 or more"),
        ("in -o out --weights absent.pth", "absent.pth: no such file"),
    ],
)
def test_bad_arguments(upscale, arguments, message):
    make("in/a.png")
    Path("empty").mkdir()
    assert message in upscale(*arguments.split(), fails=True)
    assert sorted(path.name for path in Path().iterdir()) == ["empty", "in"]


def test_a_result_too_large_for_the_memory_is_refused_before_decoding(upscale, monkeypatch):
    make("a.png")
    monkeypatch.setattr(memory, "free_memory", lambda device: 50)
    monkeypatch.delattr(reading, "decode")
    assert "GB of memory" in upscale("a.png", "-o", "out", fails=True)


def test_compare_puts_bicubic_on_the_left(upscale):
    ramp = Image.fromarray(np.tile(np.arange(0, 240, 20, np.uint8), (4, 1)))
    ramp.save("a.png")
    upscale("a.png", "-o", "big.png")
    upscale("a.png", "-o", "big.png", "--compare")
    left, right = np.hsplit(np.array(Image.open("big.png.compare.png")), 2)
    np.testing.assert_array_equal(right, doubled(ramp))
    np.testing.assert_allclose(left, ramp.resize((24, 8), Image.Resampling.BICUBIC), atol=1)


def test_self_ensemble_matches_the_networks_ensemble(upscale):
    net = random_net()
    write_checkpoint("random.pth", {"params": net.state_dict()}, net.config)
    make("a.png")
    upscale("a.png", "-o", "big.png", "--weights", "random.pth", "--self-ensemble")
    with torch.no_grad():
        expected = net.ensemble(torch.tensor(noise(3, 1)).permute(2, 0, 1)[None] / 255)[0].permute(1, 2, 0)
    np.testing.assert_allclose(Image.open("big.png"), expected.clamp(0, 1) * 255, atol=0.501)


def test_reading_and_writing_overlap_the_network(upscale, monkeypatch):
    """The write of the first, the network on the second and the read of the third all wait for each other."""
    meeting = threading.Barrier(3, timeout=600)

    def meet(owner, name, when):
        original = getattr(owner, name)

        def waiting(*arguments):
            if when(*arguments):
                meeting.wait()
            return original(*arguments)

        monkeypatch.setattr(owner, name, waiting)

    make("in/1.png", "in/2.png", "in/3.png")
    meet(writing, "write_picture", lambda picture, path, *_: path.stem == "1")
    meet(upscaler.Upscaler, "__call__", lambda self, pixels, _: pixels.shape[1] == 2)
    meet(reading, "decode", lambda image, _: image.width == 3)
    assert "3 upscaled" in upscale("in", "-o", "out")


def test_ranks_share_a_folder_and_a_failure_stops_none(tmp_path, repeating_weights, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make(*(f"in/{index}.png" for index in range(1, 6)))
    Path("in/0.png").touch()
    launch = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = f"{launch} --local-addr 127.0.0.1 -m mat_arch.upscale in -o out --overwrite --weights".split()
    run = subprocess.run([sys.executable, *command, repeating_weights], capture_output=True, text=True)
    assert run.returncode != 0 and run.stdout == "out: 5 upscaled, 1 failed\n", run.stderr
    assert "3/3 images" in run.stderr and widths("out") == {f"{index}.png": index for index in range(1, 6)}
