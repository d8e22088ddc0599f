"""Compares the attention kernels with a reference that loops over pixels."""

import pytest
import torch

from mat_arch.kernels.triton import attention
from mat_arch.kernels.triton.attention_ops import _cached_leads
from mat_arch.kernels.triton.self_check import noise
from tests import brute_force

TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}
CASES = {  # (B, H, W), sizes, dilations, heads, head_dim, biased, dtype
    "MAT-light's window sizes": ((1, 11, 19), [7, 9, 11], [1, 1, 1], 3, 10, True, torch.float16),
    "an interior tile": ((1, 27, 18), [5], [1], 1, 10, True, torch.float32),
    "sub-grids of unequal length": ((1, 10, 17), [3, 5], [3, 2], 2, 10, True, torch.float32),
    "two images and two heads per group": ((2, 6, 9), [3, 5], [2, 1], 4, 4, True, torch.bfloat16),
    "a window size of classical MAT": ((1, 17, 19), [17], [1], 1, 26, True, torch.float16),
    "a head that needs no padding, unbiased": ((1, 9, 7), [7], [1], 1, 16, False, torch.float32),
    "the widest head": ((1, 9, 5), [5], [1], 1, 64, True, torch.float32),
    "an odd head and a window size of one": ((1, 4, 9), [1, 3], [1, 1], 2, 7, True, torch.float32),
}


def inputs(shape, sizes, heads, dim, biased=True):
    biases = [noise((heads // len(sizes), 2 * size - 1, 2 * size - 1), seed=size) for size in sizes if biased]
    return noise((*shape, 3 * heads * dim)), biases


def run(function, qkv, biases, *settings):
    """Return the output of `function` and the gradients of `qkv` and `biases`, in fp64 on the CPU."""
    leaves = [tensor.detach().requires_grad_() for tensor in (qkv, *biases)]
    out = function(leaves[0], leaves[1:], *settings)
    cotangent = noise(out.shape, seed=99).bfloat16().to(out)
    return [tensor.detach().cpu().double() for tensor in (out, *torch.autograd.grad(out, leaves, cotangent))]


@pytest.mark.parametrize("case", CASES)
def test_result_and_gradients_match_the_loop(case, device):
    shape, sizes, dilations, heads, dim, biased, dtype = CASES[case]
    qkv, biases = inputs(shape, sizes, heads, dim, biased)
    qkv, settings = qkv.to(dtype), (sizes, dilations, heads, 0.9 * dim**-0.5)
    expected = run(brute_force.attention, qkv.double(), [bias.double() for bias in biases], *settings)
    found = run(attention, qkv.to(device), [bias.to(device) for bias in biases], *settings)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).abs().max() <= TOLERANCE[dtype] * theirs.abs().max().clamp(min=1)


def test_deterministic_mode_gives_each_program_its_own_bias_gradient(device, monkeypatch):
    """The gradient is identical in either order of the programs, whereas in the default mode the order matters."""
    if device.type != "cpu":
        pytest.skip("only the interpreter can be told to run programs backwards")
    from triton.runtime.interpreter import interpreter_builder as builder

    qkv, biases = inputs((2, 9, 9), [3], 1, 4)
    monkeypatch.setattr("mat_arch.kernels.triton.attention_ops.SHARED_COPIES", 1)
    forwards = builder.set_grid_idx

    def backwards(*place):
        forwards(*(size - 1 - i for size, i in zip(builder.grid_dim, place, strict=True)))

    def gradient(order, deterministic):
        monkeypatch.setattr(builder, "set_grid_idx", order)
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: deterministic)
        return run(attention, qkv, biases, [3], [1], 1, 0.5)[2]

    repeatable, shared = gradient(forwards, True), gradient(forwards, False)
    assert torch.equal(repeatable, gradient(backwards, True))
    assert not torch.equal(shared, gradient(backwards, False))
    torch.testing.assert_close(repeatable, shared, rtol=1e-5, atol=1e-5)


def test_fp16_logits_may_exceed_fp16(device):
    qkv, biases = inputs((1, 5, 6), [3], 1, 10)
    qkv = (1e4 * qkv).half()
    expected = brute_force.attention(qkv.double(), [biases[0].double()], [3], [1], 1, 0.3)
    found = attention(qkv.to(device), [biases[0].to(device)], [3], [1], 1, 0.3)
    torch.testing.assert_close(found.cpu().double(), expected, rtol=1e-3, atol=1)


def test_features_smaller_than_a_window_are_refused(device):
    with pytest.raises(ValueError, match="span 6 pixels, but the features are 5 × 9"):
        attention(torch.zeros(1, 5, 9, 12, device=device), [], [3], [2], 1, 1.0)


def test_a_size_first_seen_in_inference_mode_can_be_trained_on(device):
    qkv = noise((1, 3, 4, 12)).to(device)
    with torch.inference_mode():
        first = attention(qkv, [], [3], [1], 1, 1.0)
    assert torch.equal(run(attention, qkv, [], [3], [1], 1, 1.0)[0], first.cpu().double())


def test_streams_share_no_table_of_windows(device):
    """One stream could read the table before another has written it."""
    streams, qkv = torch.get_device_module(device), torch.zeros(1, 3, 4, 12, device=device)
    first = _cached_leads(qkv, [3], [1])
    with streams.stream(streams.Stream()):
        assert _cached_leads(qkv, [3], [1]) is not first
    assert _cached_leads(qkv, [3], [1]) is first
