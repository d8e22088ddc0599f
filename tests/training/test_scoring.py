"""What checkpoints hold, how they load, and what `test` makes of them."""

import csv
import re
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from skimage.color import rgb2ycbcr
from skimage.metrics import peak_signal_noise_ratio

import mat_arch
from tests.tiny import ROOT, SHARED, TINY
from tests.training.harness import after_iteration, assert_same_weights, run, write_options


def table(result, dataset="Val"):
    return [float(value) for value in re.search(rf"^{dataset} +\d+ +(.+)$", result.output, re.M)[1].split()]


def validations(result):
    return [float(value) for value in re.findall(r"# psnr: (\S+)", result.output)]


@pytest.fixture
def score(tmp_path, files, weights):
    return lambda *settings: run(tmp_path, files / "test.yml", f"path:pretrain_network_g={weights}", *settings)


def test_checkpoints_have_basicsrs_layout_and_rebuild_their_network(whole, weights):
    assert {"params", "params_ema"} <= whole.checkpoint().keys()
    assert mat_arch.load(weights).config.items() >= (TINY | {"upscale": 2}).items()


def test_the_saved_options_repeat_the_run(tmp_path, whole):
    saved = whole.root / "experiments/run/options.yml"
    assert yaml.safe_load(saved.read_text())["network_g"]["dw_sizes"] == [1, 3, 5, 7]
    again = run(tmp_path, saved, "train:total_iter=2", command="train").succeeded()
    assert_same_weights(again.checkpoint(), whole.checkpoint(2))


def spoil(model):
    model.net_g.upsampler[0].bias.data += 1


def test_the_best_checkpoint_is_kept(tmp_path, train_file):
    done = run(tmp_path, train_file, before=after_iteration(9, spoil)).succeeded()
    at_4, at_8, at_12 = validations(done)
    assert at_8 > max(at_4, at_12)
    assert_same_weights(done.checkpoint("best"), done.checkpoint(8))


def test_it_scores_what_validation_scored_and_agrees_with_scikit_image(tmp_path, files, whole, score):
    assert table(score("val:save_img=true").succeeded())[0] == validations(whole)[-1]
    with (tmp_path / "results/run/scores.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [(row["dataset"], row["image"]) for row in rows] == [("Val", "0"), ("Val", "1"), ("Val", "2")]
    for row in rows:
        paths = files / f"val/gt/{row['image']}.png", tmp_path / f"results/run/visualization/Val/{row['image']}_run.png"
        truth, result = (rgb2ycbcr(np.asarray(Image.open(path)))[2:-2, 2:-2, 0] for path in paths)
        assert float(row["psnr"]) == pytest.approx(peak_signal_noise_ratio(truth, result, data_range=255), abs=1e-4)


def test_an_authors_file_runs_without_a_gpu(tmp_path, train_file, whole):
    loader = "prefetch_mode=cuda", "pin_memory=true", "use_shuffle=true", "dataset_enlarge_ratio=100"
    settings = [f"datasets:train:{setting}" for setting in (*loader, "io_backend={type: disk}")]
    settings += ["logger:wandb={project: ~, resume_id: ~}", "dist_params={backend: nccl, port: 29500}"]
    settings += ["val:val_freq=!!float 5e3", "val:metrics:psnr:better=higher", "val:suffix=~", "path:resume_state=~"]
    done = run(tmp_path, train_file, "num_gpu=1", "train:total_iter=2", *settings, env={"CUDA_VISIBLE_DEVICES": ""})
    assert_same_weights(done.succeeded().checkpoint(), whole.checkpoint(2))


def test_both_self_ensemble_keys_work(whole, score):
    by_val, by_network = (table(score(f"{section}:self_ensemble=true").succeeded()) for section in ("val", "network_g"))
    assert by_val == by_network
    assert by_val[0] != validations(whole)[-1]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["path:pretrain_network_g=~"], ["pretrain_network_g is missing"]),
        (["path:pretrain_network_g=none.pth"], ["none.pth", "no such file"]),
        (["network_g:dilations=[[1, 1], [2, 2]]"], ["dilations is [[1, 1], [3, 2]] in the file", "strict_load_g"]),
        (["network_g:depth=3", "path:strict_load_g=false"], ["stay random"]),
    ],
)
def test_wrong_weights_are_refused_before_anything_is_made(tmp_path, score, settings, words):
    score(*settings).refused(*words)
    assert not (tmp_path / "results").exists()


def test_weights_in_the_authors_form_are_held_to_the_published_dilations(tmp_path, score):
    light = {"num_feat": 30, "num_block": 1, "depth": 2, "num_head": 3, "upscale": 2}
    torch.save({"params_ema": dict(mat_arch.MAT(**light).state_dict())}, tmp_path / "plain.pth")
    network = {"type": "MAT", "dilations": [[1, 1, 1], [2, 2, 2]], **light}
    score(f"network_g={network}", "path:pretrain_network_g=plain.pth").refused("[[1, 1, 1], [9, 7, 5]]")


def basicsrs_own_train():
    import_module("basicsr.train").train_pipeline(str(Path.cwd()))
    sys.exit()


def test_the_model_also_runs_under_basicsrs_own_pipeline(tmp_path, train_file):
    opt = yaml.safe_load(train_file.read_text()) | {"model_type": "MATModel", "path": {}}
    for name, dataset in opt["datasets"].items():
        dataset |= {"name": name, "io_backend": {"type": "disk"}, "num_worker_per_gpu": 0}
        dataset |= {"use_hflip": True, "use_rot": True, "dataset_enlarge_ratio": 10}
    opt["network_g"]["upscale"], opt["val"]["save_img"], opt["logger"]["use_tb_logger"] = 2, False, False
    (tmp_path / "train.yml").write_text(yaml.safe_dump(opt))
    done = run(tmp_path, tmp_path / "train.yml", before=basicsrs_own_train).succeeded()
    assert "Model [MATModel]" in done.output and "Effective batch" not in done.output
    assert done.states() == [2, 4, 6, 8, 10, 12] and len(set(validations(done))) == 3


def test_lenient_loading_logs_other_dilations(score):
    done = score("network_g:dilations=[[1, 1], [2, 2]]", "path:strict_load_g=false").succeeded()
    assert "WARNING: dilations is [[1, 1], [3, 2]] in the file and [[1, 1], [2, 2]]" in done.output


def test_x4_starts_from_x2_and_names_the_new_layers(tmp_path, whole, weights):
    file = write_options(tmp_path, scale=4) / "train.yml"
    settings = f"path:pretrain_network_g={weights}", "train:total_iter=1", "train:optim_g:lr=1e-30"
    run(tmp_path, file, *settings).refused("upscale is 2 in the file", "strict_load_g")
    done = run(tmp_path, file, *settings, "path:strict_load_g=false").succeeded()
    assert re.findall(r"(\S+) is not loaded", done.output) == ["upsampler.0.weight", "upsampler.0.bias"]
    new, old = done.checkpoint(), whole.checkpoint()
    assert torch.equal(new["params"]["fea_conv.weight"], old["params"]["fea_conv.weight"])
    assert torch.equal(new["params"]["upsampler.0.weight"], new["params_ema"]["upsampler.0.weight"])

    torch.save({"params": {"other.weight": torch.ones(3)}}, tmp_path / "other.pth")
    run(tmp_path, file, "path:pretrain_network_g=other.pth", "path:strict_load_g=false").refused("None of its weights")


@pytest.mark.skipif(not SHARED.exists(), reason="needs Set5 and a checkpoint with known scores")
@pytest.mark.parametrize(
    ("name", "psnr", "ssim"), [("MAT_light_x2", 36.9510, 0.9565), ("MAT_light_plus_x2", 37.0772, 0.9571)]
)
def test_it_gives_the_published_implementations_scores(tmp_path, name, psnr, ssim):
    set5 = SHARED / "data/Set5"
    done = run(
        tmp_path,
        ROOT / f"options/test/{name}.yml",
        f"path:pretrain_network_g={SHARED}/reference/published_format_x2.pth",
        f"datasets:test_1:dataroot_gt={set5}/HR",
        f"datasets:test_1:dataroot_lq={set5}/LR_bicubic/X2",
        command="test",
    ).succeeded()
    assert table(done, "Set5") == [pytest.approx(psnr, abs=0.002), pytest.approx(ssim, abs=0.0001)]
    assert "Skipping Manga109" in done.output
