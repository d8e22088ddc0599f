"""The weights in the package: their quality on a photograph that they never saw, and every way to name them."""

import re
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from skimage import color, data, metrics

import mat_arch
from mat_arch.config.options import checked_options
from mat_arch.config.reading import read_options
from mat_arch.errors import InputError
from mat_arch.upscale import main
from mat_arch.weights import DEFAULTS, FOR_BENCHMARKS
from mat_arch.weights.checkpoints import write_checkpoint
from tests.tiny import ROOT, TINY
from tests.training.harness import run, write_pairs

SCALES = 2, 3, 4


def recorded_margin(scale):
    """The model card's figure, so that the two cannot part."""
    card = (ROOT / "docs/model-card.md").read_text("utf-8")
    (row,) = re.findall(r"^\| Gain over bicubic, in dB \|(.*)\|$", card, re.MULTILINE)
    return float(row.split("|")[SCALES.index(scale)])


def psnr(image, original, border):
    first, second = (color.rgb2ycbcr(np.asarray(each))[border:-border, border:-border, 0] for each in (image, original))
    return metrics.peak_signal_noise_ratio(first, second, data_range=255)


@pytest.mark.parametrize("scale", SCALES)
def test_they_beat_bicubic_by_the_recorded_margin(scale):
    original = Image.fromarray(data.astronaut()[:384, :384])
    small = original.resize((384 // scale,) * 2, Image.BICUBIC)
    ours, bicubic = mat_arch.upscale_image(small, f"MAT_light_x{scale}"), small.resize(original.size, Image.BICUBIC)
    margin = psnr(ours, original, scale) - psnr(bicubic, original, scale)
    assert margin == pytest.approx(recorded_margin(scale), abs=0.01)
    assert margin > 1


@pytest.mark.parametrize("scale", SCALES)
def test_the_default_ones_restore_a_jpeg_better_than_bicubic_and_the_benchmark_ones(tmp_path, scale):
    original = Image.fromarray(data.astronaut()[:192, 96:288])
    original.resize((192 // scale,) * 2, Image.LANCZOS).save(tmp_path / "small.jpg", quality=75)
    small = Image.open(tmp_path / "small.jpg")
    default = psnr(mat_arch.upscale_image(small, DEFAULTS[scale]), original, scale)
    assert default > psnr(small.resize(original.size, Image.BICUBIC), original, scale)
    assert default > psnr(mat_arch.upscale_image(small, f"MAT_light_x{scale}"), original, scale)


@pytest.mark.parametrize("files", [DEFAULTS, FOR_BENCHMARKS])
@pytest.mark.parametrize("scale", SCALES)
def test_they_are_the_published_network_in_fp16(scale, files):
    assert {value.dtype for value in safetensors.torch.load_file(files[scale]).values()} == {torch.float16}
    published = read_options(ROOT / f"options/train/MAT_light_x{scale}.yml")["network_g"]
    del published["type"]
    assert mat_arch.load(files[scale].stem).config.items() >= published.items()


@pytest.mark.parametrize(
    ("flags", "scale"), [("", 4), ("--scale 2", 2), ("--scale 3", 3), ("--weights MAT_light_x2", 2)]
)
def test_the_command_needs_no_weights(tmp_path, flags, scale):
    Image.fromarray(data.astronaut()[100:120, 200:230]).save(tmp_path / "photo.jpg")
    main([str(tmp_path / "photo.jpg"), "-o", str(tmp_path / "big.png"), *flags.split()])
    assert Image.open(tmp_path / "big.png").size == (30 * scale, 20 * scale)


def test_a_wrong_name_or_scale_is_told_the_right_ones():
    with pytest.raises(InputError, match="MAT_light_x2, MAT_light_x3, MAT_light_x4"):
        mat_arch.load("MAT_light_x8")
    with pytest.raises(SystemExit, match="above 0"):
        main(["a.png", "-o", "b.png", "--scale", "0"])


def test_a_file_of_the_same_name_comes_first_but_a_folder_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("MAT_light_x3").mkdir()
    net = mat_arch.MAT(**TINY)
    write_checkpoint("MAT_light_x2", {"params": net.state_dict()}, net.config)
    assert [mat_arch.load(f"MAT_light_x{scale}").config["num_feat"] for scale in (2, 3)] == [20, 60]


@pytest.mark.parametrize("scale", SCALES)
def test_the_option_files_for_them_are_valid(scale):
    def check(name):
        arguments = Namespace(opt=ROOT / f"options/{name}.yml", force_yml=[], debug=False)
        return checked_options(arguments, name.startswith("train"))[0]

    published = check(f"train/MAT_light_x{scale}")["network_g"]
    fast, test = check(f"train/MAT_light_x{scale}_fast"), check(f"test/MAT_light_x{scale}_shipped")
    assert fast["network_g"] == test["network_g"] == published
    assert test["path"]["pretrain_network_g"] == f"MAT_light_x{scale}"


def test_fine_tuning_starts_from_them(tmp_path):
    pairs = write_pairs(tmp_path / "data", 2, scale=4, side=64)
    settings = [f"datasets:train:{key}={pairs[key]}" for key in ("dataroot_gt", "dataroot_lq")]
    file, name = ROOT / "options/train/MAT_light_x4_finetune.yml", "MAT_light_x4_finetune"
    done = run(tmp_path, file, *settings, "num_gpu=0", "train:total_iter=2", command="train").succeeded()
    tuned, shipped = done.checkpoint(name=name)["params"], mat_arch.load("MAT_light_real_x4").state_dict()
    position_factor = read_options(file)["train"]["optim_g"]["lr_factors"]["position"]  # On the learning rate.
    moves = [(tuned[key] - shipped[key]).abs().max() / (position_factor if ".rpb." in key else 1) for key in shipped]
    assert 0 < max(moves) < 1e-3
