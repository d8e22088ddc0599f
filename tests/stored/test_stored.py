"""What earlier releases stored still opens, and their runs go on as they did then. README.md says what is here."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import mat_arch
from mat_arch import prepare
from mat_arch.data.stores import open_store
from tests.training.harness import run

FORMATS = sorted(Path(__file__).parent.glob("format_*"))
RUNS = [file for folder in FORMATS for file in sorted(folder.glob("*.yml"))]
X = torch.linspace(0, 40, 3 * 8 * 8).sin().abs().view(1, 3, 8, 8)


def output(path, key=None):
    return mat_arch.load(path, key, backend="torch")(X).detach()


@pytest.mark.parametrize("file", RUNS, ids=lambda file: f"{file.parent.name}-{file.stem}")
def test_a_run_resumes_and_takes_the_step_that_it_took_then(tmp_path, file):
    shutil.copytree(file.parent, tmp_path, dirs_exist_ok=True)
    done = run(tmp_path, file, "--auto_resume", command="train").succeeded()
    assert "iter: 4/4" in done.output and "iter: 3/4" not in done.output
    models = Path("experiments", file.stem, "models")
    for key in "params", "params_ema":
        before, then = (output(file.parent / models / f"net_g_{label}.pth", key) for label in (3, "latest"))
        assert (output(tmp_path / models / "net_g_4.pth", key) - then).norm() < 0.01 * (then - before).norm()


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_weights_give_the_output_that_they_gave_then(folder):
    for name in "weights.safetensors", "experiments/adam/models/net_g_latest.pth":
        np.testing.assert_allclose(output(folder / name), np.load(folder / "output.npy"), atol=1e-5)


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_an_lmdb_holds_its_images_and_takes_more(tmp_path, folder):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    Image.open(folder / "hr/a.png").rotate(90).save(tmp_path / "hr/c.png")
    prepare.main(["train", str(tmp_path / "hr"), str(tmp_path / "Tiny"), "--scale", "2"])
    for root, stems in (folder, "ab"), (tmp_path, "abc"):
        store = open_store(root / "Tiny/Tiny_train_HR_sub.lmdb")
        for name, stem in zip(store.names, stems, strict=True):
            np.testing.assert_array_equal(store.image(name)[..., ::-1], Image.open(root / f"hr/{stem}.png"))
