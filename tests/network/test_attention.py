import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mat_arch import MAT
from mat_arch.archs import mat_arch as arch
from mat_arch.errors import InputError
from mat_arch.kernels import numba
from tests import brute_force
from tests.network.compare import assert_agree, error, image, lively
from tests.tiny import TINY

BACKENDS = {"torch": arch.multi_range_attention, "numba": numba.attention}


def differentiate(attention, qkv, biases, *settings, dtype=torch.float32):
    """Return the output of `attention`, and the gradients of `qkv` and of each bias."""
    qkv, *biases = leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in (qkv, *biases)]
    y = attention(qkv, biases, *settings)
    grads = torch.autograd.grad(y, leaves, torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(dtype))
    return {"output": y, **dict(enumerate(grads))}


@pytest.mark.parametrize("seed", range(10))
def test_back_ends_agree_with_a_loop_over_pixels(seed):
    """Sides are near the minimum, so most sub-grids have unequal lengths and most windows touch a border."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    sizes = [draw.choice([3, 5, 7]) for _ in range(draw.randint(1, 3))]
    dilations = [draw.randint(1, 18 // size) for size in sizes]
    min_side = max(size * dilation for size, dilation in zip(sizes, dilations, strict=True))
    per_group, dim = draw.randint(1, 2), draw.choice([10, 26])
    heads = per_group * len(sizes)
    qkv = torch.randn(
        draw.randint(1, 2), min_side + draw.choice([0, 1, 4]), min_side + draw.randint(0, 19), 3 * heads * dim
    )
    biases = [torch.randn(per_group, 2 * size - 1, 2 * size - 1) for size in sizes] if seed % 4 else []
    arguments = (qkv, biases, sizes, dilations, heads, draw.uniform(0.1, 0.6))
    expected = differentiate(brute_force.attention, *arguments, dtype=torch.float64)
    for attention in BACKENDS.values():
        assert_agree(differentiate(attention, *arguments), expected, output=5e-6, grad=5e-6)


@pytest.mark.parametrize(
    ("height", "width", "size", "dilation"), [(91, 5, 3, 1), (170, 7, 3, 2), (4, 5, 1, 2), (57, 60, 3, 19)]
)
def test_tall_images_a_window_of_one_and_dilations_wider_than_a_vector(height, width, size, dilation, monkeypatch):
    monkeypatch.setattr(arch, "CPU_CHUNK", 10_000)
    torch.manual_seed(0)
    arguments = (
        torch.randn(1, height, width, 30),
        [torch.randn(1, 2 * size - 1, 2 * size - 1)],
        [size],
        [dilation],
        1,
        0.3,
    )
    expected = brute_force.attention(*arguments)
    for attention in BACKENDS.values():
        assert error(attention(*arguments), expected) < 5e-6


@pytest.mark.parametrize("backend", BACKENDS)
def test_logits_far_beyond_the_range_of_exp(backend):
    torch.manual_seed(0)
    arguments = (torch.randn(1, 11, 19, 30) * 12, [torch.randn(1, 9, 9) * 100], [5], [2], 1, 1.0)
    expected = differentiate(brute_force.attention, *arguments, dtype=torch.float64)
    # Logits reach 2,000, where fp32's own spacing is 1e-4.
    assert_agree(differentiate(BACKENDS[backend], *arguments), expected, output=1e-3, grad=1e-3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_pixel_depends_on_exactly_its_window(backend):
    qkv = torch.randn(1, 12, 23, 30, requires_grad=True)
    BACKENDS[backend](qkv, [], [3], [4], 1, 0.3)[0, 1, 9].sum().backward()
    seen = qkv.grad[0].abs().sum(2).nonzero().tolist()
    assert seen == [[y, x] for y in (1, 5, 9) for x in (5, 9, 13)]


def in_blocks(position, length, size):
    return min(position // size * size, length - size)


@pytest.mark.parametrize(
    ("start", "tile"),
    [(lambda p, n, size: min(p, n - size), 4), (lambda p, n, size: max(p - size + 1, 0), 4), (in_blocks, 1)],
)
def test_the_plain_attention_follows_another_window_rule(start, tile, monkeypatch):
    """The windows lie after their query, before it, or in fixed blocks."""

    def window(position, length, size, dilation):
        grid = range(position % dilation, length, dilation)
        first = start(position // dilation, len(grid), size)
        return torch.tensor(grid[first : first + size]), torch.arange(first, first + size) - position // dilation

    def window_starts(length, size, dilation, device):
        return torch.stack([window(position, length, size, dilation)[0][0] for position in range(length)])

    monkeypatch.setattr(brute_force, "window", window)
    monkeypatch.setattr(arch, "window_starts", window_starts)
    monkeypatch.setattr(arch, "TILE", tile)
    torch.manual_seed(0)
    arguments = (torch.randn(2, 11, 23, 24), [torch.randn(2, 9, 9)], [5], [2], 2, 0.3)
    assert error(arch.multi_range_attention(*arguments), brute_force.attention(*arguments)) < 5e-6


def test_gradients_are_the_same_in_chunks(monkeypatch):
    torch.manual_seed(0)
    arguments = (arch.multi_range_attention, torch.randn(2, 75, 9, 24), [torch.randn(2, 5, 5)], [3], [2], 2, 0.3)
    whole = differentiate(*arguments)
    monkeypatch.setattr(arch, "CPU_CHUNK", 1)
    assert_agree(differentiate(*arguments), whole, output=1e-6, grad=5e-6)


def test_in_bf16_the_gradient_of_a_bias_keeps_its_many_small_terms():
    torch.manual_seed(0)
    qkv, bias = (torch.randn(shape).bfloat16() for shape in [(4, 64, 64, 12), (1, 5, 5)])
    arguments = (arch.multi_range_attention, qkv, [bias], [3], [1], 1, 0.5)
    assert_agree(differentiate(*arguments, dtype=torch.bfloat16), differentiate(*arguments), output=1e-2, grad=1e-2)


def test_off_the_cpu_the_plain_path_takes_under_2000_operations():
    """Every operation that is not a view costs a launch on a GPU."""
    launches = []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if not operation.is_view and operation is not torch.ops.aten._unsafe_view.default:
                launches.append(operation)
            return operation(*args, **kwargs or {})

    net, x = MAT(backend="torch").to("meta"), torch.empty(1, 3, 180, 320, device="meta")
    with torch.no_grad(), Counting():
        net(x)
    assert 1000 < len(launches) < 2000


def test_blocks_that_work_at_another_size_get_their_own_tiles():
    net, x = lively("torch", depth=4), image(1, 3, 64, 70)
    net.body[0].mabs[2].register_forward_pre_hook(lambda _, inputs: inputs[0].transpose(1, 2))
    net.body[0].mabs[2].register_forward_hook(lambda _, inputs, y: y.transpose(1, 2))
    seen = []
    with net.body.register_forward_hook(lambda _, inputs, y: seen.extend([*inputs, y])):
        net(x)
    assert torch.equal(seen[1], net.body(seen[0]))  # Called alone, the body shares nothing.


def test_the_window_rule_is_nattens():
    pytest.importorskip("natten")
    x = image(1, 3, 65, 70)
    with torch.no_grad():
        theirs, ours = (lively(backend, rel_pos_bias=False)(x) for backend in ("natten", "torch"))
    assert error(ours, theirs) < 2e-6


def test_a_back_end_asked_for_by_name_says_why_it_cannot_run():
    with pytest.raises(InputError, match=r"numba.*float64"):
        MAT(**TINY, backend="numba").double()(image(1, 3, 8, 8).double())
    if not hasattr(pytest.importorskip("natten.functional"), "na2d_qk"):
        with pytest.raises(InputError, match="rel_pos_bias: false"):
            MAT(**TINY, backend="natten")(image(1, 3, 8, 8))
