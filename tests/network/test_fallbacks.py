"""Changes to a network that the kernels cannot follow, and that are not a layer's."""

import pytest
import torch
from torch import nn

from mat_arch import MAT
from mat_arch.errors import InputError
from tests.tiny import TINY

X = torch.randn(1, 12, 13, 20, generator=torch.Generator().manual_seed(0))


def block(backend):
    torch.manual_seed(0)
    return MAT(**TINY, backend=backend).body[0].mabs[0]


def test_a_learnt_scale_gets_its_gradient():
    def gradient(backend):
        mab = block(backend)
        mab.attn.scale = nn.Parameter(torch.tensor(0.3))
        return torch.autograd.grad(mab(X).square().sum(), mab.attn.scale)

    torch.testing.assert_close(gradient("auto"), gradient("torch"), rtol=1e-4, atol=1e-4)
    with pytest.raises(InputError, match="scale"):
        gradient("numba")


def test_a_replaced_attention_operation_takes_effect():
    auto, plain = block("auto"), block("torch")
    auto.ops.attention = plain.ops.attention = lambda qkv, *settings: qkv[..., :20]
    torch.testing.assert_close(auto(X), plain(X))
