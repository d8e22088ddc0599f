"""LAM, the ERF and the visual comparison."""

import csv
import shlex

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from scipy.ndimage import gaussian_filter
from skimage import color, data, metrics
from torch import nn

import mat_arch
from mat_arch.analyze import main
from mat_arch.analyze.erf import covering_side, receptive_field
from mat_arch.analyze.lam import attribute, diffusion_index
from mat_arch.analyze.models import AnalyzedModel
from mat_arch.images.resize import downscale
from mat_arch.optim.interpolating_start import start_by_interpolating
from mat_arch.weights.checkpoints import write_checkpoint
from tests.tiny import TINY

PHOTO = data.astronaut()[40:200, 150:330]
SWINIR = {"upscale": 2, "window_size": 8, "depths": [2], "num_heads": [2], "embed_dim": 8}


def tiny_mat(scale=2):
    torch.manual_seed(0)
    net = mat_arch.MAT(**TINY, upscale=scale)
    start_by_interpolating(net)
    return net.eval()


def box_filters(depth):
    """Return a stack of 3 × 3 convolutions whose weights are all 1 / 27."""
    net = nn.Sequential(*(nn.Conv2d(3, 3, 3, padding=1, bias=False) for _ in range(depth)))
    for weight in net.parameters():
        nn.init.constant_(weight, 1 / 27)
    return AnalyzedModel("sums", net, 1)


def test_attributions_sum_to_the_change_in_the_detector():
    net, low = tiny_mat(), PHOTO[40:104, 40:104]

    def edges(image):
        y = net(torch.tensor(image / 255).float().permute(2, 0, 1)[None])[0].detach().numpy()
        return np.hypot(np.diff(y, axis=1)[:, 40:56, 50:66], np.diff(y, axis=2)[:, 40:56, 50:66]).sum()

    change = edges(low) - edges(gaussian_filter(low.astype(float), 1.2, mode="mirror", radius=4, axes=(0, 1)))
    coarse, found = (attribute(AnalyzedModel("mat", net, 2), low, 50, 40, steps) for steps in (25, 50))
    assert change > 1
    assert found.change == pytest.approx(change, rel=1e-4)
    # A Riemann sum's error halves with its step, so this is the sum along a continuous path.
    assert 2 * found.pixels.sum() - coarse.pixels.sum() == pytest.approx(change, rel=0.005)


def test_attributions_are_finite_where_the_image_is_flat_and_zero_out_of_reach():
    low = np.zeros((40, 40, 3), np.uint8)
    low[:, 24:] = 255  # The patch's left part stays black, whatever the blur.
    pixels = attribute(box_filters(1), low, 10, 12).pixels
    assert np.isfinite(pixels).all()
    assert pixels[11:30, 9:28].any()
    pixels[11:30, 9:28] = 0
    assert not pixels.any()


def test_the_diffusion_index_is_that_of_ginis_mean_difference():
    values = np.random.default_rng(0).random((6, 7)) ** 4
    gini = np.abs(values.ravel() - values.reshape(-1, 1)).mean() / (2 * values.mean())
    assert diffusion_index(values) == pytest.approx(100 * (1 - gini))
    assert diffusion_index(np.ones((4, 4))) == pytest.approx(100)


@pytest.mark.parametrize(("depth", "size"), [(1, 16), (4, 16), (5, 21)])
def test_the_field_of_plain_convolutions_is_their_support(depth, size):
    field = receptive_field(box_filters(depth), [PHOTO[:size, :size], PHOTO[-size:, -size:]])
    support = np.zeros((size, size), bool)
    support[size // 2 - depth : size // 2 + depth + 1, size // 2 - depth : size // 2 + depth + 1] = True
    assert np.array_equal(field > 0, support)
    assert field[size // 2 - depth, size // 2 - depth] == pytest.approx(np.log10(1 + 3 / 9**depth), rel=1e-5)
    assert covering_side(field, 1 - 1e-9) == 2 * depth + 1


def test_the_covering_square_holds_more_than_the_threshold():
    assert [covering_side(np.ones((5, 5)), threshold) for threshold in (0.03, 0.04, 0.3, 0.5)] == [1, 3, 3, 5]
    assert covering_side(np.ones((6, 6)), 0.99) == 6


@pytest.fixture
def analyze(tmp_path, monkeypatch):
    """Create images, weights and option files, and return a function that runs the command and reads its CSV."""
    from basicsr.archs.swinir_arch import SwinIR

    monkeypatch.chdir(tmp_path)
    Image.fromarray(PHOTO).save("photo.png")
    Image.new("RGB", (64, 64), "grey").save("flat.png")
    for scale in (2, 3):
        net = tiny_mat(scale)
        write_checkpoint(f"x{scale}.pth", {"params": net.state_dict()}, net.config)
    keys = SWINIR | {"upsampler": "pixelshuffledirect"}
    write_checkpoint("swinir.pth", {"params": SwinIR(**keys).state_dict()}, None)
    opt = {"scale": 2, "network_g": {"type": "SwinIR", **keys}}
    (tmp_path / "untrained.yml").write_text(yaml.safe_dump(opt))
    (tmp_path / "swinir.yml").write_text(yaml.safe_dump(opt | {"path": {"pretrain_network_g": "swinir.pth"}}))

    def run(line):
        main(shlex.split(line))
        stem = tmp_path / "results/analyze" / line.split()[0]
        with Image.open(stem.with_suffix(".png")) as picture:
            assert np.asarray(picture).std() > 20
        return list(csv.DictReader(stem.with_suffix(".csv").read_text().splitlines()))

    return run


def test_lam_looks_at_the_patch_that_was_asked_for(analyze):
    rows = analyze("lam photo.png --patch 163 3 --size 21 --models x2.pth swinir.yml")
    assert [row["model"] for row in rows] == ["x2", "swinir"]
    corner = attribute(AnalyzedModel("mat", tiny_mat(), 2), downscale(PHOTO, 2)[:21, -21:], 163 - (180 - 42), 3)
    assert float(rows[0]["diffusion_index"]) == pytest.approx(diffusion_index(np.abs(corner.pixels)), abs=1e-3)


def test_erf_gives_sides_and_area_ratios(analyze):
    rows = analyze("erf photo.png flat.png --size 30 --models x2.pth swinir.yml --labels MAT '$winIR$'")
    assert [(row["model"], row["threshold"]) for row in rows[3:5]] == [("MAT", "0.99"), ("$winIR$", "0.2")]
    for row in rows:
        assert float(row["area_ratio_percent"]) == pytest.approx(int(row["side"]) ** 2 / 9, abs=1e-3)


def test_compare_scores_luma_without_the_border(analyze):
    bicubic, mat, _ = analyze("compare photo.png --region 30 20 50 40 --models x2.pth swinir.yml")
    ours, high = (color.rgb2ycbcr(x)[..., 0] for x in (mat_arch.upscale_image(downscale(PHOTO, 2), "x2.pth"), PHOTO))
    for key, cut in (("psnr", np.s_[2:-2, 2:-2]), ("region_psnr", np.s_[20:60, 30:80])):
        expected = metrics.peak_signal_noise_ratio(high[cut], ours[cut], data_range=255)
        assert float(mat[key]) == pytest.approx(expected, abs=1e-3)
    pillow = Image.fromarray(downscale(PHOTO, 2)).resize((180, 160), Image.BICUBIC)
    expected = metrics.peak_signal_noise_ratio(high[2:-2, 2:-2], color.rgb2ycbcr(pillow)[2:-2, 2:-2, 0], data_range=255)
    assert float(bicubic["psnr"]) == pytest.approx(expected, abs=0.05)  # Pillow rounds between its two passes.


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lam photo.png --patch 164 0 --models x2.pth", "--patch .* 180 × 160 of photo.png"),
        ("lam flat.png --size 16 --models swinir.yml", "flat.png: swinir sees nothing but one colour"),
        ("lam swinir.yml --models x2.pth", "swinir.yml is damaged or is not an image"),
        ("erf photo.png --models x2.pth", "photo.png is 180 × 160.* needs 256"),
        ("compare photo.png --models x2.pth x3.pth", "x3.pth is ×3, and x2.pth is ×2"),
        ("compare photo.png --models untrained.yml", "untrained.yml: path.pretrain_network_g is missing"),
        ("compare photo.png --models x2.pth --labels a b", "--labels has 2 names for 1"),
        ("compare photo.png --models x2.pth -o photo.png", "photo.png exists"),
        ("compare photo.png --models x2.pth -o a.jpg", "a.jpg: not a picture's name"),
        ("complexity -opt swinir.yml --force_yml scale=4", "scale is 4. Make scale and network_g agree"),
        ("complexity -opt swinir.yml --force_yml network_g:type=Swin", "swinir.yml: network_g.type .* SwinIR"),
    ],
)
def test_bad_input_is_refused_by_name(analyze, line, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        analyze(line)
