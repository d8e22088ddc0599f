"""Animations come out animated and lossless, with their timing."""

from pathlib import Path

import numpy as np
import pytest
from PIL import GifImagePlugin, Image, ImageSequence

from mat_arch import upscale_image
from mat_arch.errors import InputError
from mat_arch.images.reading import read_bgr
from mat_arch.upscale import memory
from tests.upscaling.tools import doubled, filter_net, noise

equal = np.testing.assert_array_equal
FRAMES = [np.roll(noise(5, 7), shift, axis=1) for shift in range(3)]


def write(path, frames=FRAMES, **options):
    first, *later = map(Image.fromarray, frames)
    first.save(path, save_all=True, append_images=later, **{"lossless": True, "duration": 50} | options)
    return path


def play(image, mode="RGB"):
    """Return the frames, with invisible pixels black, and their durations."""
    shown = [(np.array(frame.convert(mode)), frame.info["duration"]) for frame in ImageSequence.Iterator(image)]
    frames = np.array([frame for frame, _ in shown])
    return frames * (frames[..., 3:] > 0) if mode == "RGBA" else frames, [duration for _, duration in shown]


@pytest.mark.parametrize("target", ["png", "webp"])
@pytest.mark.parametrize("source", ["gif", "png", "webp"])
def test_frames_and_timing_are_kept_by_the_command_and_the_function(upscale, source, target):
    name = write(f"a.{source}", duration=[30, 0, 1200], loop=0)
    upscale(name, "-o", f"big.{target}")
    image = Image.open(name)
    image.seek(1)
    for result in Image.open(f"big.{target}"), upscale_image(image, filter_net()):
        frames, durations = play(result)
        equal(frames, [doubled(frame) for frame in FRAMES])
        assert durations == [30, 0, 1200] and result.info["loop"] == 0
    assert image.tell() == 1
    assert "1 there already" in upscale(name, "-o", f"big.{target}")


@pytest.mark.parametrize(
    ("name", "options", "plays"),
    [("a.gif", {}, 1), ("a.gif", {"loop": 2}, 3), ("a.png", {"loop": 2}, 2), ("a.webp", {"loop": 2}, 2)],
)
@pytest.mark.parametrize("target", ["big.png", "big.webp"])
def test_it_plays_as_often_as_before(upscale, name, options, plays, target):
    upscale(write(name, **options), "-o", target)
    assert Image.open(target).info["loop"] == plays


@pytest.mark.parametrize("target", ["big.png", "big.webp"])
def test_a_gifs_disposal_and_transparency_are_applied(upscale, target):
    colours = np.array([[0, 0, 0, 0], [255, 0, 0, 255], [0, 255, 0, 255], [0, 0, 255, 255]], np.uint8)

    def row(*indices):
        image = Image.frombytes("P", (len(indices), 1), bytes(indices))
        image.putpalette(colours[:, :3].tobytes())
        return image

    parts = GifImagePlugin.getheader(row(1, 1, 0, 0), info={"optimize": False, "loop": 0})[0]
    keep, clear, restore = 1, 2, 3
    steps = (row(1, 1, 0, 0), 0, keep), (row(2, 2), 1, restore), (row(3), 0, clear), (row(0, 0, 2), 1, keep)
    for image, left, disposal in steps:
        parts += GifImagePlugin.getdata(image, (left, 0), duration=40, disposal=disposal, transparency=0)
    Path("a.gif").write_bytes(b"".join(parts) + b";")
    upscale("a.gif", "-o", target)
    expected = [1, 1, 0, 0], [1, 2, 2, 0], [3, 1, 0, 0], [0, 1, 0, 2]
    equal(play(Image.open(target), "RGBA")[0], [doubled(colours[None, indices]) for indices in expected])


def test_a_repeated_frame_is_computed_once(tmp_path):
    net, calls, frames = filter_net(), [], FRAMES * 100
    forward = net.forward
    net.forward = lambda x: calls.append(1) or forward(x)
    result = upscale_image(Image.open(write(tmp_path / "a.png", frames)), net)
    equal(play(result)[0], [doubled(frame) for frame in frames])
    assert len(calls) == 3


def test_a_png_keeps_its_metadata_and_leaves_out_its_poster(upscale):
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x013B: "Ann"})
    upscale(write("a.png", default_image=True, exif=exif, icc_profile=b"profile"), "-o", "big.png", "--compare")
    result = Image.open("big.png")
    assert result.info["icc_profile"] == b"profile" and dict(result.getexif()) == {0x013B: "Ann"}
    equal(play(result)[0], [doubled(np.rot90(frame, -1)) for frame in FRAMES[1:]])
    equal(play(Image.open("big.png.compare.png"))[0][:, :, 10:], play(result)[0])


def test_an_avif_is_animated_too(upscale):
    greys = [frame[..., 0] for frame in FRAMES]
    upscale(write("a.avif", greys, quality=100, speed=10), "-o", "out")
    frames, durations = play(Image.open("out/a.png"), "L")
    equal(frames, [doubled(frame) for frame in greys])
    assert durations == [50] * 3


def test_16_bits_are_rounded_with_a_notice(upscale):
    greys = [frame[..., 0] for frame in FRAMES]
    assert "using 8 bits" in upscale(write("a.png", [grey * np.uint16(257) for grey in greys]), "-o", "big.png")
    equal(play(Image.open("big.png"), "L")[0], [doubled(grey) for grey in greys])


def test_what_cannot_take_an_animation_says_so(upscale, monkeypatch):
    for suffix in "jpg", "tif", "bmp":
        assert "cannot hold an animation" in upscale(write("a.gif"), "-o", f"big.{suffix}", fails=True)
    with pytest.raises(InputError, match=r"^a\.gif: it is an animation"):
        read_bgr(Path("a.gif").read_bytes(), "a.gif")
    monkeypatch.setattr(memory, "free_memory", lambda device: 10_000)  # Enough for a few frames.
    assert "GB of memory" in upscale(write("long.gif", FRAMES * 40), "-o", "big.png", fails=True)
    monkeypatch.delattr("mat_arch.upscale.function.from_pil")
    with pytest.raises(InputError, match="GB of memory"):
        upscale_image(Image.open("long.gif"), filter_net())
