"""Exports ONNX files in other processes, so that the memory of the one that runs them is the runtime's alone."""

import multiprocessing
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache


@cache
def folder() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory()


@cache
def mat() -> str:
    """Return the one file, for every size, that the `export` command writes for the shipped MAT-light ×4."""
    path = f"{folder().name}/mat.onnx"
    subprocess.run([sys.executable, "-m", "mat_arch.export", "MAT_light_x4", "-o", path], check=True, stdout=sys.stderr)
    return path


def swinir(batch: int, height: int, width: int) -> str:
    """Return a file of SwinIR-light for this size alone."""
    path = f"{folder().name}/swinir.onnx"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(_export_swinir, path, batch, height, width).result()
    return path


def _export_swinir(path: str, batch: int, height: int, width: int) -> None:
    import torch

    from benchmarks import peers

    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        net, x = peers.swinir_light(height, width).eval(), torch.rand(batch, 3, height, width)
        torch.onnx.export(net, (x,), path, input_names=["input"], dynamo=False)
