"""These tests run the kernels on a GPU if there is one, and else in Triton's interpreter."""

import pytest
import torch


@pytest.fixture
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
