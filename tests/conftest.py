import os
import sys
from multiprocessing import forkserver

import torch

# Triton reads this when it is first imported, which torchvision and torch.compile may do.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


# Files with a test of a minute or so. They start first, so that no process is left to run one alone at the end.
SLOW = "gpu/test_builds.py", "gpu/test_command.py", "test_readme.py", "test_seeing.py", "test_scale.py"


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.path.as_posix().endswith(SLOW))


def pytest_collection_finish():
    """Start the fork server with the harness's modules. A process has only one, which another test would start."""
    if "tests.training.harness" in sys.modules:
        forkserver.ensure_running()
