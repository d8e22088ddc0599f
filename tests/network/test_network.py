import copy
import json
import pickle

import numpy as np
import pytest
import torch

from mat_arch import MAT
from tests.network.compare import error, image, lively
from tests.tiny import TINY


@pytest.mark.parametrize(("height", "width"), [(1, 1), (2, 70), (31, 3), (63, 64)])
def test_small_inputs_are_reflected_as_numpy_does(height, width):
    net, x = lively("auto"), image(2, 3, height, width)
    padding = [(0, 0), (0, 0), (0, 64 - height), (0, max(64 - width, 0))]
    padded = torch.from_numpy(np.pad(x.numpy(), padding, mode="reflect"))
    assert torch.equal(net(x), net(padded)[:, :, : 2 * height, : 2 * width])


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_an_empty_batch(backend):
    assert lively(backend)(image(0, 3, 9, 70)).shape == (0, 3, 18, 140)


def test_windows_wider_than_64_pixels_get_more_padding():
    nets = [lively(backend, dilations=[[1, 1], [30, 2]]) for backend in ("numba", "torch")]
    assert error(*(net(image(1, 3, 20, 95)) for net in nets)) < 2e-5


def test_self_ensemble_is_the_mean_over_the_symmetries_of_a_square_in_eval_mode_only():
    plain, net, x = lively("auto"), lively("auto", self_ensemble=True), image(1, 3, 20, 66)
    assert torch.equal(net(x), plain(x))
    views = [plain(x.rot90(turns, (2, 3))).rot90(-turns, (2, 3)) for turns in range(4)]
    views += [plain(x.flip(3).rot90(turns, (2, 3))).rot90(-turns, (2, 3)).flip(3) for turns in range(4)]
    assert error(net.eval()(x), torch.stack(views).mean(0)) < 1e-6


def test_config_rebuilds_the_network_and_omits_how_it_is_run():
    net = MAT(**TINY, scale=3, window_size=16, backend="torch", self_ensemble=True)
    again = MAT(**json.loads(json.dumps(net.config)))
    assert again.config == net.config
    assert (again.upscale, again.self_ensemble, again.body[0].mabs[1].attn.dilations) == (3, False, [3, 2])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_copies_compute_the_same_bits(clone):
    net, x = lively("auto"), image(1, 3, 64, 64)
    assert torch.equal(clone(net)(x), net(x))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("kernel_sizes", [7, 8, 11]),
        ("kernel_sizes", 7),
        ("dilations", [[1, 1], [9, 7]]),
        ("dilations", [[1, 1, 1], [9, 0, 5]]),
        ("dilations", [1, 1, 1]),
        ("num_head", 9),
        ("num_head", 4),
        ("num_feat", "60"),
        ("depth", 0),
        ("dw_sizes", [2, 3]),
        ("local_dwconv", 4),
        ("mlp_ratio", 1.25),
        ("squeeze_factor", 61),
        ("img_range", 0),
        ("upsampler", "nearest"),
        ("upscale", 2.5),
        ("rel_pos_bias", "no"),
        ("backend", "cuda"),
    ],
)
def test_an_impossible_configuration_is_refused_by_name(key, value):
    with pytest.raises(ValueError, match=f"^{key} is "):
        MAT(**{key: value})


@pytest.mark.parametrize("config", [{"upscale": 5, "upsampler": "pixelshuffle"}, {"upscale": 2, "scale": 4}])
def test_a_scale_that_contradicts_another_key_is_refused(config):
    with pytest.raises(ValueError, match=r"^upscale is "):
        MAT(**config)


@pytest.mark.parametrize("shape", [(3, 8, 8), (1, 1, 8, 8), (1, 3, 0, 8)])
def test_an_input_that_is_no_batch_of_images_is_refused(shape):
    with pytest.raises(ValueError, match="MAT takes"):
        MAT(**TINY)(torch.zeros(shape))
