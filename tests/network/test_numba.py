"""Compares the fused CPU kernels with the plain layers, and tests their threads, memory pool and disk cache."""

import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mat_arch.kernels.numba import activation, blocks, dense, memory, ops
from mat_arch.kernels.numba.precision import FP32
from mat_arch.kernels.numba.simd import HAS_BF16
from tests.network.compare import assert_agree, error, image, lively, results
from tests.tiny import ROOT


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def poisoned(monkeypatch):
    """Fill every new buffer with NaN, to expose a kernel that reads padding or skips a pixel."""
    take = memory.Pool.take
    monkeypatch.setattr(
        memory.Pool, "take", lambda *arguments: take(*arguments).view(torch.int32).fill_(-1).view(torch.float32)
    )


@pytest.mark.parametrize(
    ("shape", "count", "config"),
    [
        ((1, 3, 64, 64), 1, {}),
        ((3, 3, 67, 81), 2, {"upscale": 3, "qkv_bias": False}),
        ((2, 3, 65, 79), 7, {"upsampler": "pixelshuffle", "rel_pos_bias": False, "img_range": 255}),
        ((1, 3, 70, 66), 3, {"mlp_ratio": 3.5, "dw_sizes": [5, 1, 9], "expanded_ratio": 3.35, "local_dwconv": 1}),
    ],
)
def test_outputs_and_every_gradient_are_those_of_the_plain_layers(shape, count, config, threads, poisoned):
    x = image(*shape)
    expected = results(lively("torch", **config).double(), x.double())
    threads(count)
    net = lively("numba", **config)
    assert_agree(results(net, x), expected)
    with torch.inference_mode():
        assert error(net(x), expected["output"]) < 2e-5


@pytest.mark.parametrize("height", [64, 66, 76, 77, 101])
def test_inference_in_bands_is_bit_identical_to_a_single_pass(height, monkeypatch, poisoned):
    monkeypatch.setattr(blocks, "BAND", 25)
    net, x = lively("numba"), image(2, 3, height, 64)
    expected = net(x)
    with torch.no_grad():
        assert torch.equal(net(x), expected)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_gradients_repeat_bit_for_bit(count, threads):
    threads(count)
    net, x = lively("numba"), image(3, 3, 65, 70)
    first, *others = (results(net, x) for _ in range(4))
    assert all(torch.equal(first[name], again[name]) for again in others for name in first)


def test_gelu_is_the_exact_one():
    x = torch.cat([torch.linspace(-9, 9, 100_000), torch.tensor([-1e30, -1e4, 1e4, 1e30])]).view(1, 1, 1, -1)
    wide = x.double().requires_grad_()
    expected = torch.nn.functional.gelu(wide)
    (slope,) = torch.autograd.grad(expected.sum(), wide)
    assert torch.allclose(activation.forward(x, FP32)[0].double(), expected, rtol=2e-7, atol=2e-7)
    assert torch.allclose(
        activation.backward(torch.ones_like(x), torch.zeros(1, 1), x, FP32).double(), slope, atol=4e-7
    )


def test_spare_lanes_multiply_nothing_that_was_left_in_memory(poisoned, monkeypatch):
    """The results would be right, but subnormal numbers there would make them slow."""
    sums = []
    monkeypatch.setattr(dense, "thread_sums", lambda *shape: sums.append(memory.thread_sums(*shape)) or sums[0])
    x = memory.new_planes(torch.ones(1, 1, 9, 20), 5).fill_(1)
    dense.backward(x, x, dense.Dense(torch.ones(1, 5, 5, 1, 1), torch.ones(5), FP32))
    assert sums[0].isfinite().all()


def test_nan_is_not_swallowed():
    net = lively("numba")
    net.body[0].mabs[1].attn.rpb[0].data[0, 2, 2] = torch.nan
    assert net(image(1, 3, 64, 64)).isnan().all()


@pytest.mark.parametrize("name", ["attn.qkv.bias", "ffn.fc1.bias", "ffn.dwconv.proj.1.weight"])
def test_rounding_to_bf16_keeps_a_nan_with_every_bit_set(name):
    net = lively("numba")
    net.body[0].mabs[1].get_parameter(name).data.view(torch.int32).flatten()[1] = 0x7FFFFFFF  # CUDA's NaN
    with torch.autocast("cpu", torch.bfloat16):
        assert net(image(1, 3, 64, 64)).isnan().all()


@pytest.mark.parametrize("outputs", [18, 24])
def test_a_last_layer_of_another_width_is_refused(outputs):
    first, second = lively("numba"), lively("numba")
    first.body[0].mabs[0].attn.proj = torch.nn.Linear(20, outputs)
    second.body[0].mabs[0].ffn.fc2 = torch.nn.Conv2d(20, outputs, 1)
    for net in (first, second):
        with torch.no_grad(), pytest.raises(ValueError, match=f"20 to {outputs} channels does not fit"):
            net(image(1, 3, 64, 64))


def test_layer_norm_without_eps_has_finite_gradients():
    nets = lively("numba"), lively("torch")
    for net in nets:
        net.body[0].mabs[0].norm1.eps = 0.0
    assert_agree(*(results(net, image(1, 3, 65, 67)) for net in nets))


def test_bf16_is_close_and_is_used_where_the_cpu_has_it(poisoned):
    net, x = lively("numba", expanded_ratio=1.05), image(2, 3, 65, 70)
    exact = results(net, x)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = results(net, x)
    assert_agree(rounded, exact, output=2**-8, grad=2**-5)
    assert torch.equal(rounded["output"], exact["output"]) != HAS_BF16


@pytest.mark.parametrize(
    "config",
    [
        {"num_feat": 18, "dw_sizes": [1, 3], "mlp_ratio": 1},  # odd heads and filter groups, which cannot be packed
        {"num_feat": 52, "dw_sizes": [3]},  # classical MAT's head size, which takes several chunks
    ],
)
def test_bf16_takes_any_channel_counts(config, poisoned):
    x = image(1, 3, 64, 67)
    exact = results(lively("torch", **config), x)
    with torch.autocast("cpu", torch.bfloat16):
        assert_agree(results(lively("numba", **config), x), exact, output=2**-7, grad=2**-4)


def test_saved_tensors_may_be_copied_to_another_layout(poisoned):
    """Offloading does this. The margins that attention reads must survive it, as must packed bf16."""
    net, x = lively("numba"), image(1, 3, 64, 67)
    with torch.autocast("cpu", torch.bfloat16):
        expected = results(net, x)
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().contiguous(), lambda saved: saved):
            copied = results(net, x)
    assert all(torch.equal(copied[name], expected[name]) for name in expected)


def test_a_hook_that_rounds_saved_floats_leaves_packed_ones_whole():
    def shrink(saved):
        return saved.half() if saved.is_floating_point() else saved

    def restore(saved):
        return saved.float() if saved.is_floating_point() else saved

    net, x = lively("numba"), image(1, 3, 64, 67)
    with torch.autocast("cpu", torch.bfloat16):
        expected = results(net, x)
        with torch.autograd.graph.saved_tensors_hooks(shrink, restore):
            assert_agree(results(net, x), expected, grad=2**-5)


def test_compiled_graphs_are_told_the_right_shapes_of_packed_maps():
    block, x = lively("numba").body[0].mabs[0], image(1, 20, 9, 19)
    attention = [
        *block.norm1.parameters(),
        *block.attn.qkv.parameters(),
        *block.attn.proj.parameters(),
        *block.attn.rpb,
    ]
    filters = list(block.ffn.dwconv.parameters())
    star = [
        *block.norm2.parameters(),
        *block.ffn.fc1.parameters(),
        *block.ffn.fc2.parameters(),
        *filters[::2],
        *filters[1::2],
    ]
    for operator, parameters in (ops.attention_block, attention), (ops.star_block, star):
        arguments = x, parameters, None, [1, 1], 1.0, 1e-5, HAS_BF16, True
        torch.library.opcheck(operator, arguments, test_utils="test_faketensor")


def test_layer_norm_is_accurate_on_a_large_mean():
    x = torch.randn(1, 8, 4, 16, generator=torch.Generator().manual_seed(0)) + 1000
    identity = dense.Dense(torch.eye(8)[None, :, :, None, None], torch.zeros(8), FP32, eps=1e-5)
    expected = torch.nn.functional.layer_norm(x.double().movedim(1, 3), [8]).movedim(3, 1)
    assert error(dense.forward(x, identity), expected) < 1e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_of_half_precision(dtype):
    x = image(1, 3, 64, 64)
    y = lively("numba").to(dtype)(x.to(dtype))
    assert y.dtype == dtype
    assert error(y, lively("torch")(x)) < 4 * torch.finfo(dtype).eps


def test_channels_last_weights_and_frozen_layers():
    nets = [lively(backend).to(memory_format=torch.channels_last) for backend in ("numba", "torch")]
    for net in nets:
        net.body[0].lab.requires_grad_(False)
    assert_agree(*(results(net, image(2, 3, 64, 65)) for net in nets))


@pytest.mark.skipif(torch.__version__ < "2.8", reason="its Inductor fails while it splits a loop")
def test_compiles_as_one_graph():
    net, x = lively("auto"), image(2, 3, 64, 70)
    expected = results(net, x)
    net.compile(fullgraph=True)
    assert_agree(results(net, x), expected)
    with torch.no_grad():
        assert error(net(x[:, :, :50, :67]), lively("torch")(x[:, :, :50, :67])) < 2e-5


def test_second_derivatives_are_refused_and_not_silently_zero():
    x = image(1, 3, 64, 64).requires_grad_()
    with pytest.raises(NotImplementedError, match='backend="torch"'):
        torch.autograd.grad(lively("numba")(x).sum(), x, create_graph=True)


def test_an_operator_passes_torchs_opcheck():
    x, *parameters = (torch.randn(shape, requires_grad=True) for shape in [(2, 5, 7, 19), (4, 5, 3, 3), (4,)])
    torch.library.opcheck(ops.conv, (x, parameters, None, [1], 1.0, 0.0, False, True))


def test_python_threads_may_share_a_network():
    net, images = lively("numba"), [image(1, 3, 64 + i % 2, 64) * i for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(torch.no_grad()(net), images))
    assert all(error(y, net(x)) < 1e-6 for x, y in zip(images, together, strict=True))


def test_kernels_run_on_several_threads_in_a_forked_process(threads):
    threads(2)
    x = torch.randn(1, 2, 5, 7)
    expected = activation.forward(x, FP32)[0].clone()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(not torch.equal(activation.forward(x, FP32)[0], expected)), daemon=True
    )
    child.start()
    child.join(300)
    assert child.exitcode == 0


def test_memory_is_used_again_but_never_while_a_tensor_holds_it():
    pool = memory.Pool()
    first = pool.take(1000, 0)
    address, view = first.data_ptr(), first[10:]
    del first
    assert pool.take(1000, 0).data_ptr() != address
    del view
    assert pool.take(1000, 0).data_ptr() == address


def test_idle_memory_stays_bounded_when_sizes_keep_changing():
    pool = memory.Pool()
    for size in range(1000, 1100):
        pool.take(size, 0)
    pool.take(memory.LARGE, 0)
    assert sum(buffer.size for buffers in pool.free.values() for buffer in buffers) <= 2 * 1100


@pytest.mark.parametrize("large", [memory.LARGE, 40_000])
@pytest.mark.parametrize("bf16", [False, True])
def test_more_blocks_allocate_no_more_buffers(large, bf16, monkeypatch):
    """At this width, attention's margin makes its buffer differ in size from the others."""
    allocate, margins, counts = memory._allocate, [], []
    monkeypatch.setattr(memory, "_allocate", lambda size, margin: margins.append(margin) or allocate(size, margin))
    monkeypatch.setattr(memory, "LARGE", large)
    for depth in (6, 12):
        monkeypatch.setattr(memory, "POOL", memory.Pool(large))
        net = lively("numba", depth=depth)
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            net(image(1, 3, 64, 74))
        counts.append(sum(map(bool, margins)))  # Scratch memory has none.
        margins.clear()
    assert 0 < counts[1] <= counts[0]


def test_a_failed_allocation_does_not_stop_large_buffers_from_being_given_back():
    pool = memory.Pool()
    with pytest.raises(MemoryError):
        pool.take(1 << 55, 0)
    pool.take(memory.LARGE, 0)
    assert not any(pool.free.values())


def run_python(code, cwd=ROOT, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


GELU_OF_ONE = """
import sys, torch
from mat_arch.kernels.numba import activation, precision
sys.stderr = sys.stdout
print(f"{activation.forward(torch.ones(1, 1, 1, 1), precision.FP32)[0].item():.5f}")
"""


def test_compiled_code_is_kept_on_disk_and_runs_where_nothing_can_be_written(tmp_path):
    package = shutil.copytree(ROOT / "mat_arch", tmp_path / "mat_arch", ignore=shutil.ignore_patterns("__pycache__"))
    (package / "kernels/numba/__pycache__").touch()  # even root cannot create a folder where a file is
    places = {"NUMBA_CACHE_DIR": "", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    cold, warm = (run_python(GELU_OF_ONE, tmp_path, **places) for _ in range(2))
    assert (cold.startswith("MAT is compiling"), cold.splitlines()[1:], warm) == (True, ["0.84134"], "0.84134\n")
    places["XDG_CACHE_HOME"] = str(package / "__init__.py")
    assert run_python(GELU_OF_ONE, tmp_path, **places) == cold


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="every other test uses 8 lanes here")
def test_a_cpu_without_avx512_gets_the_same_results():
    code = """
from mat_arch.kernels.numba.simd import LANES
from tests.network.compare import *
x = image(2, 3, 65, 77)
assert_agree(results(lively("numba"), x), results(lively("torch"), x))
print(LANES)
"""
    assert run_python(code, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma") == "8\n"
