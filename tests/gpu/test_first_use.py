"""What a user sees when the kernels are wrong on their device, or do not build."""

import pytest
import torch

from mat_arch import MAT
from mat_arch.errors import InputError
from mat_arch.kernels import dispatch
from mat_arch.kernels import triton as backend
from mat_arch.kernels.triton import attention_ops, linear
from mat_arch.kernels.triton.self_check import noise, randomise
from tests.tiny import TINY


def test_correct_kernels_pass_in_any_mode_and_draw_no_random_numbers(device):
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16):
        assert backend.check_device(device) is None
    assert torch.equal(state, torch.get_rng_state())


def test_a_fault_in_the_bias_gradient_alone_is_found(device, monkeypatch):
    original = attention_ops._attend_backward

    def transposed(*arguments):
        d_qkv, d_bias = original(*arguments)
        return d_qkv, d_bias.mT

    monkeypatch.setattr(attention_ops, "_attend_backward", transposed)
    assert "gradient of attn.rpb.0 differs" in backend.check_device(device)


def test_when_a_kernel_does_not_build_auto_warns_once_and_backend_triton_raises(device, monkeypatch):
    def broken(*arguments, **keywords):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(linear, "launch", broken)
    monkeypatch.setattr(dispatch, "_refusals", {})
    monkeypatch.setitem(dispatch.AUTO, device.type, "triton")
    auto, plain, named = (randomise(MAT(**TINY, backend=name).body).to(device) for name in ("auto", "torch", "triton"))
    x = noise((1, 20, 10, 11)).to(device)
    with pytest.warns(UserWarning, match="no C compiler") as warnings:
        torch.testing.assert_close([auto(x), auto(x)], [plain(x)] * 2)
    assert len(warnings) == 1
    with pytest.raises(InputError, match="no C compiler"):
        named(x)


@pytest.fixture
def auto_and_plain(device, monkeypatch):
    """Return a function that builds a MAB for `auto` and one for `torch`, as if only the device check had passed."""
    monkeypatch.setattr(dispatch, "_refusals", {("triton", device): None})
    monkeypatch.setitem(dispatch.AUTO, device.type, "triton")
    return lambda **keys: [
        randomise(MAT(**TINY | keys, backend=name).body[0].mabs[0]).to(device) for name in ("auto", "torch")
    ]


def test_a_fault_at_one_head_size_sends_only_that_size_to_torch(device, monkeypatch, auto_and_plain):
    original, launched = attention_ops.launch, []

    def wrong_for_heads_of_6(kernel, grid, *arguments, **constants):
        launched.append(constants.get("DIM"))
        original(kernel, grid, *arguments, **constants)
        if kernel is attention_ops.kernels.forward and constants["DIM"] == 6:
            arguments[3].neg_()

    monkeypatch.setattr(attention_ops, "launch", wrong_for_heads_of_6)
    (auto, plain), x = auto_and_plain(num_feat=12), noise((1, 5, 6, 12)).to(device)
    with pytest.warns(UserWarning, match="with heads of 6 channels, in torch.float32 its result differs") as warnings:
        torch.testing.assert_close([auto(x), auto(x)], [plain(x)] * 2, rtol=1e-3, atol=1e-3)
    assert len(warnings) == 1
    auto_and_plain()[0](noise((1, 5, 6, 20)).to(device))
    assert launched[-1] == 10


def test_a_dtype_that_does_not_build_falls_back(device, monkeypatch, auto_and_plain):
    def broken(*arguments, **keywords):
        raise RuntimeError("bf16 needs sm_80")

    monkeypatch.setattr(linear, "launch", broken)
    (auto, plain), x = auto_and_plain(), noise((1, 5, 6, 20)).to(device)
    with torch.autocast(device.type, torch.bfloat16), pytest.warns(UserWarning, match="bfloat16.*sm_80") as warnings:
        torch.testing.assert_close(auto(x), plain(x))
    assert len(warnings) == 1


def test_the_first_use_may_be_inside_a_compiled_graph(device, auto_and_plain):
    auto, plain = (block.attn for block in auto_and_plain(num_feat=8))
    x = noise((1, 5, 6, 8)).to(device)
    compiled = torch.compile(auto, backend="eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(compiled(x), plain(x), rtol=1e-3, atol=1e-3)
    assert dispatch._refusals["triton", device, torch.float32, 4, True] is None


def test_a_first_use_during_a_graph_capture_raises_instead_of_rejecting_the_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="before you capture"):
        backend.check_device(torch.device("cuda", 0))


def test_refusals_name_the_cause():
    assert "needs a CUDA GPU" in backend.check_device(torch.device("meta"))
    assert "float64" in backend.check_input(torch.float64, 10, True)
    assert "is 65" in backend.check_input(torch.float32, 65, True)
    assert backend.check_input(torch.bfloat16, 64, False) is None
