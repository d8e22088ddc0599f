"""Animations come out animated and lossless, with their timing."""

import struct
import zlib
from pathlib import Path

import imagecodecs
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


CLEAR, RED, GREEN, BLUE, HALF_RED, PURPLE = range(6)
COLOURS = np.array(
    [[0, 0, 0, 0], [255, 0, 0, 255], [0, 255, 0, 255], [0, 0, 255, 255], [255, 0, 0, 128], [128, 0, 127, 255]], np.uint8
)
UNSPECIFIED, KEEP, ERASE, RESTORE = range(4)  # What happens to a patch after it is shown, in GIF's numbers.


def write_gif(palette, *patches):
    """Write one row of 4 pixels. A patch is its colours, its left edge and its disposal."""
    content = b"GIF89a" + struct.pack("<2H3B", 4, 1, 0x81, BLUE, 0) + palette[:4, :3].tobytes()
    for indices, left, disposal in patches:
        options = {"duration": 40, "disposal": disposal} | ({"transparency": CLEAR} if CLEAR in indices else {})
        patch = Image.frombytes("P", (len(indices), 1), bytes(indices))
        content += b"".join(GifImagePlugin.getdata(patch, (left, 0), **options))
    Path("a.gif").write_bytes(content + b";")
    return "a.gif"


def write_apng(palette, *patches):
    """Write the same as a palette PNG, in which each patch is blended over the earlier ones."""
    chunks = [b"IHDR" + struct.pack(">2I5B", 4, 1, 8, 3, 0, 0, 0), b"acTL" + struct.pack(">2I", len(patches), 0)]
    chunks += b"PLTE" + palette[:, :3].tobytes(), b"tRNS" + palette[:, 3].tobytes()
    for index, (indices, left, disposal) in enumerate(patches):
        fields = max(2 * index - 1, 0), len(indices), 1, left, 0, 1, 25, max(disposal - 1, 0), 1
        chunks.append(b"fcTL" + struct.pack(">5I2H2B", *fields))
        chunks.append((b"fdAT" + (2 * index).to_bytes(4) if index else b"IDAT") + zlib.compress(bytes([0, *indices])))
    body = b"".join((len(each) - 4).to_bytes(4) + each + zlib.crc32(each).to_bytes(4) for each in [*chunks, b"IEND"])
    Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + body)
    return "a.png"


@pytest.mark.parametrize("writer", [write_gif, write_apng])
@pytest.mark.parametrize("is_grey", [False, True])
@pytest.mark.parametrize(
    ("patches", "expected"),
    [
        (
            [([1, 1, 0, 0], 0, KEEP), ([2, 2], 1, RESTORE), ([3], 0, ERASE), ([0, 0, 2], 1, KEEP)],
            [[1, 1, 0, 0], [1, 2, 2, 0], [3, 1, 0, 0], [0, 1, 0, 2]],
        ),
        ([([1, 1, 1, 1], 0, ERASE), ([0, 2, 2, 0], 0, KEEP)], [[1, 1, 1, 1], [0, 2, 2, 0]]),
        ([([1, 1, 1, 1], 0, RESTORE), ([2], 1, KEEP)], [[1, 1, 1, 1], [0, 2, 0, 0]]),
        (
            [([0, 1, 1, 1], 0, ERASE), ([2], 1, UNSPECIFIED), ([3], 2, KEEP)],
            [[0, 1, 1, 1], [0, 2, 0, 0], [0, 2, 3, 0]],
        ),
    ],
    ids=["each disposal", "an opaque start", "restoring the empty canvas", "an unspecified disposal"],
)
def test_disposal_and_transparency_are_applied(upscale, writer, is_grey, patches, expected):
    palette = COLOURS.copy()
    if is_grey:  # Pillow opens a GIF with this palette in another mode.
        palette[:, :3] = np.arange(len(palette))[:, None]
    name = writer(palette, *patches)
    upscale(name, "-o", "big.png")
    upscale(name, "-o", "big.webp")
    assert Image.open("big.png").mode == ("LA" if is_grey else "RGBA")
    for result in Image.open("big.png"), Image.open("big.webp"), upscale_image(Image.open(name), filter_net()):
        equal(play(result, "RGBA")[0], [doubled(palette[None, indices]) for indices in expected])


def test_a_half_transparent_palette_colour_is_blended(upscale):
    upscale(write_apng(COLOURS, ([BLUE, BLUE, CLEAR, CLEAR], 0, KEEP), ([HALF_RED] * 2, 1, KEEP)), "-o", "big.png")
    equal(play(Image.open("big.png"), "RGBA")[0][1], doubled(COLOURS[None, [BLUE, PURPLE, HALF_RED, CLEAR]]))


@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.webp"])
def test_the_callers_animation_still_plays(tmp_path, name):
    image = Image.open(write(tmp_path / name))
    image.load()
    upscale_image(image, filter_net())
    equal(image.convert("RGB"), FRAMES[0])
    equal(play(image)[0], FRAMES)


@pytest.mark.parametrize("target", ["big.png", "big.webp"])
def test_joining_equal_frames_keeps_the_time_for_which_browsers_show_them(upscale, target):
    content = Path(write_gif(COLOURS, *[([RED] * 4, 0, KEEP)] * 3, ([GREEN], 0, KEEP))).read_bytes()
    Path("a.gif").write_bytes(content.replace(b"\xf9\4\4\4", b"\xf9\4\4\1", 2))  # Two last 10 ms in place of 40.
    upscale("a.gif", "-o", target)
    assert play(Image.open(target))[1] == [100 + 100 + 40, 40]


def test_a_frame_longer_than_a_minute_fits_in_a_png(upscale):
    upscale(write("a.webp", duration=[70_001, 50, 65_535]), "-o", "big.png")
    assert play(Image.open("big.png"))[1] == pytest.approx([70_000, 50, 65_535])


@pytest.mark.parametrize("name", ["a.gif", "a.png"])
@pytest.mark.parametrize("count", [1, 3])
def test_the_function_names_a_file_that_is_closed_or_cut_off(tmp_path, name, count):
    path = write(tmp_path / name, FRAMES[:count])
    with Image.open(path) as closed:
        pass
    with pytest.raises(InputError, match="closed"):
        upscale_image(closed, filter_net())
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="cut off or damaged"):
        upscale_image(Image.open(path), filter_net())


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
    greys = np.array(FRAMES)[..., 0]
    Path("a.png").write_bytes(imagecodecs.apng_encode(greys * np.uint16(257), photometric=0))
    assert "using 8 bits" in upscale("a.png", "-o", "big.png")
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
