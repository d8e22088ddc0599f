"""The arch file, copied into a BasicSR tree, under that tree's own scripts and with the paper's option files."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import distribution

import numpy as np
import pytest
import torch
import yaml

from mat_arch import MAT, prepare
from tests.data.pictures import load, noise, save
from tests.tiny import ROOT, TINY

# As a researcher would edit the file. The line shows in the log that this copy built the network, and with what.
EDIT = "\nMAT.extra_repr = lambda net: f'the copy in {__name__}, on {type(net.ops).__module__}'\n"


def make_tree(tree, with_package):
    shutil.copytree(distribution("basicsr").locate_file("basicsr"), tree / "basicsr")
    broken = tree / "basicsr/data/degradations.py"
    broken.write_text(broken.read_text().replace("transforms.functional_tensor", "transforms.functional"))
    (tree / "basicsr/archs/mat_arch.py").write_text((ROOT / "mat_arch/archs/mat_arch.py").read_text() + EDIT)
    if not with_package:
        (tree / "mat_arch.py").write_text("raise ModuleNotFoundError(name='mat_arch')")  # hides the installed one
    save(tree / "hr/a.png", noise(132, 144))
    prepare.main(["train", str(tree / "hr"), str(tree / "datasets/DIV2K"), "--scale", "2"])
    prepare.main(["benchmark", str(tree / "hr"), str(tree / "datasets/Set5"), "--scale", "2"])


def paper_options(path):
    """An option file with only what a CPU, one benchmark and a tiny network need changed."""
    opt = yaml.safe_load((ROOT / "options" / path).read_text())
    opt["datasets"] = {key: each for key, each in opt["datasets"].items() if each["name"] in ("DIV2K", "Set5")}
    opt["network_g"] |= TINY
    return opt | {"name": "run", "num_gpu": 0}


def run(tree, script, opt):
    (tree / "options.yml").write_text(yaml.safe_dump(opt))
    command = [sys.executable, f"basicsr/{script}.py", "-opt", "options.yml"]
    environment = os.environ | {"PYTHONPATH": str(tree), "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=tree, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stderr


def mean_over_flips(net, image):
    results = []
    for turns in range(4):
        for step in 1, -1:
            view = torch.from_numpy(np.rot90(image[::step], turns).copy()).permute(2, 0, 1)[None] / 255
            results.append(np.rot90(net(view)[0].permute(1, 2, 0).detach().numpy(), -turns)[::step])
    return np.mean(results, axis=0).clip(0, 1) * 255


@pytest.mark.parametrize("with_package", [False, True], ids=["alone", "with the package"])
def test_the_file_trains_and_tests_with_self_ensemble(tmp_path, with_package):
    make_tree(tmp_path, with_package)
    opt = paper_options("train/MAT_light_x2.yml")
    opt["datasets"]["train"] |= {"batch_size_per_gpu": 1, "num_worker_per_gpu": 0, "prefetch_mode": None}
    opt["train"]["total_iter"] = 2
    opt["logger"] |= {"save_checkpoint_freq": 1, "use_tb_logger": False}
    log = run(tmp_path, "train", opt)
    operations = re.search(r"the copy in basicsr\.archs\.mat_arch, on (\w+)", log)[1]
    assert operations == ("mat_arch" if with_package else "basicsr")
    assert "Validation Set5" in log
    first, last = (torch.load(tmp_path / f"experiments/run/models/net_g_{name}.pth") for name in (1, "latest"))
    assert [key for key, weight in last["params"].items() if weight.equal(first["params"][key])] == []

    opt = paper_options("test/MAT_light_x2.yml")
    opt["network_g"]["self_ensemble"] = True
    opt["path"]["pretrain_network_g"] = "experiments/run/models/net_g_latest.pth"
    opt["val"]["save_img"] = True
    run(tmp_path, "test", opt)
    net = MAT(**TINY, upscale=2, backend="torch")
    net.load_state_dict(last[opt["path"].get("param_key_g", "params")])
    (saved,) = tmp_path.glob("results/run/visualization/Set5/*.png")
    expected = mean_over_flips(net, load(tmp_path / "datasets/Set5/LRbicx2/a.png"))
    np.testing.assert_allclose(load(saved), expected, rtol=0, atol=0.51)  # rounding to 8 bits
