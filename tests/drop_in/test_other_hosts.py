"""The arch file in stand-ins for other forks: their package names, their registries and their use of a network."""

import copy
import shutil
import sys
from importlib import import_module

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import mat_arch
from tests.tiny import ROOT, TINY

# As old forks have it: no `suffix` argument, and a name can be taken only once.
REGISTRY = """
class Registry:
    def __init__(self):
        self._obj_map = {{}}

    def register(self, obj):
        assert obj.__name__{spelling} not in self._obj_map
        self._obj_map[obj.__name__{spelling}] = obj

    def get(self, name):
        return self._obj_map[name{spelling}]

ARCH_REGISTRY = Registry()
"""


@pytest.fixture
def drop_in(tmp_path, monkeypatch):
    """Makes a host, which imports the file while it is itself half initialised, and returns the file's module."""
    monkeypatch.syspath_prepend(tmp_path)
    hosts = []

    def make(host, registry=None):
        hosts.append(host)
        for folder in "archs", "utils":
            (tmp_path / host / folder).mkdir(parents=True)
        (tmp_path / host / "__init__.py").write_text("from .archs import mat_arch")
        if registry:
            (tmp_path / host / "utils/registry.py").write_text(registry)
        shutil.copy(ROOT / "mat_arch/archs/mat_arch.py", tmp_path / host / "archs")
        return import_module(f"{host}.archs.mat_arch")

    yield make
    for name in [name for name in sys.modules if name.partition(".")[0] in hosts]:
        del sys.modules[name]


@pytest.fixture(params=["alone", "with the package"])
def installation(request, monkeypatch):
    if request.param == "alone":
        monkeypatch.setitem(sys.modules, "mat_arch.kernels", None)


@pytest.fixture
def image():
    torch.manual_seed(0)
    return torch.rand(1, 3, 20, 24)


def registered(host, name):
    return import_module(f"{host}.utils.registry").ARCH_REGISTRY.get(name)


def assert_trains_like_the_specification(net, output, image, tolerance):
    """`output` is `net`'s for `image`, under the host's settings. Errors are relative to the whole tensor's norm."""
    plain = mat_arch.MAT(**net.config, backend="torch")
    plain.load_state_dict(net.state_dict())
    results = []
    for network, result in (net, output), (plain, plain(image)):
        result.square().mean().backward()
        results.append((result.detach(), torch.cat([weight.grad.flatten() for weight in network.parameters()])))
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() < tolerance * expected.norm()


def test_hat_has_no_registry_of_its_own_and_passes_window_size(drop_in, monkeypatch, image):
    registry = import_module("basicsr.utils.registry").ARCH_REGISTRY
    assert registry.get("MAT") is mat_arch.MAT
    monkeypatch.setattr(registry, "_obj_map", dict(registry._obj_map))
    module = drop_in("hat")
    assert registry.get("MAT") is module.MAT
    net = module.MAT(**TINY, upscale=2, window_size=16)
    assert_trains_like_the_specification(net, net(image), image, 1e-4)


def test_a_fork_that_has_a_mat_already_gets_this_one(drop_in):
    module = drop_in("fork", REGISTRY.format(spelling="") + "ARCH_REGISTRY.register(type('MAT', (), {}))")
    assert registered("fork", "MAT") is module.MAT


@pytest.mark.usefixtures("installation")
def test_neosr_uses_channels_last_autocast_and_a_deep_copy_for_the_ema(drop_in, image):
    drop_in("neosr", REGISTRY.format(spelling=""))
    net = registered("neosr", "MAT")(**TINY, upscale=2).to(memory_format=torch.channels_last)
    ema = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.999))
    with torch.autocast("cpu", torch.bfloat16):
        output = net(image.contiguous(memory_format=torch.channels_last))
    assert_trains_like_the_specification(net, output, image, 2e-2)

    twin = copy.deepcopy(net)
    with torch.no_grad():
        before = ema(image)
        torch.optim.SGD(net.parameters(), lr=0.1).step()
        assert not torch.allclose(net(image), before)
        torch.testing.assert_close(twin(image), before)
        ema.update_parameters(net)  # The first update copies.
        torch.testing.assert_close(ema(image), net(image))


@pytest.mark.usefixtures("installation")
def test_trainner_redux_lowers_names_passes_scale_and_compiles_in_bf16(drop_in, image):
    drop_in("traiNNer", REGISTRY.format(spelling=".lower()"))
    net = registered("traiNNer", "mat")(**TINY, scale=3)
    torch.compiler.reset()
    with torch.autocast("cpu", torch.bfloat16):
        output = torch.compile(net, backend="aot_eager", fullgraph=True)(image)  # Inductor would need a C++ compiler.
    assert output.shape == (1, 3, 60, 72)
    assert_trains_like_the_specification(net, output, image, 2e-2)
