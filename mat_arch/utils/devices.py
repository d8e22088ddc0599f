"""Choosing a device, and the precision of its arithmetic: fp32, tf32, bf16 or fp16."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def best_device(index: int = 0) -> torch.device:
    """CUDA, else Apple's GPU, else the CPU. `index` spreads processes over the GPUs."""
    if torch.cuda.is_available():
        return torch.device("cuda", index % torch.cuda.device_count())
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def is_out_of_memory(error: BaseException) -> bool:
    # On a CPU and on MPS, torch raises a plain RuntimeError.
    words = ("out of memory", "allocate memory", "not enough memory", "bad_alloc")
    return isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError)) or any(word in str(error) for word in words)


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, _HALVES.get(precision), enabled=precision in _HALVES)


@contextmanager
def cuda_math(precision: str = "fp32", tune: bool = False) -> Iterator[None]:
    """TF32 for all but fp32, where PyTorch would use it in convolutions. `tune` pays only while shapes repeat."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark
    matmul.allow_tf32 = cudnn.allow_tf32 = precision != "fp32"
    cudnn.benchmark = tune
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark = before
