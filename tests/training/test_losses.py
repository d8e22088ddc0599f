"""`train.losses`, the FFT loss, and LPIPS against its authors' package."""

import re
import sys
from functools import partial
from unittest.mock import patch

import lpips
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from skimage import data
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mat_arch.errors import InputError
from mat_arch.losses.fft import FFTLoss
from mat_arch.losses.lpips import LPIPSLoss
from mat_arch.metrics.lpips import calculate_lpips
from mat_arch.weights.lpips_network import lpips_network
from tests.training.harness import assert_same_weights, run
from tests.training.test_options import check


def test_two_halves_of_a_loss_train_as_the_whole_and_have_a_curve_each(tmp_path, train_file, whole):
    halves = "train:losses=[{type: L1Loss, loss_weight: 0.5}, {type: L1Loss, name: other}]"
    settings = "train:pixel_opt=~", halves, "train:losses:1:loss_weight=0.5", "logger:use_tb_logger=true"
    result = run(tmp_path, train_file, *settings, "train:total_iter=2").succeeded()
    assert_same_weights(result.checkpoint(), whole.checkpoint(2))
    curves = EventAccumulator(str(tmp_path / "tb_logger/run")).Reload()
    expected = [float(value) / 2 for value in re.findall(r"l_pix: (\S+)\n", whole.output)[:2]]
    for name in "l_l1", "l_other":
        assert [point.value for point in curves.Scalars(f"losses/{name}")] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("losses", "words"),
    [
        ("{type: L1Loss}", "train.losses is .* a list"),
        ("[{type: L1Loss}, {type: L1Loss}]", "the name l1 is taken"),
        ("[{type: FFTLos}]", r"train.losses.0.type .* Did you mean FFTLoss\?"),
        ("[{type: L1Loss}, {type: FFTLoss, loss_wieght: 1}]", "Did you mean train.losses.1.loss_weight"),
        ("[{type: LPIPSLoss, net: resnet}]", "one of vgg, alex, squeeze"),
        ("[{type: LPIPSLoss, weights: absent.pth}]", "absent.pth: no such file"),
    ],
)
def test_mistakes_are_named(train_file, losses, words):
    with pytest.raises(InputError, match=words):
        check(train_file, f"train:losses={losses}")


def test_the_fft_loss_is_numpys():
    output, target = np.random.default_rng(0).random((2, 2, 3, 6, 9))
    error = np.fft.rfft2(output) - np.fft.rfft2(target)
    expected = 0.3 * np.abs([error.real, error.imag]).mean()
    assert float(FFTLoss(0.3)(torch.from_numpy(output), torch.from_numpy(target))) == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("net", ["vgg", "squeeze"])
def test_lpips_is_that_of_the_lpips_package(tmp_path, monkeypatch, net):
    """The backbone is random, so that nothing is downloaded. VGG comes from a stand-in for the hub."""
    torch.manual_seed(0)
    for name in ("normal_", "kaiming_uniform_") if net == "vgg" else ():  # Its unused classifier takes seconds to fill.
        monkeypatch.setattr(torch.nn.init, name, lambda *_, **__: None)
    with patch("torch.load", partial(torch.load, weights_only=False)):  # Its heads are in torch's older format.
        theirs, file = lpips.LPIPS(net=net, pnet_rand=True, verbose=False), str(tmp_path / "backbone.safetensors")
    save_file(
        {re.sub(r"^slices?\.?\d", "features", key): value for key, value in theirs.net.state_dict().items()}, file
    )
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: file)
    settings = {"net": net, "weights": None if net == "vgg" else file}
    images = data.astronaut()[100:140, 200:252], data.astronaut()[110:150, 200:252]
    first, second = (torch.from_numpy(image).permute(2, 0, 1)[None] / 255 for image in images)
    try:
        score, loss = calculate_lpips(*(image[..., ::-1] for image in images), 2, **settings), LPIPSLoss(2, **settings)
    finally:
        lpips_network.cache_clear()
    inside = theirs(first[..., 2:-2, 2:-2], second[..., 2:-2, 2:-2], normalize=True).item()
    assert score == pytest.approx(inside, abs=1e-5) and score > 0.01
    output = (1.2 * first).requires_grad_()  # A network's output may leave [0, 1].
    found, expected = loss.train()(output, second), 2 * theirs(output, second, normalize=True).mean()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, output) for each in (found, expected)), rtol=1e-3, atol=1e-7)


def test_lpips_names_the_packages_that_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchmetrics.image.lpip", None)
    with pytest.raises(InputError, match="pip install torchmetrics huggingface_hub"):
        LPIPSLoss()
