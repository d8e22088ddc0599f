"""Compares the fused layers, called through the dispatcher, with the arch file's plain layers."""

import pytest
import torch
from torch import nn

from mat_arch import MAT
from mat_arch.kernels import dispatch
from mat_arch.kernels.triton.self_check import TOLERANCE, noise, randomise, relative_errors, results

SMALL = {"num_feat": 12, "num_block": 1, "depth": 1, "num_head": 1, "kernel_sizes": [3], "dilations": [[1], [1]]}
CASES = {  # the keys, the path from the RMAG to the part under test, (B, H, W), dtype
    "a whole group": ({"dw_sizes": [1, 3]}, "", (2, 4, 5), torch.float32),
    "a whole group in fp16": ({"dw_sizes": [1, 3]}, "", (1, 5, 6), torch.float16),
    "the published sizes over four tiles": ({}, "mabs.0", (1, 9, 18), torch.float32),
    "several blocks of channels": (
        {"num_feat": 70, "num_head": 2, "dw_sizes": [3, 1]},
        "mabs.0",
        (1, 3, 4),
        torch.float16,
    ),
    "unequal groups and no biases": (
        {"dw_sizes": [1, 3, 5], "mlp_ratio": 2.2, "qkv_bias": False, "rel_pos_bias": False},
        "mabs.0",
        (1, 4, 5),
        torch.float32,
    ),
}


@pytest.fixture(autouse=True)
def without_the_first_use_check(monkeypatch):
    """It would repeat each comparison. test_first_use.py covers it."""
    monkeypatch.delattr("mat_arch.kernels.triton.run_self_check")


def part(backend, path="", **keys):
    """Return the submodule at `path` in the first RMAG of a small network."""
    return MAT(**SMALL | keys, backend=backend).body[0].get_submodule(path)


@pytest.mark.parametrize("case", CASES)
def test_result_and_gradients_match_the_plain_layers(case, device):
    keys, path, (batch, *image), dtype = CASES[case]
    channels = (SMALL | keys)["num_feat"]
    shape = (batch, *image, channels) if path else (batch, channels, *image)
    errors = relative_errors(part("torch", path, **keys), part("triton", path, **keys), shape, device, dtype)
    assert {name: error for name, error in errors.items() if not error <= TOLERANCE[dtype]} == {}


@pytest.mark.parametrize("weights", [torch.float32, torch.float16])
def test_fp16_stays_finite_where_the_plain_layers_overflow(weights, device):
    x = (1e4 * noise((1, 12, 4, 5))).to(device, weights)
    finite = {}
    for backend in ("torch", "triton"):
        group = randomise(part(backend, dw_sizes=[1, 3])).requires_grad_(False)
        for parameter in group.parameters():
            parameter *= 30
        with torch.autocast(device.type, torch.float16, enabled=weights == torch.float32):
            finite[backend] = bool(group.to(device, weights)(x).isfinite().all())
    assert finite == {"torch": False, "triton": True}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, about the overflow
def test_an_overflowing_fp16_gradient_is_left_for_the_loss_scaler_to_see(device):
    block = randomise(part("triton", "mabs.0", dw_sizes=[1, 3])).to(device)
    with torch.autocast(device.type, torch.float16):
        y = block(noise((1, 3, 4, 12)).to(device))
    (6e4 * y.sum()).backward()
    assert not block.norm2.bias.grad.isfinite().all()


SHAPE_MISMATCHES = {
    "a larger window than the biases are for": ("attn", "sizes", [5]),
    "heads that do not divide": ("attn", "heads", 5),
    "a narrower norm": ("", "norm1", nn.LayerNorm(8)),
    "a narrower hidden layer": ("ffn", "fc1", nn.Conv2d(12, 20, 1)),
    "more inputs than there are": ("ffn", "fc2", nn.Conv2d(24, 12, 1)),
    "more outputs than the residual has": ("ffn", "fc2", nn.Conv2d(12, 16, 1)),
}


@pytest.mark.parametrize("case", SHAPE_MISMATCHES)
def test_a_layer_that_does_not_fit_is_refused_before_a_kernel_reads_past_a_tensor(case, device):
    block, (path, name, value) = part("triton", "mabs.0", dw_sizes=[1, 3]), SHAPE_MISMATCHES[case]
    setattr(block.get_submodule(path), name, value)
    with pytest.raises(ValueError, match="not fit"):
        block.to(device)(noise((1, 5, 5, 12)).to(device))


def test_auto_takes_second_derivatives_from_the_plain_layers(device, monkeypatch):
    def penalty_gradients(backend):
        torch.manual_seed(0)
        mab, x = part(backend, "mabs.0", dw_sizes=[1, 3]).to(device), noise((1, 3, 4, 12)).to(device).requires_grad_()
        (slope,) = torch.autograd.grad(mab(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *mab.parameters()])

    monkeypatch.setitem(dispatch.AUTO, device.type, "triton")
    torch.testing.assert_close(penalty_gradients("auto"), penalty_gradients("torch"), rtol=1e-3, atol=1e-3)


def test_second_derivatives_are_refused(device):
    x = noise((1, 3, 4, 12)).to(device).requires_grad_()
    y = part("triton", "mabs.0", dw_sizes=[1, 3]).to(device)(x)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_an_empty_batch_has_gradients_of_zero(device):
    block = part("triton", "mabs.0", dw_sizes=[1, 3]).to(device)
    block(torch.zeros(0, 4, 5, 12, device=device)).sum().backward()
    assert not any(parameter.grad.any() for parameter in block.parameters())


def test_a_group_compiles_as_one_graph_for_all_sizes(device):
    group = randomise(part("triton", dw_sizes=[1, 3])).to(device)
    compiled = torch.compile(group, backend="aot_eager", fullgraph=True, dynamic=True)
    for i, image in enumerate([(4, 5), (6, 7)]):
        x = noise((1, 12, *image)).to(device)
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            found = results(compiled, x, torch.float32)
        torch.testing.assert_close(list(found.values()), list(results(group, x, torch.float32).values()))
