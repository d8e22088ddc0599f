"""Tests of tiling, and of the memory estimates that choose the tile size."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from mat_arch import MAT, load, upscale_image
from mat_arch.archs.mat_arch import LAB
from mat_arch.upscale import channel_means, memory, sampling, tiling
from mat_arch.upscale.upscaler import Upscaler
from tests.tiny import SHARED, TINY
from tests.upscaling.tools import TRAINED, doubled, filter_net, needs_shared, noise, random_net

CPU = torch.device("cpu")


def sizes_seen(net, max_pixels=np.inf, error=None):
    """Return a list that records the size of each input to `net`. An input above `max_pixels` raises `error`."""
    seen = []

    def look(module, inputs):
        if inputs[0][0, 0].numel() > max_pixels:
            raise error
        seen.append(tuple(inputs[0].shape[2:]))

    net.register_forward_pre_hook(look)
    return seen


@pytest.mark.parametrize(("height", "width", "tile"), [(129, 129, 128), (1, 257, 128), (65, 100, 16), (130, 70, 33)])
def test_tiles_give_the_whole_images_result_for_a_local_network(height, width, tile):
    net, pixels = filter_net([[0.1, 0.2, 0], [0, 0.3, 0.1], [0.2, 0, 0.1]]), noise(height, width) / 255
    progress = []
    tiled = Upscaler(net, tile, on_progress=progress.append)(pixels.astype(np.float32))
    np.testing.assert_allclose(tiled, upscale_image(pixels, net), atol=1e-6)
    assert len(progress) == -(-height // tile) * -(-width // tile)


def test_every_pixel_used_has_its_whole_window_in_the_tile():
    net, random = MAT(), np.random.default_rng(0)
    reach = 28  # The window size 9, at a dilation of 7.
    for length, tile in random.integers((1, 16), (700, 200), (300, 2)).tolist():
        for span in tiling.spans(length, tile, net):
            assert span.read.start <= max(span.used.start - reach, 0)
            assert min(span.used.stop + reach, length) <= span.read.stop <= length
            assert min(64, length) <= span.read.stop - span.read.start <= tile + 2 * (reach + 16)


def test_tiles_that_disagree_fade_into_each_other():
    result, levels = torch.full((1, 256, 256), torch.nan), iter([0.0, 1.0, 1.0, 0.0])
    spans = tiling.spans(128, 64, filter_net())

    def compute(rows, columns):
        return torch.full((1, 2 * (rows.stop - rows.start), 2 * (columns.stop - columns.start)), next(levels))

    def store(top, left, block):
        result[:, top : top + block.shape[1], left : left + block.shape[2]] = block

    tiling.blend_tiles(spans, spans, 2, compute, store)
    assert result[0, ::255, ::255].tolist() == [[0, 1], [1, 0]]
    assert max(result.diff(dim=axis).abs().max() for axis in (1, 2)) == pytest.approx(1 / 64)


@needs_shared
def test_trained_weights_show_no_seam():
    pixels = np.array(Image.open(SHARED / "data/Set14/LR_bicubic/X2/comicx2.png"))[:129] / 255
    net = load(TRAINED)
    assert np.abs(upscale_image(pixels, net, tile=128) - upscale_image(pixels, net)).max() < 1 / 255


def gated_net(channels=3, **options):
    """Return a random network of two groups, whose output depends strongly on its channel means."""
    torch.manual_seed(0)
    net = MAT(channels, channels, **TINY | {"num_block": 2}, upscale=2, **options).eval().requires_grad_(False)
    for group in net.body:
        for layer in (group.lab.net[0], group.lab.net[2], *group.lab.net[4].attention[1::2]):
            layer.weight *= 4
    net.upsampler[0].weight /= 4
    net.upsampler[0].bias += 0.5 * (channels == 1)  # Keeps the output from being clipped.
    return net


def dark_to_light(height=64, width=256):
    """Return stripes on a ramp, so that the means differ between tiles, between colours and between orientations."""
    ramp = np.linspace(0, 1, width)[:, None] * (0.9, 0.6, 0.2)
    return (ramp + 0.1 * (np.arange(height) % 4 < 2)[:, None, None]).astype(np.float32)


def tiling_error(pixels, net):
    return np.abs(upscale_image(pixels, net, tile=64) - upscale_image(pixels, net)).mean()


@pytest.mark.parametrize("options", [{}, {"backend": "torch"}, {"self_ensemble": True}, {"channels": 1}], ids=str)
def test_tiles_use_the_whole_images_channel_means(monkeypatch, options):
    net, pixels = gated_net(**options), dark_to_light()
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # A layer that leaves the fused kernels warns.
        shared = tiling_error(pixels, net)
    monkeypatch.setattr(channel_means, "can_share", lambda net: False)
    assert shared < tiling_error(pixels, net) / 4


def test_threads_can_tile_different_images_with_one_network():
    net, images = gated_net(), [dark_to_light(), dark_to_light() / 4]
    before = upscale_image(images[0], net)
    expected = [upscale_image(pixels, net, tile=64) for pixels in images]
    with ThreadPoolExecutor(2) as threads:
        np.testing.assert_array_equal(list(threads.map(Upscaler(net, 64), images)), expected)
    np.testing.assert_array_equal(upscale_image(images[0], net), before)


def test_an_edited_lab_sees_only_tiles():
    class Halved(LAB):
        def forward(self, x):
            return x + self.net(x) / 2

    net = MAT(**TINY, upscale=2, backend="torch").eval()
    net.body[0].lab = Halved(TINY["num_feat"], 1, 4, 3)
    seen = sizes_seen(net)
    upscale_image(noise(64, 128), net, tile=64)
    assert len(seen) == 2


def test_a_large_images_means_come_from_mosaics(monkeypatch):
    net, pixels = gated_net(), dark_to_light(96, 384)
    monkeypatch.setattr(sampling, "MAX_PIXELS", 30_000)
    shared = tiling_error(pixels, net)
    monkeypatch.setattr(channel_means, "can_share", lambda net: False)
    assert shared < tiling_error(pixels, net) / 4


@pytest.mark.parametrize(
    ("shape", "tile_shape"),
    [((1, 300), (1, 100)), ((340, 512), (202, 216)), ((1, 9000), (1, 216)), ((3000, 4000), (900, 90))],
)
def test_samples_cover_the_image_evenly_and_are_no_larger_than_a_tile(shape, tile_shape):
    coordinates = np.moveaxis(np.indices(shape, np.int16), 0, 2)
    samples = list(sampling.samples(coordinates, tile_shape, 64))
    sizes = np.array([sample.pixels.shape[:2] for sample in samples])
    assert (sizes >= 64).all() and (sizes <= np.maximum(tile_shape, 64)).all() and sizes.prod(1).sum() <= 300_000
    means = [sample.means(torch.from_numpy(sample.pixels).permute(2, 0, 1)[None]) for sample in samples]
    np.testing.assert_allclose(torch.stack(means).mean(0), (np.array(shape) - 1) / 2, rtol=0.01)


def test_mosaics_do_not_line_up_with_a_regular_pattern():
    bars = np.broadcast_to((np.arange(1039) % 64 < 32)[:, None], (300, 1039, 1))  # One bar for each cell of the grid.
    mosaics = [sample.pixels for sample in sampling.samples(bars, (256, 256), 64)]
    assert np.mean(mosaics) == pytest.approx(0.5, abs=0.05)


def test_the_whole_image_goes_at_once_unless_memory_is_short(monkeypatch):
    net, pixels, messages = filter_net(), noise(200, 300), []
    seen = sizes_seen(net)
    Upscaler(net, on_message=messages.append)(pixels)
    assert seen == [(200, 300)] and not messages

    seen.clear()
    monkeypatch.setattr(memory, "free_memory", lambda device: 30_000 * memory.bytes_per_pixel(net, is_fused=True))
    np.testing.assert_array_equal(Upscaler(net, on_message=messages.append)(pixels), doubled(pixels))
    assert max(map(np.prod, seen)) < 30_000 and "blended tiles" in messages[0]


def cpu_allocator_error():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    return caught.value


@pytest.mark.parametrize("error", [torch.cuda.OutOfMemoryError("CUDA"), MemoryError(), cpu_allocator_error()])
def test_running_out_of_memory_leads_to_smaller_tiles(error):
    net, pixels = filter_net(), noise(150, 260)
    sizes_seen(net, 12_000, error)
    np.testing.assert_array_equal(upscale_image(pixels, net), doubled(pixels))


@pytest.mark.parametrize("error", [RuntimeError("a bug"), MemoryError()])
def test_an_error_that_tiles_cannot_fix_is_not_swallowed(error):
    net = random_net()
    sizes_seen(net, 0, error)
    with pytest.raises(type(error)):
        upscale_image(noise(70, 70), net)


@pytest.mark.parametrize(
    ("membership", "root", "limit", "usage", "prefix", "unlimited"),
    [
        ("0::/pod/job", "", "memory.max", "memory.current", "", "max"),
        ("4:memory:/pod/job\n1:cpu:/", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_", 2**63),
    ],
)
@pytest.mark.parametrize("limited", ["", "pod", "pod/job"])
def test_a_containers_limit_counts(tmp_path, monkeypatch, membership, root, limit, usage, prefix, unlimited, limited):
    for group in ("", "pod", "pod/job"):
        folder = tmp_path / root / group
        folder.mkdir(exist_ok=True)
        (folder / limit).write_text(f"{4000 if group == limited else unlimited}\n")
        (folder / usage).write_text("1500\n")
        (folder / "memory.stat").write_text(f"anon 1000\n{prefix}inactive_file 500\n")
    (tmp_path / "membership").write_text(membership)
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "MEMBERSHIP", tmp_path / "membership")
    assert memory.free_memory(CPU) == 3000
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert memory.free_memory(CPU) == 1500


UNDER_A_LIMIT = """
import resource, psutil
from mat_arch.upscale.upscaler import Upscaler
from tests.upscaling.tools import doubled, filter_net, noise
upscaler, pixels = Upscaler(filter_net(), on_message=print), noise(1000, 1000)
upscaler(pixels[:100, :100])
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 250_000_000, -1))
assert (upscaler(pixels) == doubled(pixels)).all()
"""


@pytest.mark.skipif(not psutil.LINUX, reason="needs Linux's ulimit -d")
def test_the_chosen_tiles_fit_under_a_real_limit(pytestconfig):
    command = [sys.executable, "-c", UNDER_A_LIMIT]
    run = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath)
    assert run.returncode == 0, run.stderr
    assert "blended tiles" in run.stdout and "out of memory" not in run.stdout
