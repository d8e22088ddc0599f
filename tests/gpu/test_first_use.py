"""What a user sees when the kernels are wrong on their device, or do not build."""

from threading import current_thread, main_thread

import pytest
import torch

from mat_arch import MAT
from mat_arch.errors import InputError
from mat_arch.kernels import dispatch
from mat_arch.kernels import triton as backend
from mat_arch.kernels.triton import attention_ops, linear, star
from mat_arch.kernels.triton.self_check import TOLERANCE, noise, randomise, results
from mat_arch.upscale.memory import bytes_per_pixel
from mat_arch.upscale.precision import runs_fused
from tests.tiny import TINY

FP32 = torch.float32, torch.float32
SMALL_ATTENTION = "attention_block", 20, 2, (5, 3), (1, 2), True, True


@pytest.fixture
def auto_and_plain(device, monkeypatch):
    """Return a function that builds a MAB for `auto` and one for `torch`, in a process that has checked nothing."""
    monkeypatch.setattr(dispatch, "_refusals", {})
    monkeypatch.setattr(dispatch, "_warned", set())
    monkeypatch.setitem(dispatch.AUTO, device.type, "triton")
    return lambda **keys: [
        randomise(MAT(**TINY | keys, backend=name).body[0].mabs[0]).to(device) for name in ("auto", "torch")
    ]


def broken(*arguments, **keywords):
    raise RuntimeError("no C compiler")


def test_correct_kernels_pass_in_any_mode_and_draw_no_random_numbers(device):
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16):
        assert backend.run_self_check(device, FP32, True, "local_block", 12, 18) is None
    assert torch.equal(state, torch.get_rng_state())


def test_a_fault_in_the_bias_gradient_alone_is_found_and_does_not_stop_inference(device, monkeypatch):
    original = attention_ops._attend_backward

    def transposed(*arguments):
        d_qkv, d_bias = original(*arguments)
        return d_qkv, d_bias.mT

    monkeypatch.setattr(attention_ops, "_attend_backward", transposed)
    assert "gradient of layer.rpb.0" in backend.run_self_check(device, FP32, True, *SMALL_ATTENTION)
    assert backend.run_self_check(device, FP32, False, *SMALL_ATTENTION) is None


def test_when_nothing_builds_auto_warns_once_and_backend_triton_raises(device, monkeypatch, auto_and_plain):
    for module in (linear, attention_ops):
        monkeypatch.setattr(module, "launch", broken)
    auto, plain, named = (randomise(MAT(**TINY, backend=name).body).to(device) for name in ("auto", "torch", "triton"))
    x = noise((1, 20, 10, 11)).to(device)
    with pytest.warns(UserWarning, match="no C compiler") as warnings:
        torch.testing.assert_close([auto(x), auto(x)], [plain(x)] * 2)
    assert len(warnings) == 1
    with pytest.raises(InputError, match="no C compiler"):
        named(x)


def test_a_dtype_that_does_not_build_falls_back(device, monkeypatch, auto_and_plain):
    for module in (linear, attention_ops):
        monkeypatch.setattr(module, "launch", broken)
    (auto, plain), x = auto_and_plain(), noise((1, 5, 6, 20)).to(device)
    with torch.autocast(device.type, torch.bfloat16), pytest.warns(UserWarning, match="bfloat16.*compiler") as warnings:
        torch.testing.assert_close(auto(x), plain(x))
    assert len(warnings) == 1


@pytest.mark.filterwarnings("ignore:MAT uses the slower")
def test_the_memory_estimate_is_that_of_torch_once_triton_is_refused(device, monkeypatch, auto_and_plain):
    auto, plain = (MAT(**TINY, backend=name).to(device) for name in ("auto", "torch"))
    monkeypatch.setattr(backend, "run_self_check", lambda *_: None)
    assert bytes_per_pixel(auto, runs_fused(auto)) < bytes_per_pixel(plain, runs_fused(plain))
    dispatch._refusals.clear()
    monkeypatch.setattr(backend, "run_self_check", lambda *_: "it fails")
    assert bytes_per_pixel(auto, runs_fused(auto)) == bytes_per_pixel(plain, runs_fused(plain))


@torch.no_grad()
def test_a_fault_at_one_window_size_sends_only_that_size_to_torch(device, monkeypatch, auto_and_plain):
    original, launched = attention_ops.launch, []

    def wrong_for_windows_of_7(kernel, grid, *arguments, **constants):
        launched.append(constants.get("SIZES"))
        original(kernel, grid, *arguments, **constants)
        if kernel is attention_ops.kernels.forward and 7 in constants["SIZES"]:
            arguments[3].neg_()

    monkeypatch.setattr(attention_ops, "launch", wrong_for_windows_of_7)
    (auto, plain), x = auto_and_plain(kernel_sizes=[3, 7]), noise((1, 7, 8, 20)).to(device)
    with pytest.warns(UserWarning, match=r"the result of attention.*\(3, 7\).* differs"):
        torch.testing.assert_close([auto(x), auto(x)], [plain(x)] * 2, rtol=1e-3, atol=1e-3)
    launched.clear()
    auto_and_plain(kernel_sizes=[3, 5])[0](x)
    assert launched[-1] == (3, 5)


@pytest.mark.parametrize("weights", [torch.float32, torch.float16])
def test_the_check_launches_what_the_network_does(device, monkeypatch, auto_and_plain, weights):
    launches = {True: set(), False: set()}  # By whether the network, and not the check's thread, made them.

    def record(kernel, grid, *arguments, **constants):
        dtypes = [getattr(each, "dtype", None) for each in arguments]
        named = dict(zip(kernel.arg_names, arguments, strict=False)) | constants
        variant = kernel.fn.__name__, dtypes, [(name, value) for name, value in named.items() if name.isupper()]
        launches[current_thread() is main_thread()].add(str(variant))

    for module in (linear, star, attention_ops):
        monkeypatch.setattr(module, "launch", record)
    monkeypatch.setitem(TOLERANCE, torch.float16, Anything())  # Nothing is computed here.
    keys = {"num_feat": 12, "mlp_ratio": 3, "expanded_ratio": 1.5, "dw_sizes": [3, 5], "qkv_bias": False}
    group = MAT(**TINY | keys, backend="triton").body.to(device, weights)
    results(group, noise((1, 12, 10, 11)).to(device, weights), torch.float16)
    assert launches[True] == launches[False]
    assert len(launches[True]) > 15


class Anything:
    """A tolerance that every error is within, even NaN."""

    __ge__ = __gt__ = lambda self, error: True


def test_the_first_use_may_be_inside_a_compiled_graph(device, auto_and_plain):
    auto, plain = (block.attn for block in auto_and_plain(num_feat=8))
    x = noise((1, 5, 6, 8)).to(device)
    compiled = torch.compile(auto, backend="eager", fullgraph=True, dynamic=True)
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), plain(x), rtol=1e-3, atol=1e-3)
    assert [key[4:7] for key in dispatch._refusals if len(key) > 2] == [("attention", 8, 2)]


def test_a_first_use_during_a_graph_capture_raises_instead_of_rejecting_the_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="before you capture"):
        backend.run_self_check(torch.device("cuda", 0), FP32, False, *SMALL_ATTENTION)


def test_refusals_name_the_cause():
    assert "needs a CUDA GPU" in backend.check_device(torch.device("meta"))
    assert "float64" in backend.check_input(torch.float64, 10, True)
    assert "is 65" in backend.check_input(torch.float32, 65, True)
    assert backend.check_input(torch.bfloat16, 64, False) is None
