"""Loading anyone's weights, and refusing what is not."""

import json
import os
import pickle

import pytest
import safetensors.torch
import torch

from mat_arch import MAT, load
from mat_arch.errors import InputError
from mat_arch.weights.checkpoints import read_file, read_weights, write_checkpoint, write_safetensors
from mat_arch.weights.shapes import config_from_shapes
from tests.tiny import ROOT, TINY

LAYOUTS = json.loads((ROOT / "tests/reference/layouts.json").read_text())
PUBLISHED_STYLE = TINY | {"dilations": [[1, 1], [21, 12]]}  # 64 // range


@pytest.fixture
def state():
    return dict(MAT(**PUBLISHED_STYLE).state_dict())  # Without its record, like the authors' files.


def saved(content, path, **options):
    torch.save(content, path, **options)
    return path


def assert_holds(net, state):
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_published_model_is_told_from_its_shapes(name):
    shapes = {key: torch.empty(shape, device="meta") for key, shape in LAYOUTS[name]["shapes"].items()}
    assert config_from_shapes(shapes).items() >= LAYOUTS[name]["config"].items()


@pytest.mark.parametrize(
    "changes",
    [
        {"num_in_ch": 1, "num_out_ch": 1, "upscale": 3, "qkv_bias": False},
        {"upsampler": "pixelshuffle", "upscale": 8, "num_block": 11, "local_dwconv": 5},
        {"mlp_ratio": 2.3, "expanded_ratio": 1.45, "squeeze_factor": 16, "dw_sizes": [5, 3, 1]},
    ],
)
def test_other_configurations_are_too(tmp_path, changes):
    net = MAT(**PUBLISHED_STYLE | changes)
    loaded = load(saved(dict(net.state_dict()), tmp_path / "a.pth"))
    assert_holds(loaded, net.state_dict())
    assert loaded.upscale == net.upscale and loaded.config["dilations"] == [[1, 1], [21, 12]]


@pytest.mark.parametrize("prefix", ["", "module.", "module._orig_mod."])
@pytest.mark.parametrize("layout", ["both", "params", "params_ema", "bare", "legacy", "safetensors"])
def test_the_authors_layouts_load_with_ema_preferred(tmp_path, state, prefix, layout):
    named, path = {prefix + key: value for key, value in state.items()}, tmp_path / "a.pth"
    if layout == "safetensors":
        safetensors.torch.save_file(named, path := tmp_path / "a.safetensors", {"format": "pt"})
    elif layout == "both":
        saved({"params": {key: value + 1 for key, value in named.items()}, "params_ema": named}, path)
    elif layout == "legacy":
        saved(named, path, _use_new_zipfile_serialization=False)
    else:
        saved(named if layout == "bare" else {layout: named}, path)
    net = load(str(path))
    assert_holds(net, state)
    assert not net.training


def test_an_entry_can_be_named(tmp_path, state):
    path = saved({"params": state, "params_ema": {}}, tmp_path / "a.pth")
    assert_holds(load(path, "params"), state)
    assert read_weights(saved({"params_ema": state}, path), "params").key == "params_ema"
    with pytest.raises(InputError, match="no entry 'ema'"):
        read_weights(path, "ema")


@pytest.mark.parametrize("name", ["a.pth", "a.safetensors"])
def test_our_files_restore_what_shapes_cannot_tell(tmp_path, name):
    keys = TINY | {"rel_pos_bias": False, "img_range": 255, "qk_scale": 0.5}
    net, path = MAT(**keys, self_ensemble=True).to(memory_format=torch.channels_last), tmp_path / name
    if name == "a.pth":
        write_checkpoint(path, {"params": net.state_dict()}, net.config)
    else:
        write_safetensors(path, net.state_dict(), net.config)
    loaded = load(path)
    assert_holds(loaded, net.state_dict())
    assert loaded.config.items() >= keys.items() and not loaded.self_ensemble


def test_format_1_stays_readable_and_a_later_one_is_refused(tmp_path, state):
    def stamped(version):
        stamp = json.dumps({"format_version": version, "config": TINY})
        return saved({"params": state, "mat_arch": stamp}, tmp_path / "a.pth")

    assert load(stamped(1)).config["dilations"] == TINY["dilations"]
    with pytest.raises(InputError, match="Upgrade"):
        load(stamped(2))


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_is_refused_and_not_run(tmp_path, state, zipped):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(InputError, match=r"a\.pth: refused.*pickled code.*mkdir"):
        load(
            saved({"params": state, "extra": MakesAFolder()}, tmp_path / "a.pth", _use_new_zipfile_serialization=zipped)
        )
    (tmp_path / "a.pth").write_bytes(pickle.dumps(MakesAFolder()))  # The older format starts with pickles of its own.
    with pytest.raises(InputError, match=r"a\.pth: refused.*pickled code.*mkdir"):
        load(tmp_path / "a.pth")
    assert not (tmp_path / "ran").exists()


def test_a_pickle_cannot_change_the_functions_that_it_may_call(tmp_path):
    """With `dump_patches` on one of them, torch's older format would write a file."""
    (tmp_path / "a.pth").write_bytes(b"ctorch._utils\n_rebuild_parameter\n(dVdump_patches\nI1\nsb.")
    with pytest.raises(InputError, match="damaged"):
        read_file(tmp_path / "a.pth")
    assert not hasattr(torch._utils._rebuild_parameter, "dump_patches")


@pytest.mark.parametrize("name", ["a.pth", "a.safetensors"])
@pytest.mark.parametrize("damage", ["empty", "start", "half", "last byte", "web page"])
def test_a_bad_download_is_refused(tmp_path, state, name, damage):
    path = tmp_path / name
    (torch.save if name == "a.pth" else safetensors.torch.save_file)(state, path)
    data = path.read_bytes()
    end = {"empty": 0, "start": 3, "half": len(data) // 2, "last byte": -1}.get(damage)
    path.write_bytes(b"<!DOCTYPE html><title>Sign in</title>" if end is None else data[:end])
    with pytest.raises(InputError, match=f"{name}: cut off"):
        load(path)


def test_a_changed_weight_fails_the_checksum(tmp_path):
    path = saved({"w": torch.full((64,), 65, dtype=torch.uint8)}, tmp_path / "a.pth")
    path.write_bytes(path.read_bytes().replace(b"A" * 64, b"A" * 63 + b"B"))
    with pytest.raises(InputError, match="damaged"):
        read_file(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {"params": torch.nn.Conv2d(3, 3, 3).state_dict()}, "not the weights of a Multi-Range"),
        (lambda state: {"fea_conv.weight": torch.zeros(3)}, "not the weights of a Multi-Range"),
        (lambda state: state | {"extra.weight": torch.zeros(1)}, "extra.weight has no place"),
        (lambda state: state | {"conv_afterbody.bias": torch.zeros(1)}, r"bias is \[1\], not \[20\]"),
        (lambda state: {k: v for k, v in state.items() if k != "fea_conv.bias"}, "fea_conv.bias is missing"),
        (lambda state: state | {"fea_conv.bias": torch.full((20,), torch.nan)}, "NaN"),
        (lambda state: {"epoch": 1, "iter": 5, "optimizers": []}, "holds no weights"),
        (lambda state: torch.zeros(1), "holds a Tensor"),
    ],
)
def test_other_contents_are_refused_by_name(tmp_path, state, change, message):
    with pytest.raises(InputError, match=rf"a\.pth: .*{message}"):
        load(saved(change(state), tmp_path / "a.pth"))


OWN = TINY | {"img_range": 255, "qk_scale": 0.5}


class Mine(MAT):
    pass


@pytest.mark.parametrize("wrap", [lambda net: net, torch.nn.DataParallel])
def test_a_plain_state_dict_restores_what_shapes_cannot_tell(tmp_path, wrap):
    assert load(saved(wrap(MAT(**OWN)).state_dict(), tmp_path / "a.pth")).config.items() >= OWN.items()


@pytest.mark.parametrize(
    "write",
    [
        lambda state, path: torch.save({"params": state}, path),
        lambda state, path: write_checkpoint(path, {"params": state}, None),
    ],
)
def test_torch_refuses_another_configuration_unless_it_is_not_strict(tmp_path, write):
    write(MAT(**TINY).state_dict(), tmp_path / "a.pth")
    state = torch.load(tmp_path / "a.pth", weights_only=True)["params"]
    assert list(state) == list(dict(MAT(**TINY).named_parameters()))
    MAT(**TINY).load_state_dict(state)
    for other, cause in (MAT(**PUBLISHED_STYLE), "dilations is"), (Mine(**TINY), "class is MAT in the file and Mine"):
        with pytest.raises(RuntimeError, match=cause):
            other.load_state_dict(state)
        other.load_state_dict(state, strict=False)
        assert_holds(other, state)


@pytest.mark.parametrize("name", ["bare.pth", "a.pth", "a.safetensors"])
def test_the_weights_of_a_subclass_load_as_mat_only_if_asked(tmp_path, name):
    net = Mine(**TINY)
    saved(net.state_dict(), tmp_path / "bare.pth")
    write_checkpoint(tmp_path / "a.pth", {"params": net.state_dict()}, net.config)
    write_safetensors(tmp_path / "a.safetensors", net.state_dict(), net.config)
    with pytest.raises(InputError, match="weights of Mine"):
        load(tmp_path / name)
    assert_holds(load(tmp_path / name, strict=False), net.state_dict())
