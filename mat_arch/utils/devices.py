"""Choose a device and the precision to compute in: fp32, tf32, bf16 or fp16."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def best_device(index: int = 0) -> torch.device:
    """Return CUDA device `index` (modulo the number of GPUs) if available, else MPS, else the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda", index % torch.cuda.device_count())
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, _AUTOCAST_DTYPES.get(precision), enabled=precision in _AUTOCAST_DTYPES)


@contextmanager
def cuda_math(precision: str = "fp32", tune: bool = False) -> Iterator[None]:
    """Allow TF32 unless `precision` is fp32. `tune` sets cudnn.benchmark, which helps only when shapes repeat."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark
    matmul.allow_tf32 = cudnn.allow_tf32 = precision != "fp32"  # By default, PyTorch uses TF32 in convolutions.
    cudnn.benchmark = tune
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark = before
