"""Tests offsets beyond 2³¹. Only the programs of one corner run, so the rest of each tensor takes no real memory."""

import pytest
import torch
from torch.nn import functional as F

from mat_arch.kernels.triton import attention, runtime
from mat_arch.kernels.triton.linear import linear
from mat_arch.kernels.triton.self_check import noise, randomise
from mat_arch.kernels.triton.star import star
from tests import brute_force

pytestmark = pytest.mark.skipif(not runtime.INTERPRETED, reason="benchmarks.gpu checks this on a GPU")
SIDE, CHANNELS, CORNER = 6016, 60, 16  # 2.17 billion values, a multiple of the tile size


@pytest.fixture(autouse=True)
def only_the_last_programs(monkeypatch):
    """Make the interpreter run only the last two programs along each axis of a large grid."""
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.interpreter import interpreter_builder as builder

    run, place = InterpretedFunction.run, builder.set_grid_idx

    def run_the_last(self, *arguments, grid, **keywords):
        full = (*grid, 1, 1)[:3]

        def from_the_end(*index):
            builder.set_grid_dim(*full)
            place(*(size - 1 - i for size, i in zip(full, index, strict=True)))

        monkeypatch.setattr(builder, "set_grid_idx", from_the_end)
        run(self, *arguments, grid=tuple(min(size, 2) if max(grid) > 99 else size for size in grid), **keywords)

    monkeypatch.setattr(InterpretedFunction, "run", run_the_last)


def with_corner(corner):
    """Return a huge uninitialised tensor with `corner` at its bottom right, inside a margin of zeros."""
    full = torch.empty(1, SIDE, SIDE, corner.shape[3], dtype=torch.float16)
    full[:, -2 * CORNER :, -2 * CORNER :] = 0
    full[:, -CORNER:, -CORNER:] = corner
    return full


def assert_same_corner(function, reference):
    corner = noise((1, CORNER, CORNER, CHANNELS)).half()
    x, small = with_corner(corner).requires_grad_(), corner.double().requires_grad_()
    assert x.numel() > 2**31
    y, expected = function(x), reference(small)
    cotangent = noise(expected.shape, seed=1).half()
    (d_x,), (d_small,) = (
        torch.autograd.grad(y, x, with_corner(cotangent)),
        torch.autograd.grad(expected, small, cotangent),
    )
    for ours, theirs in ((y, expected), (d_x, d_small)):
        torch.testing.assert_close(ours[:, -8:, -8:].double(), theirs[:, -8:, -8:], rtol=5e-3, atol=5e-3)


def test_attention():
    settings = ([], [3], [1], 1, 0.2)
    assert_same_corner(lambda x: attention(x, *settings), lambda x: brute_force.attention(x, *settings))


def test_star():
    layers = randomise(torch.nn.ModuleList(torch.nn.Conv2d(30, 30, 3, padding=1, groups=30) for _ in range(2)))

    def plain(x):
        gate, value = (h + layers[i](h) for i, h in enumerate(x.float().permute(0, 3, 1, 2).chunk(2, 1)))
        return (F.gelu(gate) * value).permute(0, 2, 3, 1).double()

    assert_same_corner(lambda x: star(x, list(layers)), plain)


def test_linear():
    corner, layer = noise((1, CORNER, CORNER, CHANNELS)).half(), randomise(torch.nn.Linear(CHANNELS, CHANNELS))
    x = with_corner(corner)
    found, last = linear(x, layer, torch.float16, residual=x)[0, -1, -CORNER:], corner[0, -1].float()
    torch.testing.assert_close(found.float(), last + layer(last), rtol=5e-3, atol=5e-3)
