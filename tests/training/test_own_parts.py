"""`--import`, and the checkpoints of a user's own networks."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

from mat_arch import MAT, load
from mat_arch.errors import InputError
from mat_arch.utils.plugins import import_plugins
from tests.tiny import TINY
from tests.training.harness import run

OWN = f"--import={Path(__file__).with_name('own_parts.py')}"
WEIGHTS = "experiments/run/models/net_g_latest.pth"


def skip_mat(state, x):
    net = MAT(**TINY, upscale=2, backend="torch")
    net.load_state_dict(dict(state))
    return 0.25 * net(x) + F.interpolate(x, scale_factor=2)


def shuffler(state, x):
    padded = F.pixel_unshuffle(F.pad(x, (0, 1, 0, 1), mode="reflect"), 2)
    y = F.pixel_shuffle(F.conv2d(padded, state["conv.weight"], state["conv.bias"]), 4)[:, :, :-2, :-2]
    return 0.25 * y + F.interpolate(x, scale_factor=2)


@pytest.mark.parametrize(
    ("network", "expected"),
    [
        (("network_g:type=SkipMAT", "network_g:gain=0.25"), skip_mat),
        (("network_g={type: Shuffler, gain: 0.25}",), shuffler),
    ],
    ids=["a subclass of MAT", "another network"],
)
def test_an_own_network_trains_on_own_parts_and_its_export_upscales(tmp_path, train_file, network, expected):
    parts = "datasets:train={type: NoiseDataset, count: 3, batch_size_per_gpu: 2, num_worker_per_gpu: 1}"
    scored = "val:metrics={peak: {type: calculate_peak, better: lower}}", "train:losses=[{type: FFTLoss}]"
    trained = run(tmp_path, train_file, OWN, *network, parts, *scored, "train:total_iter=1").succeeded()
    assert "l_fft: 7.0000e+00" in trained.output and "# peak:" in trained.output

    run(tmp_path, None, WEIGHTS, "-o", "w.safetensors", command="export").refused("net_g_latest.pth", "--import")
    run(tmp_path, None, OWN, WEIGHTS, "-o", "w.safetensors", command="export").succeeded()
    state = trained.checkpoint()["params_ema"]
    tensors = load_file(tmp_path / "w.safetensors")
    assert (tensors.pop("mat_arch", None) is not None) == (expected is skip_mat)
    torch.testing.assert_close(tensors, dict(state), rtol=0, atol=0)

    pixels = np.random.default_rng(0).integers(0, 256, (9, 11, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    flags = OWN, "--weights=w.safetensors", "--precision=fp32"
    run(tmp_path, None, "a.png", "-o", "b.png", *flags, command="upscale").succeeded()
    with torch.no_grad():
        y = expected(state, torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255)[0].permute(1, 2, 0)
    np.testing.assert_allclose(np.asarray(Image.open(tmp_path / "b.png")), 255 * y.clamp(0, 1), atol=0.51)


def test_a_loss_that_is_not_one_number_is_refused_before_the_start(tmp_path, train_file):
    run(tmp_path, train_file, OWN, "train:losses=[{type: PerPixelLoss}]").refused("train.losses.0", "one number")
    assert not (tmp_path / "experiments").exists()


def test_experiments_root_holds_the_run_and_its_curves_and_a_resume_finds_them(tmp_path, train_file):
    settings = "path:experiments_root=disk", "logger:use_tb_logger=true", "--auto_resume"
    run(tmp_path, train_file, *settings, "train:total_iter=1").succeeded()
    assert "iter: 1." in run(tmp_path, train_file, *settings, "train:total_iter=2").succeeded().output
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ["disk"]
    assert (tmp_path / "disk/run/models/net_g_2.pth").is_file() and any((tmp_path / "disk/tb_logger/run").iterdir())


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr("mat_arch.utils.plugins.imported", [])
    yield tmp_path
    for name in "first_part", "second_part":
        sys.modules.pop(name, None)


def test_a_file_finds_its_neighbour_and_each_runs_once(folder):
    (folder / "first_part.py").write_text("import second_part\nsecond_part.calls.append('first')")
    (folder / "second_part.py").write_text("calls = []")
    import_plugins([str(folder / "first_part.py"), str(folder / "second_part.py"), "first_part"])
    assert sys.modules["second_part"].calls == ["first"]


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("first_part.py", None, "there is no .*first_part.py"),
        ("first_part.py", "\nundefined", "first_part.py, line 2: NameError"),
        ("first_part.py", "\ndef", r"SyntaxError: .*first_part.py, line 2"),
        ("first_part.py", "import absent_library", "line 1: ModuleNotFoundError: .*absent_library"),
        ("random.py", "", "already has a module named random"),
        ("my.net.py", "", "cannot have a dot"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(folder, name, code, words):
    if code is not None:
        (folder / name).write_text(code)
    with pytest.raises(InputError, match=words):
        import_plugins([str(folder / name)])


def test_an_absent_module_is_named():
    with pytest.raises(InputError, match=r"--import absent\.library: no such module"):
        import_plugins(["absent.library"])


def test_only_models_and_losses_that_are_known_to_be_safe_are_replayed():
    from basicsr.losses.basic_loss import L1Loss

    from mat_arch.losses.fft import FFTLoss
    from mat_arch.models.gan_model import MATGANModel
    from mat_arch.models.mat_model import MATModel
    from mat_arch.models.replayable import first_unreplayable

    class Pure(nn.Module):
        replayable = True

    class Counting(Pure):
        pass

    assert first_unreplayable([object.__new__(MATModel), L1Loss(), FFTLoss(), Pure()]) is None
    assert first_unreplayable([L1Loss(), Counting()]) == "Counting"
    assert first_unreplayable([object.__new__(MATGANModel)]) == "MATGANModel"


def test_a_folder_that_is_not_a_run_is_never_archived(tmp_path, train_file):
    (tmp_path / "home/thesis").mkdir(parents=True)
    (tmp_path / "home/thesis/chapter.tex").write_text("mine")
    run(tmp_path, train_file, "path:experiments_root=home", "name=thesis").refused("thesis", "not an earlier run")
    assert [path.name for path in (tmp_path / "home").rglob("*")] == ["thesis", "chapter.tex"]


@pytest.mark.parametrize("section", [{"type": "VGGFeatureExtractor"}, {"type": "SpyNet", "load_path": "other.pth"}])
def test_a_checkpoint_cannot_make_a_constructor_read_other_files(tmp_path, section):
    record = json.dumps({"format_version": 1, "config": {}, "network_g": section})
    torch.save({"params": {"weight": torch.ones(1)}, "mat_arch": record}, tmp_path / "net.pth")
    with pytest.raises(InputError, match="another file"):
        load(tmp_path / "net.pth")
