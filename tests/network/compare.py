"""Comparing a network on one back end with the same network on another."""

import torch

from mat_arch import MAT
from tests.tiny import TINY


def error(actual, expected):
    """The largest difference over the largest value."""
    assert actual.shape == expected.shape
    return ((actual.double() - expected.double()).abs().max() / expected.abs().max()).item()


def lively(backend, cls=MAT, **config):
    """The same weights for every back end, with biases and norms far enough from their start to matter."""
    torch.manual_seed(0)
    net = cls(**{"upscale": 2, **TINY, **config}, backend=backend)
    with torch.no_grad():
        for name, parameter in net.named_parameters():
            if "norm" in name or "rpb" in name:
                parameter += 0.5 * torch.randn_like(parameter)
    return net


def results(net, x):
    """The output and every gradient, by name."""
    x = x.clone().requires_grad_()
    net.zero_grad()
    y = net(x)
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.dtype))
    grads = {name: parameter.grad for name, parameter in net.named_parameters() if parameter.grad is not None}
    return {"output": y.detach(), "input": x.grad, **grads}


def assert_agree(actual, expected, output=2e-5, grad=2e-4):
    """The default tolerances are those that hold between independent implementations in fp32."""
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert error(actual[name], value) <= (output if name == "output" else grad), name


def image(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(2))
