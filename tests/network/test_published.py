"""Against results that the authors' implementation computed on NATTEN 0.17.5, recorded in tests/reference."""

import json
import zlib

import numpy as np
import pytest
import torch

from mat_arch import MAT
from tests.network.compare import assert_agree
from tests.tiny import ROOT

REFERENCE = ROOT / "tests" / "reference"
LAYOUTS = json.loads((REFERENCE / "layouts.json").read_text())


def noise(key, shape):
    return torch.from_numpy(np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)).float()


def recorded_weight(key, shape):
    """The recordings store no weights, only this rule for them."""
    values = noise(key, shape)
    if ".rpb." in key:
        return values
    if len(shape) > 1:
        return values * 0.5 / values[0].numel() ** 0.5
    return 0.1 * values + (".norm" in key and key.endswith("weight"))


@pytest.mark.parametrize("name", LAYOUTS)
def test_checkpoint_keys_and_shapes_are_the_authors(name):
    state = MAT(**LAYOUTS[name]["config"]).state_dict()
    assert {key: list(value.shape) for key, value in state.items()} == LAYOUTS[name]["shapes"]


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("path", sorted(REFERENCE.glob("*.npz")), ids=lambda path: path.stem)
def test_outputs_and_gradients_are_the_authors(path, backend):
    case = np.load(path)
    net = MAT(**json.loads(str(case["config"])), backend=backend)
    net.load_state_dict({key: recorded_weight(key, value.shape) for key, value in net.state_dict().items()})
    grads = [key for key in case.files if key.startswith("grad.")]
    x = (0.5 + 0.25 * noise("input", tuple(case["shape"]))).requires_grad_()
    with torch.set_grad_enabled(bool(grads)):
        y = net(x)
    if grads:
        y.backward(noise("cotangent", y.shape))
    leaves = {"input": x, **dict(net.named_parameters())}
    actual = {"output": y[..., ::5, ::5], **{key: leaves[key.removeprefix("grad.")].grad for key in grads}}
    assert_agree(actual, {key: torch.from_numpy(case[key]) for key in actual})
