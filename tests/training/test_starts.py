"""The fast recipe: its start, with a gain or from another scale, its rates and its resume."""

import pytest
import torch
from torch.nn import functional as F

from mat_arch import MAT
from mat_arch.config.reading import read_options
from mat_arch.optim.interpolating_start import resample_upsampler, start_by_interpolating
from tests.tiny import ROOT, TINY
from tests.training.harness import assert_same_weights, run, run_ranks, write_options


@pytest.mark.parametrize(("old", "new"), [(2, 3), (2, 4), (3, 4), (4, 2)])
@torch.no_grad()
def test_a_resampled_upsampler_gives_the_old_output_resized(old, new):
    torch.manual_seed(0)
    source, net = (MAT(**TINY, upscale=scale, backend="torch") for scale in (old, new))
    weight = source.upsampler[0].weight
    weight *= F.pad(torch.ones(1, 1), (1, 1, 1, 1))  # Then no tap is out of reach, and the result is exact.
    assert resample_upsampler(net, source.state_dict())
    features = torch.randn(1, TINY["num_feat"], 9, 8)
    # With antialias, torch's cubic is Keys'. It would blur a reduction, so enlarge and then pick the centres.
    fine = F.interpolate(source.upsampler(features), scale_factor=3 * new, mode="bicubic", antialias=True)
    step = 3 * old
    expected = F.avg_pool2d(fine[..., (step - 1) // 2 :, (step - 1) // 2 :], 2 - step % 2, step)
    inner = ..., slice(new, -new), slice(new, -new)
    torch.testing.assert_close(net.upsampler(features)[inner], expected[inner], rtol=0, atol=0.01)


@torch.no_grad()
def test_taps_out_of_reach_keep_their_weight():
    source, net = (MAT(**TINY, upscale=scale, backend="torch") for scale in (2, 4))
    weight, bias = source.upsampler[0].parameters()
    weight.copy_(weight[::4].repeat_interleave(4, 0))
    bias.zero_()
    resample_upsampler(net, source.state_dict())
    torch.testing.assert_close(net.upsampler[0].weight.sum((2, 3)), weight[::4].sum((2, 3)).repeat_interleave(16, 0))


def test_a_run_starts_from_the_resampled_upsampler_and_so_does_its_ema(tmp_path, whole, weights):
    settings = f"path:pretrain_network_g={weights}", "path:strict_load_g=false", "train:init=interpolate"
    file = write_options(tmp_path, scale=3) / "train.yml"
    done = run(tmp_path, file, *settings, "train:total_iter=1", "train:optim_g:lr=1e-12").succeeded()
    expected = MAT(**TINY, upscale=3, backend="torch")
    resample_upsampler(expected, whole.checkpoint()["params"])
    for entry in "params", "params_ema":
        torch.testing.assert_close(done.checkpoint()[entry]["upsampler.0.weight"], expected.upsampler[0].weight)


@torch.no_grad()
def test_the_gain_enlarges_the_features_and_not_the_image():
    image, results = torch.rand(1, 3, 16, 16), []
    for gain in 1, 16:
        torch.manual_seed(0)
        net = MAT(**TINY, backend="torch")
        start_by_interpolating(net, gain)
        for param in (*net.conv_afterbody.parameters(), net.fea_conv.bias, net.upsampler[0].bias):
            param.zero_()
        results.append((net.fea_conv(image) / gain, net(image)))
    torch.testing.assert_close(*results)


@torch.no_grad()
def test_heads_start_on_a_neighbour_each_or_if_dilated_on_their_own_pixel():
    net = MAT(num_block=1, backend="torch")
    start_by_interpolating(net)
    impulse, places = torch.zeros(1, 65, 65, 60), []
    impulse[0, 32, 32] = 1
    for block in net.body[0].mabs[:2]:
        # Without queries the position biases decide, and values of one show where each head looks.
        block.attn.qkv.weight.zero_().view(3, 3, 20, 60)[:, 2, :, 0] = 1
        block.attn.qkv.bias.zero_()
        block.attn.proj = torch.nn.Identity()
        places.append({divmod(int(head.argmax()), 65) for head in block.attn(impulse)[0, ..., ::10].unbind(-1)})
    assert len(places[0]) == 6 and all(max(abs(y - 32), abs(x - 32)) == 1 for y, x in places[0])
    assert places[1] == {(32, 32)}


@torch.no_grad()
def test_heads_start_by_favouring_pixels_like_their_own():
    torch.manual_seed(0)
    net = MAT(num_block=1, rel_pos_bias=False, qkv_bias=False, backend="torch")
    attention, x = net.body[0].mabs[0].attn, torch.randn(1, 16, 16, 60)
    attention.proj = torch.nn.Identity()
    own = attention.qkv(x).unflatten(3, (3, 3, 20))[..., 2, :].flatten()
    assert F.cosine_similarity(attention(x).flatten(), own, dim=0) < 0.5
    start_by_interpolating(net)
    assert F.cosine_similarity(attention(x).flatten(), own, dim=0) > 0.5


def test_the_upsampler_moves_at_its_own_rate(tmp_path, train_file, weights, whole):
    """Adam's first step is its rate, whatever the gradient."""
    optimizer = "train:optim_g={type: Muon, lr: 0.1, adam_lr: 0.01, upsampler_lr: 0.001}"
    settings = f"path:pretrain_network_g={weights}", "train:total_iter=1", "train:warmup_iter=-1"
    after = run(tmp_path, train_file, optimizer, *settings).succeeded().checkpoint()["params"]
    for name, rate in {"fea_conv.weight": 0.01, "upsampler.0.weight": 0.001, "upsampler.0.bias": 0.001}.items():
        assert (after[name] - whole.checkpoint()["params"][name]).abs().max() == pytest.approx(rate, rel=1e-3)


def test_the_fast_recipe_resumes_exactly_on_two_ranks(tmp_path, train_file):
    fast = read_options(ROOT / "options/train/MAT_light_x2_fast.yml")
    settings = [f"train:{key}={fast['train'][key]}" for key in ("init", "init_gain", "optim_g", "scheduler")]
    settings += [f"train:pixel_opt={fast['train']['pixel_opt']}"]
    settings += [f"datasets:train:detail_draws={fast['datasets']['train']['detail_draws']}", "train:total_iter=4"]
    straight = run_ranks(tmp_path / "straight", train_file, *settings, before=(None, None))[0].succeeded()
    state = f"path:resume_state={straight.root}/experiments/run/training_states/2.state"
    resumed = run_ranks(tmp_path / "resumed", train_file, *settings, state, before=(None, None))[0].succeeded()
    assert_same_weights(resumed.checkpoint(), straight.checkpoint())
