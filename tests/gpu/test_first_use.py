"""What a user sees when the kernels are wrong on their device, or do not build."""

import pytest
import torch

from mat_arch import MAT
from mat_arch.errors import InputError
from mat_arch.kernels import chooser
from mat_arch.kernels import triton as backend
from mat_arch.kernels.triton import attention_ops, linear
from mat_arch.kernels.triton.self_check import noise, randomise
from tests.tiny import TINY


def test_sound_kernels_pass_in_any_mode_and_draw_no_random_numbers(device):
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16):
        assert backend.device_refusal(device) is None
    assert torch.equal(state, torch.get_rng_state())


def test_a_fault_in_the_bias_gradient_alone_is_found(device, monkeypatch):
    sound = attention_ops._attend_backward

    def transposed(*arguments):
        d_qkv, d_bias = sound(*arguments)
        return d_qkv, d_bias.mT

    monkeypatch.setattr(attention_ops, "_attend_backward", transposed)
    assert "gradient of attn.rpb.0 differs" in backend.device_refusal(device)


def test_when_a_kernel_does_not_build_auto_warns_once_and_the_name_raises(device, monkeypatch):
    def broken(*arguments, **keywords):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(linear, "launch", broken)
    monkeypatch.setattr(chooser, "_refusals", {})
    monkeypatch.setitem(chooser.AUTO, device.type, "triton")
    auto, plain, named = (randomise(MAT(**TINY, backend=name).body).to(device) for name in ("auto", "torch", "triton"))
    x = noise((1, 20, 10, 11)).to(device)
    with pytest.warns(UserWarning, match="no C compiler") as warnings:
        torch.testing.assert_close([auto(x), auto(x)], [plain(x)] * 2)
    assert len(warnings) == 1
    with pytest.raises(InputError, match="no C compiler"):
        named(x)


def test_refusals_name_the_cause():
    assert "needs a CUDA GPU" in backend.device_refusal(torch.device("meta"))
    assert "float64" in backend.refusal(torch.float64, 10, True)
    assert "is 65" in backend.refusal(torch.float32, 65, True)
    assert backend.refusal(torch.bfloat16, 64, False) is None
