"""The README's commands, run by a user who has installed the package and works in a folder of their own."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from PIL import Image
from skimage import data

from tests.tiny import ROOT, TINY

README = (ROOT / "README.md").read_text("utf-8")
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", README, re.DOTALL)
LINES = [shlex.split(line, True) for kind, block in BLOCKS if kind == "sh" for line in block.splitlines() if line]
SOURCES = "mat_arch", "options", "setup.py", "pyproject.toml", "requirements.txt", "MANIFEST.in", "README.md", "LICENSE"
# Runs are cut short, and the paper's network is made small.
SHORT = ["train:total_iter=2", "datasets:train:batch_size_per_gpu=1", "datasets:train:num_worker_per_gpu=0"]
SMALL = [f"network_g:{key}={value}" for key, value in TINY.items()]


def python(*words, **settings):
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, **settings)
    assert done.returncode == 0, f"{words}\n{done.stdout}{done.stderr}"
    return done.stdout


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*.*") if "__pycache__" not in path.parts}


def install(clone, site):
    """`pip install .`, less the libraries that are here already."""
    clone.mkdir()
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, clone / name)
    python("-m", "pip", "install", ".", "--no-deps", "--no-build-isolation", "--no-index", "--target", site, cwd=clone)


def test_ci_runs_the_commands_that_are_not_run_here():
    others = {shlex.join(words) for words in LINES if words[0] != "python"} - {"pip install ."}
    assert others and others <= set((ROOT / ".ci/run").read_text().splitlines())


def test_the_commands_work_from_an_installation_and_leave_it_as_it_was(tmp_path):
    site, home = tmp_path / "site", tmp_path / "home"
    install(tmp_path / "clone", site)
    installed = files_in(site)
    for path in map(home.joinpath, ["my_photos/a.png", "DIV2K_train_HR/0001.png", "Set5/HR/baby.png", "photo.jpg"]):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(data.astronaut()[: 40 if path.suffix == ".jpg" else 264, :288]).save(path)
    settings = {"cwd": home, "env": os.environ | {"PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": ""}}

    for _, *words in [words for words in LINES if words[0] == "python"]:
        overrides = SHORT * ("mat_arch.train" in words) + SMALL * words[-1].endswith("MAT_light_x2.yml")
        python(*words, *(["--force_yml", *overrides] if overrides else []), **settings)
    code = "".join(block for kind, block in BLOCKS if kind == "python")
    assert Path(python("-c", f"{code}print(mat_arch.__file__)", **settings).strip()).is_relative_to(site)

    assert Image.open(home / "big.png").size == Image.open(home / "mine.png").size == (4 * 288, 4 * 40)
    assert "Set5,baby," in (home / "results/MAT_light_x2/scores.csv").read_text()
    assert files_in(site) == installed


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], page
