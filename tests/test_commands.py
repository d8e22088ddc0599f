"""What all commands share: `mat-arch`, an example in the help, and a fix for a broken installation."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from importlib.metadata import distributions

import pytest

from mat_arch.__main__ import main
from tests.test_readme import install
from tests.tiny import ROOT

COMMANDS = ["train", "test", "upscale", "export", "quickstart", "install_basicsr", "prepare", "analyze"]
JOBS = [f"prepare {job}" for job in ("train", "benchmark", "open-set", "options")]
JOBS += [f"analyze {job}" for job in ("complexity", "lam", "erf", "compare", "table")]
NO_BASICSR = "basicsr", "ModuleNotFoundError('No module', name='basicsr')", "-m mat_arch.install_basicsr"
NO_LIBGL = "cv2", "ImportError('libGL.so.1: cannot open shared object file')", "--no-deps opencv-python-headless"


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("command", [*COMMANDS, *JOBS])
def test_the_help_has_an_example(command, monkeypatch, capsys):
    name, *job = command.split()
    monkeypatch.setattr(sys, "argv", [name, *job, "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module(f"mat_arch.{name}", run_name="__main__")
    assert f"examples:\n  python -m mat_arch.{command}" in capsys.readouterr().out


def mat_arch(monkeypatch, *words):
    """Run the `mat-arch` command, and return its exit status."""
    monkeypatch.setattr(sys, "argv", ["bin/mat-arch", *words])
    with pytest.raises(SystemExit) as stop:
        sys.exit(main())
    return stop.value.code or 0


@pytest.mark.parametrize("command", [*COMMANDS, *JOBS])
def test_mat_arch_has_each_command_and_uses_its_own_name(command, monkeypatch, capsys):
    assert mat_arch(monkeypatch, *command.split(), "--help") == 0
    text = capsys.readouterr().out
    assert text.startswith(f"usage: mat-arch {command}") and f"examples:\n  mat-arch {command}" in text


def test_mat_arch_passes_on_the_arguments(monkeypatch, tmp_path):
    assert mat_arch(monkeypatch, "prepare", "options", str(tmp_path)) == 0
    assert (tmp_path / "train/MAT_x2.yml").read_bytes() == (ROOT / "options/train/MAT_x2.yml").read_bytes()


@pytest.mark.parametrize(("words", "status"), [([], 0), (["--help"], 0), (["enlarge", "a.png"], 2)])
def test_mat_arch_lists_its_commands(words, status, monkeypatch, capsys):
    assert mat_arch(monkeypatch, *words) == status
    assert set(COMMANDS) <= set(re.findall(r"\w+", "".join(capsys.readouterr())))


def test_pip_installs_mat_arch_at_the_cited_version_and_without_basicsr(tmp_path):
    (version,) = re.findall(r"^version: (.+)", (ROOT / "CITATION.cff").read_text("utf-8"), re.MULTILINE)
    install(tmp_path / "clone", site := tmp_path / "site")
    command = [shutil.which("mat-arch", path=site / "bin"), "--version"]
    assert subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(site)}, text=True).split()[1] == version
    (package,) = distributions(path=[str(site)])
    assert package.version == version and not [line for line in package.requires if line.startswith("basicsr")]


@pytest.mark.parametrize("words", [["--version"], ["upscale", "--help"], ["train", "--help"]])
def test_help_waits_for_no_large_library(words):
    command = [sys.executable, "-X", "importtime", "-m", "mat_arch", *words]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stderr
    imported = set(re.findall(r"\| +(\w+)", report))
    assert "argparse" in imported and not imported & {"torch", "numba", "cv2", "basicsr", "spandrel"}


@pytest.mark.parametrize(
    ("command", "fault"),
    [
        ("train -opt a.yml", NO_BASICSR),
        ("analyze complexity -opt a.yml", NO_BASICSR),
        ("test -opt a.yml", NO_LIBGL),
        ("upscale a.png -o b.png", NO_LIBGL),
        ("prepare benchmark a b", NO_LIBGL),
    ],
)
def test_a_broken_installation_names_its_fix(tmp_path, command, fault):
    module, error, fix = fault
    (tmp_path / f"{module}.py").write_text(f"raise {error}")
    (tmp_path / "a.yml").write_text("scale: 2")
    words = f"mat_arch.{command}".split()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    done = subprocess.run([sys.executable, "-m", *words], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and fix in done.stderr and "Traceback" not in done.stderr, done.stderr
