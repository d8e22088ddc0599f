import subprocess
import sys

import pytest

from tests.tiny import ROOT

REGISTERED = """
from basicsr.utils.registry import ARCH_REGISTRY, DATASET_REGISTRY, MODEL_REGISTRY
from mat_arch.models.mat_model import MATModel
import mat_arch
assert MODEL_REGISTRY.get("MATModel") is MATModel
assert "MATPairedDataset" in DATASET_REGISTRY and "MATDegradedDataset" in DATASET_REGISTRY
"""
REPAIRED_BASICSR = """
import sys, torchvision.transforms.functional as functional
sys.modules["torchvision.transforms.functional_tensor"] = functional
import basicsr
"""


def python(code, cwd=ROOT):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=cwd)


def test_importing_loads_no_heavy_library():
    done = python(
        "import sys, mat_arch.train, mat_arch.test; assert not {'torch', 'numpy', 'basicsr'} & {*sys.modules}"
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("first", ["import mat_arch, basicsr", "import mat_arch.models.validation"])
def test_registration_waits_for_basicsr(first):
    done = python(f"{first}{REGISTERED}assert ARCH_REGISTRY.get('MAT') is mat_arch.MAT")
    assert done.returncode == 0, done.stderr


def test_after_basicsr_a_forks_own_mat_wins():
    fork = "@basicsr.utils.registry.ARCH_REGISTRY.register()\nclass MAT: pass\nimport mat_arch"
    done = python(f"{REPAIRED_BASICSR}{fork}{REGISTERED}assert ARCH_REGISTRY.get('MAT') is MAT")
    assert done.returncode == 0, done.stderr
