"""Fusion never hides a layer that was edited, replaced or hooked."""

import importlib.util
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from mat_arch.archs import mat_arch as arch
from mat_arch.errors import InputError
from mat_arch.kernels import dispatch
from tests.network.compare import assert_agree, error, image, lively, results

pytestmark = pytest.mark.filterwarnings("ignore:MAT (runs|uses)")
X = image(1, 3, 64, 65)


@pytest.fixture(autouse=True)
def nothing_said_yet(monkeypatch):
    monkeypatch.setattr(dispatch, "_warned", set())


def operators(net):
    with torch.profiler.profile() as profile, torch.no_grad():
        net(X)
    return {event.key: event.count for event in profile.key_averages()}


def test_an_untouched_network_is_fused_throughout():
    counts = operators(lively("auto"))
    fused = {key.partition("::")[2]: count for key, count in counts.items() if key.startswith("mat_arch_numba")}
    assert fused == {"conv": 4, "local_block": 1, "attention_block": 2, "star_block": 2}
    assert "aten::conv2d" not in counts


def assert_takes_effect(change, cls=arch.MAT, backend="numba"):
    fast, plain = lively(backend, cls), lively("torch", cls)
    for net in (fast, plain):
        torch.manual_seed(3)
        change(net)
    expected = results(plain, X)
    assert error(expected["output"], lively("torch")(X)) > 5e-5, "the change is too slight to show"
    assert_agree(results(fast, X), expected)


def test_a_hook_on_any_layer_runs():
    names = [
        name
        for name, layer in lively("torch").named_modules()
        if not isinstance(layer, nn.ModuleList | nn.ParameterList)
    ]
    for name in names:
        for register in ("register_forward_hook", "register_forward_pre_hook"):
            net, calls = lively("numba"), []
            getattr(net.get_submodule(name), register)(lambda *_, calls=calls: calls.append(1))
            with torch.no_grad():
                net(X)
            assert calls == [1], name


def test_backward_hooks_and_hooks_on_all_modules_run():
    net, seen = lively("numba"), []
    fc1 = net.body[0].mabs[0].ffn.fc1
    with fc1.register_full_backward_hook(lambda layer, *_: seen.append(layer)):
        results(net, X)
    assert seen == [fc1]
    with nn.modules.module.register_module_forward_hook(lambda layer, *_: seen.append(layer)):
        net(X)
    assert seen.count(fc1) == 2


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Called(arch.MSConvStar):
    def __call__(self, x):
        return -super().__call__(x)


class Tripled(nn.Module):
    def forward(self, weight):
        return 3 * weight


def block(net):
    return net.body[0].mabs[1]


CHANGES = {
    "hook": lambda net: block(net).attn.qkv.register_forward_hook(lambda layer, x, y: 2 * y),
    "other norm": lambda net: setattr(block(net), "norm1", nn.RMSNorm(20)),
    "norm without bias": lambda net: setattr(block(net), "norm2", nn.LayerNorm(20, bias=False)),
    "epsilon": lambda net: setattr(block(net).norm2, "eps", 1.0),
    "subclass": lambda net: setattr(block(net).attn, "proj", Doubled(20, 20)),
    "instance forward": lambda net: setattr(block(net).ffn.dwconv, "forward", lambda x: x),
    "other call": lambda net: setattr(block(net).ffn, "__class__", Called),
    "in place": lambda net: net.upsampler.insert(1, nn.LeakyReLU(inplace=True)),
    "activation": lambda net: net.body[0].lab.net.__setitem__(1, nn.ReLU()),
    "extra layer": lambda net: net.body[0].lab.net.append(nn.Tanh()),
    "padding mode": lambda net: setattr(net.body[0].conv, "padding_mode", "reflect"),
    "dilated filter": lambda net: block(net).ffn.dwconv.proj.__setitem__(1, nn.Conv2d(10, 10, 3, 1, 2, 2, 10)),
    "larger filter": lambda net: block(net).ffn.dwconv.proj.__setitem__(0, nn.Conv2d(10, 10, 3, 1, 1, 1, 10)),
    "wider fc1": lambda net: setattr(block(net).ffn, "fc1", nn.Conv2d(20, 40, 3, padding=1)),
    "dilations": lambda net: setattr(block(net).attn, "dilations", [7, 5]),
    "parametrization": lambda net: nn.utils.parametrize.register_parametrization(
        block(net).ffn.fc2, "weight", Tripled()
    ),
    "residual of another shape": lambda net: setattr(net, "conv_afterbody", nn.Conv2d(20, 1, 3, padding=1)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_a_built_network_takes_effect(name):
    assert_takes_effect(CHANGES[name])


@pytest.mark.parametrize(
    ("cls", "method"), [(arch.MSConv, "forward"), (nn.LayerNorm, "forward"), (nn.Conv2d, "_conv_forward")]
)
def test_a_patched_class_takes_effect(cls, method, monkeypatch):
    fast, plain = lively("numba"), lively("torch")
    original = getattr(cls, method)
    monkeypatch.setattr(cls, method, lambda *arguments: 0.5 * original(*arguments))
    assert_agree(results(fast, X), results(plain, X))


def test_a_window_rule_patched_after_construction_takes_effect(monkeypatch):
    fast, plain, before = lively("auto"), lively("torch"), lively("torch")(X)
    monkeypatch.setattr(arch, "regional_attention", lambda q, k, v, *_: v)
    assert torch.equal(fast(X), plain(X))
    assert error(plain(X), before) > 1e-3


def edited_copy(folder, old, new):
    source = Path(arch.__file__).read_text(encoding="utf-8")
    assert source.count(old) == 1
    (folder / "copy.py").write_text(source.replace(old, new), encoding="utf-8")
    spec = importlib.util.spec_from_file_location("mat_arch.copy", folder / "copy.py")  # a name that registers nothing
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    (folder / "copy.py").write_text(source, encoding="utf-8")  # Only the running code may count.
    return module.MAT


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("F.gelu(gate)", "F.relu(gate)"),
        ("return x * self.attention(x)", "return x + self.attention(x)"),
        ("return x + self.net(x)", "return x - self.net(x)"),
        ("return self.proj(x)", "return self.proj(x) / 2"),
        ("return x + torch.cat(", "return torch.cat("),
        ("self.norm2, self.ffn, residual=x", "self.norm2, self.ffn, residual=x / 2"),
        ("F.gelu(gate) * value", "F.gelu(gate) * (value if x.shape[1] < 60 else -value)"),
        ("F.gelu(gate) * value", "F.gelu(gate) * (-value if self.training else value)"),
        ("F.gelu(gate) * value", "F.gelu(gate) * (value if hasattr(self, 'mine') else -value)"),
        ("return x + self.net(x)", "y = self.net(x)\n        y.mul_(2)\n        return x + y"),
        ("return x + self.net(x)", "y = self.net(x)\n        return x + (y / 2 if isinstance(y, Tensor) else y)"),
        # The rest need tensors on which `view` works.
        ("return x + self.net(x)", "return x + self.net(x) + x.view(len(x), 20, -1).mean(2)[..., None, None]"),
        ("return self.proj(x)", "return -self.proj(x.view(-1, 20)).view(x.shape)"),
        (
            "x = self.ops.chain(x, self.norm1,",
            "x = -x.view(-1).view(x.shape)\n        x = self.ops.chain(x, self.norm1,",
        ),
        (
            "return self.ops.chain(x, self.norm2,",
            "x = -x.view(-1).view(x.shape)\n        return self.ops.chain(x, self.norm2,",
        ),
        ("y = self.ops.chain(y, mab)", "y = -self.ops.chain(y, mab).view(-1).view(y.shape)"),
        ("y = self.ops.chain(y, mab)", "y = mab(y) + x.view(len(x), 20, -1).mean()"),
    ],
)
def test_an_edit_to_a_layer_in_the_file_takes_effect(old, new, tmp_path):
    assert_takes_effect(lambda net: None, edited_copy(tmp_path, old, new))


def test_an_edit_to_the_window_rule_takes_effect_with_a_warning(tmp_path):
    cls = edited_copy(tmp_path, "position - size // 2 * dilation", "position")
    with pytest.warns(UserWarning, match="window_starts"):
        assert_takes_effect(lambda net: None, cls, "auto")
    with pytest.raises(InputError, match="window_starts"):
        cls(backend="numba")


def test_a_comment_or_docstring_costs_no_speed(tmp_path):
    cls = edited_copy(tmp_path, "return x + self.net(x)", '"""Mine."""\n        return (x +\n self.net(x))  # mine')
    assert operators(lively("auto", cls))["mat_arch_numba::local_block"] == 1


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            "def forward(self, x: Tensor) -> Tensor:\n        return x + self.net(x)",
            "def forward(self, y):\n        return self.net(y) + y",
        ),
        ("[table for table in self.rpb]", "list(self.rpb)"),
        ("def window_starts(length: int, size: int,", "def window_starts(length, size,"),
        ("TILE = 4", "TILE = 8"),
    ],
)
def test_another_spelling_of_the_same_stays_fused_and_silent(old, new, tmp_path):
    with warnings.catch_warnings(record=True, action="always") as said:
        counts = operators(lively("auto", edited_copy(tmp_path, old, new)))
    assert [counts[f"mat_arch_numba::{name}_block"] for name in ("local", "attention", "star")] == [1, 2, 2]
    assert not [each for each in said if "MAT" in str(each.message)]


@pytest.mark.parametrize(
    ("owner", "name", "function"),
    [
        (F, "gelu", lambda x, **_: x.relu()),
        (F, "silu", lambda x, **_: 5 * x),
        (F, "layer_norm", lambda x, *_: x),
        (torch, "baddbmm", lambda mask, q, k: mask),
        (torch, "sigmoid", torch.tanh),
    ],
)
def test_a_function_rebound_after_the_first_call_takes_effect_until_it_is_restored(owner, name, function, monkeypatch):
    fast, plain = lively("auto"), lively("torch")
    fused, before = operators(fast), fast(X)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, function)
        assert error(plain(X), before) > 1e-4
        assert_agree(results(fast, X), results(plain, X))
    assert operators(fast)["mat_arch_numba::local_block"] == fused["mat_arch_numba::local_block"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("F.gelu(gate) * value", "F.gelu((gate + gate.detach()) / 2) * value"),
        ("k.reshape(-1, dim)", "k.detach().reshape(-1, dim)"),
        ("return x + self.net(x)", "with torch.no_grad():\n            y = self.net(x)\n        return x + y"),
    ],
)
def test_an_edit_that_changes_only_the_gradients_takes_effect(old, new, tmp_path):
    cls = edited_copy(tmp_path, old, new)
    expected = results(lively("torch", cls), X)
    assert error(expected["input"], results(lively("torch"), X)["input"]) > 1e-3
    assert_agree(results(lively("auto", cls), X), expected)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("size, dilations[i]))", "size, min(dilations[i], 4)))"),
        ("if biases else None", "if biases and size != 11 else None"),
        ("[table for table in self.rpb]", "[0 * table if i == 2 else table for i, table in enumerate(self.rpb)]"),
    ],
)
def test_an_edit_that_only_the_published_windows_show_takes_effect(old, new, tmp_path):
    config = {"num_feat": 30, "num_head": 3, "kernel_sizes": [7, 9, 11], "dilations": [[1, 1, 1], [9, 7, 5]]}
    cls = edited_copy(tmp_path, old, new)
    with torch.no_grad():
        expected = lively("torch", cls, **config)(X)
        assert error(expected, lively("torch", **config)(X)) > 1e-4
        assert error(lively("auto", cls, **config)(X), expected) < 2e-5


def test_a_setting_that_attention_reads_takes_effect_when_it_changes(tmp_path):
    cls = edited_copy(tmp_path, "(q * scale,", "(MAT.gain * q * scale,")
    cls.gain, fast, plain = 1, lively("auto", cls), lively("torch", cls)
    before, cls.gain = fast(X), 5
    assert error(plain(X), before) > 1e-4 and torch.equal(fast(X), plain(X))


def test_code_that_collects_features_gets_them(tmp_path):
    cls = edited_copy(tmp_path, "return x + self.net(x)", "MAT.seen.append(x)\n        return x + self.net(x)")
    cls.seen, net = [], lively("auto", cls)
    net(X)
    assert [feature.shape for feature in cls.seen] == [(1, 20, 64, 65)]


def test_it_says_once_which_layers_left_the_fast_path_and_why(tmp_path):
    net = lively("auto", edited_copy(tmp_path, "F.gelu(gate)", "F.softmax(gate, 1)"))
    net.body[0].lab.net[2].register_forward_hook(lambda *_: None)
    with warnings.catch_warnings(record=True, action="always") as said:
        net(X)
        net(X)
    assert [str(each.message) for each in said] == [
        "MAT runs LAB without its fused kernels: Conv2d has a hook, or its own way of being called",
        "MAT runs LayerNorm + MSConvStar without its fused kernels: MSConvStar does not compute what the published "
        "layer does",
    ]


class StarReLU(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.bias = nn.Parameter(torch.tensor(0.9)), -0.4

    def forward(self, x):
        return self.scale * F.relu(x) ** 2 + self.bias


class Flattening(nn.Module):
    def forward(self, x):
        return x.permute(0, 2, 3, 1).view(-1, 20).tanh().view(1, 64, 65, 20).permute(0, 3, 1, 2)


GATE = "self.fc2(F.gelu(gate) * value)"


@pytest.mark.parametrize(
    ("new", "layer", "on_kernels"),
    [
        ("self.fc2(F.silu(gate) * value)", nn.Identity, True),
        ("self.fc2(gate * torch.sigmoid(1.7 * gate) * (1 - value) / 2)", nn.Identity, True),
        ("self.fc2(self.act(gate) * value)", nn.Mish, True),
        ("self.fc2(self.act(gate) * value)", StarReLU, True),
        ("self.fc2(self.act(gate) * value)", Flattening, False),
        ("self.fc2(gate * value * x.permute(0, 3, 1, 2))", nn.Identity, False),
        ("self.fc2(gate * value * self.fc1(x.permute(0, 3, 1, 2)).chunk(2, dim=1)[0])", nn.Identity, False),
        ("self.fc2(self.fc2(gate) * value)", nn.Identity, False),
        ("self.fc2(gate * value).mul(2)", nn.Identity, False),
    ],
)
def test_only_another_activation_runs_between_the_kernels(new, layer, on_kernels, tmp_path):
    def add_layer(net):
        for each in net.body[0].mabs:
            each.ffn.act = layer()
        return net

    cls = edited_copy(tmp_path, GATE, new)
    assert_takes_effect(add_layer, cls)
    counts = operators(add_layer(lively("auto", cls)))
    assert (counts.get("mat_arch_numba::filter_block"), "aten::conv2d" in counts) == (
        (2, False) if on_kernels else (None, True)
    )


def test_another_activation_compiles_as_one_graph(tmp_path):
    cls = edited_copy(tmp_path, "F.gelu(gate)", "F.silu(gate)")
    compiled = torch.compile(lively("auto", cls), backend="eager", fullgraph=True)
    assert error(compiled(X), lively("torch", cls)(X)) < 2e-5
