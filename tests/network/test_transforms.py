"""Under a transform of torch that the kernels cannot serve, `auto` gives what the plain layers give."""

import io

import pytest
import torch
from torch import func
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

from mat_arch.errors import InputError
from tests.network.compare import error, image, lively

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:MAT runs")  # The first: torch's jit.script.
X = image(2, 3, 9, 66)


def loss(net, weights, x):
    return func.functional_call(net, weights, x).square().sum()


def with_dual_numbers(net):
    with forward_ad.dual_level():
        return [forward_ad.unpack_dual(net(forward_ad.make_dual(X, X))).tangent]


def per_sample_gradients(net):
    return func.vmap(func.grad(lambda *each: loss(net, *each)), (None, 0))(
        dict(net.named_parameters()), X[:, None]
    ).values()


def ensemble_of_weights(net):
    stacked = {name: torch.stack([value, 0.9 * value]) for name, value in net.named_parameters()}
    return [func.vmap(lambda weights: func.functional_call(net, weights, X))(stacked)]


def gradient_penalty(net):
    x = X.clone().requires_grad_()
    (slope,) = torch.autograd.grad(net(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), [x, *net.parameters()])


def gradient_penalty_with_a_hook(net):
    net.body[0].mabs[1].attn.qkv.register_forward_hook(lambda layer, x, y: 2 * y)
    return gradient_penalty(net)


def meta_learning(net):
    weights = dict(net.named_parameters())
    for _ in range(2):
        slopes = torch.autograd.grad(loss(net, weights, X), list(weights.values()), create_graph=True)
        weights = {name: weights[name] - 1e-5 * slope for name, slope in zip(weights, slopes, strict=True)}
    return torch.autograd.grad(loss(net, weights, X), list(net.parameters()))


def vectorized_jacobian(net):
    return [torch.autograd.functional.jacobian(lambda x: net(x)[0, :, 0, 0], X, vectorize=True)]


TRANSFORMS = {
    "vmap": lambda net: [torch.vmap(net)(X[:, None])],
    "jvp": lambda net: func.jvp(net, (X,), (X,)),
    "functionalize": lambda net: [func.functionalize(net)(X)],
    **{
        each.__name__: each
        for each in (
            with_dual_numbers,
            per_sample_gradients,
            ensemble_of_weights,
            gradient_penalty,
            gradient_penalty_with_a_hook,
            meta_learning,
            vectorized_jacobian,
        )
    },
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_auto_agrees_with_the_plain_layers(name):
    for found, expected in zip(*(TRANSFORMS[name](lively(backend)) for backend in ("auto", "torch")), strict=True):
        assert error(found, expected) < 2e-4


def test_the_plain_layers_first_and_second_derivatives_agree_with_finite_differences():
    mab = lively("torch").double().body[0].mabs[1]
    x = image(1, 10, 11, 20).double().requires_grad_()
    assert torch.autograd.gradcheck(mab, x, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(mab, x, fast_mode=True)


def test_an_ordinary_backward_pass_stays_on_the_kernels():
    with torch.profiler.profile() as profile:
        lively("auto")(X).sum().backward()
    assert not {"aten::baddbmm", "aten::conv2d"} & {event.key for event in profile.key_averages()}


def test_fake_and_meta_tensors_give_the_shape_and_leave_nothing_behind():
    net = lively("auto")
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert net(torch.empty(2, 3, 9, 66)).shape == (2, 3, 18, 132)
    assert lively("auto").to("meta")(X.to("meta")).shape == (2, 3, 18, 132)
    assert error(net(X), lively("torch")(X)) < 2e-5


def with_the_older_onnx_exporter(net):
    torch.onnx.export(net, (X,), io.BytesIO(), dynamo=False)


@pytest.mark.parametrize("transform", [TRANSFORMS["vmap"], with_dual_numbers, with_the_older_onnx_exporter])
def test_a_back_end_asked_for_by_name_says_why_it_cannot_run(transform):
    with pytest.raises(InputError, match="use auto or torch"):
        transform(lively("numba"))
