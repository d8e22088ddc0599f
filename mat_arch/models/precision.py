"""The `precision` keys: fp32, tf32, bf16 or fp16."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, _HALVES.get(precision), enabled=precision in _HALVES)


@contextmanager
def cuda_math(precision: str, tune: bool) -> Iterator[None]:
    """TF32 for all but fp32, where PyTorch would use it in convolutions. `tune` pays only while shapes repeat."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark
    matmul.allow_tf32 = cudnn.allow_tf32 = precision != "fp32"
    cudnn.benchmark = tune
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark = before
