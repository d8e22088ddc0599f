"""The network in spandrel, ComfyUI and torch.hub, each of which reads the files in its own way."""

import json
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch

from mat_arch import MAT, export, load, weights
from mat_arch.studies.variant import MATVariant
from mat_arch.weights.checkpoints import write_checkpoint, write_safetensors
from tests.network.compare import error, image, lively
from tests.network.test_published import LAYOUTS, REFERENCE, noise, recorded_weight
from tests.tiny import ROOT, TINY

spandrel = pytest.importorskip("spandrel")
SHIPPED = weights.NAMES["MAT_light_x2"]


def python(code, folder):
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(code)], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def saved(net, path, network_g=None):
    if path.suffix == ".pth":
        write_checkpoint(path, {"params_ema": net.state_dict()}, net.config, network_g)
    else:
        write_safetensors(path, net.state_dict(), net.config, network_g)
    return path


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod."])
def test_spandrel_gives_the_authors_output_from_their_layout_on_our_kernels(tmp_path, prefix):
    case, shapes = np.load(REFERENCE / "light_x4_padded.npz"), LAYOUTS["MAT_light_x4"]["shapes"]
    state = {prefix + key: recorded_weight(key, shape) for key, shape in shapes.items()}
    torch.save({"params": state}, tmp_path / "a.pth")
    model = spandrel.ModelLoader().load_from_file(tmp_path / "a.pth")
    with torch.profiler.profile() as profile:
        y = model(0.5 + 0.25 * noise("input", tuple(case["shape"])))
    assert error(y[..., ::5, ::5], torch.from_numpy(case["output"]).clamp(0, 1)) < 2e-5
    assert "mat_arch_numba::attention_block" in {event.name for event in profile.events()}


@pytest.mark.parametrize("name", LAYOUTS)
def test_spandrel_builds_each_published_network(name):
    config, shapes = LAYOUTS[name]["config"], LAYOUTS[name]["shapes"]
    model = spandrel.ModelLoader().load_from_state_dict({key: torch.zeros(shape) for key, shape in shapes.items()})
    assert model.model.config.items() >= config.items()
    assert (model.scale, model.input_channels, model.output_channels, model.purpose) == (config["upscale"], 3, 3, "SR")


@pytest.mark.parametrize("name", ["a.pth", "a.safetensors"])
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"rel_pos_bias": False, "img_range": 2, "qk_scale": 0.5},
        {"num_in_ch": 1, "num_out_ch": 1, "upscale": 1},
        {"cls": MATVariant, "ffn": "FFN"},
    ],
    ids=["other dilations", "no position biases", "grey restoration", "a variant"],
)
def test_spandrel_gets_what_the_shapes_do_not_show(tmp_path, name, keys):
    net = lively("torch", **keys).eval()
    model = spandrel.ModelLoader().load_from_file(saved(net, tmp_path / name))
    channels, scale = keys.get("num_in_ch", 3), keys.get("upscale", 2)
    assert (model.scale, model.input_channels, model.output_channels) == (scale, channels, channels)
    assert model.purpose == ("SR" if scale > 1 else "Restoration")
    for height, width in (1, 1), (67, 13):
        assert model.size_requirements.check(width, height)
        x = image(1, channels, height, width)
        torch.testing.assert_close(model(x), net(x).clamp(0, 1), rtol=0, atol=2e-5)


def test_a_published_configuration_is_exported_as_a_plain_state_dict(tmp_path):
    export.main(["MAT_light_x2", "-o", str(tmp_path / "a.safetensors")])
    assert safetensors.torch.load_file(tmp_path / "a.safetensors").keys() == LAYOUTS["MAT_light_x2"]["shapes"].keys()


def test_the_configuration_survives_a_tool_that_saves_only_the_tensors_in_fp16(tmp_path):
    path = saved(MAT(**TINY), tmp_path / "a.safetensors")
    tensors = {key: value.half() for key, value in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(tensors, tmp_path / "b.safetensors")
    assert load(tmp_path / "b.safetensors").config["dilations"] == TINY["dilations"]


@pytest.mark.parametrize(("dtype", "levels"), [(torch.float16, 1), (torch.bfloat16, 4)])
def test_spandrel_runs_the_shipped_weights_in_16_bits(dtype, levels):
    x = torch.nn.functional.interpolate(image(1, 3, 8, 8), scale_factor=4, mode="bilinear")
    model = spandrel.ModelLoader().load_from_file(SHIPPED)
    expected, y = model(x), model.to(dtype)(x.to(dtype))
    assert y.dtype == dtype and (y - expected).abs().max() < levels / 255


@pytest.mark.parametrize("name", ["a.pth", "a.safetensors"])
def test_spandrel_does_not_run_a_subclass_as_plain_mat(tmp_path, name):
    class Edited(MAT):
        pass

    path = saved(Edited(**TINY | {"dilations": [[1, 1], [21, 12]]}), tmp_path / name)
    with pytest.raises(spandrel.UnsupportedModelError, match="weights of Edited"):
        spandrel.ModelLoader().load_from_file(path)


@pytest.mark.parametrize("name", ["a.pth", "a.safetensors"])
def test_spandrel_builds_a_registered_subclass_with_its_own_keys(tmp_path, name, monkeypatch):
    class Dimmed(MAT):
        def __init__(self, gain=1.0, **keys):
            super().__init__(**keys)
            self.gain = gain

    monkeypatch.setitem(sys.modules, "basicsr.utils.registry", SimpleNamespace(ARCH_REGISTRY=[("Dimmed", Dimmed)]))
    path = saved(Dimmed(0.25, **TINY), tmp_path / name, {"type": "Dimmed", "gain": 0.25, **TINY})
    assert spandrel.ModelLoader().load_from_file(path).model.gain == 0.25


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"conv_afterbody.bias": torch.full([20], torch.nan)}, "not finite"),
        ({"extra.weight": torch.ones(1)}, "extra.weight has no place"),
        ({"mat_arch": torch.ones(2, 2)}, "configuration is damaged"),
        ({"mat_arch": torch.tensor(list(json.dumps({"format_version": 99}).encode()))}, "Upgrade"),
    ],
)
def test_spandrel_says_why_it_refuses_a_file(changes, message):
    with pytest.raises(spandrel.UnsupportedModelError, match=message):
        spandrel.ModelLoader().load_from_state_dict(dict(MAT(**TINY).state_dict()) | changes)


def test_the_other_mat_keeps_its_name_and_other_networks_still_load(monkeypatch):
    monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)  # Torch has dropped it.
    from spandrel.architectures.Compact import Compact
    from spandrel_extra_arches import EXTRA_REGISTRY

    registry = spandrel.MAIN_REGISTRY.copy()
    registry.add(*EXTRA_REGISTRY)
    state = safetensors.torch.load_file(SHIPPED)
    assert [each.architecture.id for each in registry if each.detect(state)] == ["MultiRangeAttentionTransformer"]
    assert registry["MAT"] is EXTRA_REGISTRY["MAT"]
    assert registry.load(Compact(num_conv=1).state_dict()).architecture.id == "Compact"


@pytest.mark.parametrize("modules", ["mat_arch, spandrel", "spandrel, mat_arch"])
def test_either_order_of_imports_registers_it(modules):
    code = f"import {modules}; print(spandrel.ModelLoader().load_from_file({str(SHIPPED)!r}).scale)"
    assert python(code, ROOT) == ["2"]


def test_a_clone_is_a_comfyui_custom_node_without_an_installation(tmp_path):
    """ComfyUI runs a folder's `__init__.py` under the folder's path, and wants NODE_CLASS_MAPPINGS from it."""
    code = f"""
        import runpy, sys, safetensors.torch, spandrel
        sys.modules["wrapt"] = None
        node = runpy.run_path({str(ROOT / "__init__.py")!r}, run_name="custom_nodes/mat_arch")
        model = spandrel.ModelLoader().load_from_state_dict(safetensors.torch.load_file({str(SHIPPED)!r}))
        print(node["NODE_CLASS_MAPPINGS"], model.scale)
    """
    assert python(code, tmp_path) == ["{}", "2"]


def test_a_clone_named_mat_arch_does_not_hide_the_package_from_its_parent_folder(tmp_path):
    (tmp_path / "mat_arch").symlink_to(ROOT)
    assert python("import mat_arch.errors; print(*mat_arch.__all__)", tmp_path) == ["MAT", "load", "upscale_image"]


@pytest.mark.parametrize("name", weights.NAMES)
def test_torch_hub_has_each_of_the_shipped_weights(name):
    net = torch.hub.load(str(ROOT), name, source="local", self_ensemble=True)
    expected = {key: value.float() for key, value in safetensors.torch.load_file(weights.NAMES[name]).items()}
    torch.testing.assert_close(dict(net.state_dict()), expected, rtol=0, atol=0)
    assert net.self_ensemble and not net.training and net.upscale == int(name[-1])


def test_torch_hub_builds_untrained_networks():
    trained, untrained = (
        torch.hub.load(str(ROOT), "MAT_light_x3", source="local", pretrained=p) for p in (True, False)
    )
    assert untrained.config == trained.config and not torch.equal(untrained.fea_conv.weight, trained.fea_conv.weight)
    shallow = torch.hub.load(str(ROOT), "MAT_light_x3", source="local", pretrained=False, num_block=1)
    assert shallow.config == trained.config | {"num_block": 1}
    assert torch.hub.load(str(ROOT), "MAT", source="local", **TINY).config.items() >= TINY.items()
