"""Optimizers, schedules, the interpolating start, and the keys that trade precision for speed."""

import re
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from mat_arch import MAT
from mat_arch.optim.interpolating_start import start_by_interpolating
from mat_arch.optim.muon import Muon
from mat_arch.optim.optimizers import OPTIMIZERS, build_optimizers
from mat_arch.optim.schedules import build_scheduler, set_learning_rates
from tests.tiny import TINY
from tests.training.harness import after_iteration, assert_same_weights, run


def losses(result):
    return [float(value) for value in re.findall(r"l_pix: (\S+)\n", result.output)]


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon to compare with")
def test_muon_agrees_with_torchs():
    torch.manual_seed(0)
    ours = [torch.randn(shape) for shape in [(24, 8), (24, 8), (8, 24), (8, 4, 3, 3)]]
    theirs = [param.flatten(1).clone() for param in ours]
    starts = [param.clone() for param in theirs]
    ours[3] = ours[3].contiguous(memory_format=torch.channels_last)
    settings = {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}
    optimizers = Muon(ours, **settings), torch.optim.Muon(theirs, **settings, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for mine, other in zip(ours, theirs, strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.flatten(1).clone()
        for optimizer in optimizers:
            optimizer.step()
    for mine, other, start in zip(ours, theirs, starts, strict=True):
        assert (mine.flatten(1) - other).norm() < 0.03 * (other - start).norm()  # torch's iterates in bf16.


@pytest.mark.parametrize("upsampler", ["pixelshuffledirect", "pixelshuffle"])
def test_muon_takes_the_bodys_matrices_and_adam_the_rest(upsampler):
    net = MAT(**TINY, upsampler=upsampler)
    muon, adam = (set(each.param_groups[0]["params"]) for each in build_optimizers(net, {"type": "Muon", "lr": 1}))
    matrix = r"(body\..*(qkv|attn\.proj|fc\d|net\.[05]|attention\.\d|\d\.conv)|conv_afterbody)\.weight"
    for name, param in net.named_parameters():
        assert (param in muon) == bool(re.fullmatch(matrix, name)) != (param in adam), name


@pytest.mark.parametrize("name", sorted(OPTIMIZERS.keys() - {"SparseAdam", "Muon", "SOAP"}))
def test_torchs_optimizers_go_by_name(name):
    (optimizer,) = build_optimizers(torch.nn.Linear(2, 2), {"type": name, "lr": 0.01})
    assert type(optimizer) is getattr(torch.optim, name)


def test_a_beta_may_be_a_whole_number():
    (optimizer,) = build_optimizers(torch.nn.Linear(2, 2), {"type": "Adam", "lr": 0.01, "betas": [0, 0.99]})
    assert optimizer.defaults["betas"] == (0, 0.99)


def test_lbfgs_lowers_the_loss(tmp_path, train_file, whole):
    settings = "train:optim_g={type: LBFGS, lr: 1, max_iter: 4, line_search_fn: strong_wolfe}", "train:total_iter=2"
    assert losses(run(tmp_path, train_file, *settings).succeeded())[1] < losses(whole)[1]


def test_linear_decay_starts_after_the_warm_up_and_can_be_entered_anywhere():
    train = {"scheduler": {"type": "LinearDecayLR"}, "total_iter": 7, "warmup_iter": 4}
    for iteration, rate in enumerate([0.25, 0.5, 0.75, 1, 0.75, 0.5, 0.25], 1):
        optimizer = torch.optim.SGD([torch.ones(1)], lr=1)
        set_learning_rates(build_scheduler(optimizer, train), iteration, 4)
        assert optimizer.param_groups[0]["lr"] == rate


def test_linear_decay_can_be_kept_to_the_last_iterations():
    train = {"scheduler": {"type": "LinearDecayLR", "decay_iter": 4}, "total_iter": 8, "warmup_iter": 2}
    for iteration, rate in enumerate([0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25], 1):
        optimizer = torch.optim.SGD([torch.ones(1)], lr=1)
        set_learning_rates(build_scheduler(optimizer, train), iteration, 2)
        assert optimizer.param_groups[0]["lr"] == rate


@pytest.mark.parametrize("scale", [2, 3, 4])
@torch.no_grad()
def test_the_interpolating_start_is_close_to_bicubic(scale):
    torch.manual_seed(0)
    net = MAT(**TINY, upscale=scale, backend="torch")
    start_by_interpolating(net)
    for param in (*net.conv_afterbody.parameters(), net.upsampler[0].bias, net.upsampler[0].weight[:, 3:]):
        param.zero_()
    image = F.interpolate(torch.rand(1, 3, 16, 16), scale_factor=4, mode="bicubic")
    cubic, nearest = (F.interpolate(image, scale_factor=scale, mode=mode) for mode in ("bicubic", "nearest"))
    ours, blocky = ((each - cubic)[..., 8:-8, 8:-8].abs().mean() for each in (net(image), nearest))
    assert ours < blocky / 4


def test_clipping_bounds_the_step(tmp_path, train_file):
    settings = "train:optim_g={type: SGD, lr: 1}", "train:warmup_iter=-1", "logger:save_checkpoint_freq=1"
    done = run(tmp_path, train_file, *settings, "train:total_iter=2", "train:grad_clip=0.01").succeeded()
    first, second = (torch.cat([each.flatten() for each in done.checkpoint(n)["params"].values()]) for n in (1, 2))
    assert (second - first).norm() == pytest.approx(0.01, rel=1e-3)


def overflow_in_a_bias(model):
    model.net_g.fea_conv.bias.register_hook(lambda gradient: gradient * torch.nan)


def test_clipping_keeps_an_fp16_overflow_from_the_other_optimizer(tmp_path, train_file):
    settings = "train:optim_g:type=Muon", "train:precision=fp16", "train:grad_clip=1", "train:total_iter=2"
    done = run(tmp_path, train_file, *settings, before=after_iteration(1, overflow_in_a_bias)).succeeded()
    assert all(value.isfinite().all() for value in done.checkpoint()["params"].values())
    assert torch.load(tmp_path / "experiments/run/training_states/2.state")["scaler"]["scale"] < 2**16


def test_ema_follows_its_formula(tmp_path, train_file):
    done = run(tmp_path, train_file, "train:total_iter=2", "logger:save_checkpoint_freq=1", "train:ema_decay=0.9")
    first, second = done.succeeded().checkpoint(1), done.checkpoint(2)
    for name, value in second["params_ema"].items():
        torch.testing.assert_close(value, 0.9 * first["params_ema"][name] + 0.1 * second["params"][name])


def note_math():
    """Write down the arithmetic that each forward pass was given."""
    restore = MAT.restore

    def noted(net, image):
        half = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        tf32 = torch.backends.cuda.matmul.allow_tf32 or torch.backends.cudnn.allow_tf32
        with Path("math.txt").open("a") as file:
            print("train" if net.training else "val", half, tf32, file=file)
        return restore(net, image)

    MAT.restore = noted


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_trains_alike_and_scores_in_fp32(tmp_path, train_file, whole, precision, dtype):
    done = run(tmp_path, train_file, "train:total_iter=4", f"train:precision={precision}", before=note_math).succeeded()
    assert set((tmp_path / "math.txt").read_text().splitlines()) == {f"train {dtype} True", "val None False"}
    assert losses(done) == pytest.approx(losses(whole)[:4], rel=0.02)


def test_fp16_scores_survive_an_overflow(tmp_path, files, whole):
    state = whole.checkpoint()["params"]
    state["conv_afterbody.bias"][0] = 1e6  # More than fp16 holds, in a channel that the upsampler ignores.
    state["upsampler.0.weight"][:, 0] = 0
    torch.save(state, tmp_path / "large.pth")
    scores = []
    for precision in ("fp16", "fp32"):
        settings = f"val:precision={precision}", f"name={precision}", "path:pretrain_network_g=large.pth"
        run(tmp_path, files / "test.yml", *settings).succeeded()
        scores.append((tmp_path / "results" / precision / "scores.csv").read_text())
    assert scores[0] == scores[1]


def require_channels_last(model):
    assert model.net_g.conv_afterbody.weight.is_contiguous(memory_format=torch.channels_last)


def test_channels_last_can_be_turned_on_at_a_resume(tmp_path, train_file, whole):
    state = f"path:resume_state={whole.root}/experiments/run/training_states/10.state"
    done = run(tmp_path, train_file, state, "channels_last=true", before=after_iteration(11, require_channels_last))
    assert_same_weights(done.succeeded().checkpoint(), whole.checkpoint(), atol=1e-5)


def compile_without_code_generation():
    """Inductor would take minutes. This traces the same graphs, and notes that they ran."""

    def backend(graph, inputs):
        with Path("graphs.txt").open("a") as file:
            print("train" if torch.is_grad_enabled() else "val", file=file)
        return graph.forward

    torch.compile = partial(torch.compile, backend=backend)


def test_compiled_runs_save_plain_checkpoints(tmp_path, train_file, whole):
    settings = "train:compile=true", "val:compile=true", "train:total_iter=2"
    done = run(tmp_path, train_file, *settings, before=compile_without_code_generation).succeeded()
    assert set((tmp_path / "graphs.txt").read_text().split()) == {"train", "val"}
    assert_same_weights(done.checkpoint(), whole.checkpoint(2), atol=1e-4)
