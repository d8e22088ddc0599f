"""These tests run the kernels on a GPU if there is one, and otherwise in Triton's interpreter."""

import pytest
import torch
from torch.torch_version import TorchVersion

# Older interpreters fail on current NumPy.
if TorchVersion(pytest.importorskip("triton").__version__) < "3.8":
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
