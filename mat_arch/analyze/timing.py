"""Latency and peak memory. Each measurement has a process of its own, so that none inherits another's memory."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from statistics import median
from threading import Event
from typing import NamedTuple

import psutil
import torch

from mat_arch.analyze.models import untrained
from mat_arch.config.validation import Options
from mat_arch.errors import InputError
from mat_arch.utils.devices import autocast, best_device, cuda_math, is_out_of_memory

WARM_UP = 64  # the side of an input that only loads the kernels
POLL = 0.001  # seconds between two looks at the process's memory


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int


def measure(path: Path, opt: Options, height: int, width: int, runs: int, precision: str) -> Cost | None:
    """The median of `runs` passes over one input of that size, or None if memory runs out."""
    context = multiprocessing.get_context("spawn" if psutil.WINDOWS else "forkserver")
    context.set_forkserver_preload([__name__, "basicsr"])
    with ProcessPoolExecutor(1, context) as pool:
        try:
            return pool.submit(_measure, path, opt, (height, width), runs, precision).result()
        except BrokenProcessPool:
            raise InputError(
                f"{path}: the process that ran it on {width} × {height} pixels died, as when memory runs out. "
                "Give smaller --sizes, or --runs 0 to count without running."
            ) from None
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return None


def describe_device() -> str:
    device = best_device()
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.get_num_threads()} CPU threads" if device.type == "cpu" else device.type


def _measure(path: Path, opt: Options, size: tuple[int, int], runs: int, precision: str) -> Cost:
    device = best_device()
    subject = untrained(path, opt).to(device)

    def timed(*size: int) -> float:
        x = torch.rand(1, subject.channels, *size, device=device)
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        subject(x)
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start

    with torch.inference_mode(), cuda_math(precision), autocast(device, precision):
        timed(WARM_UP, WARM_UP)
        peak = (_cuda_peak if device.type == "cuda" else resident_peak)(lambda: timed(*size))
        return Cost(median(timed(*size) for _ in range(runs)), peak)


def _cuda_peak(work: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated()


def resident_peak(work: Callable[[], object]) -> int:
    """The most that the process grows by during `work`. Torch's own statistics would miss the Numba kernels' memory."""
    process, done = psutil.Process(), Event()
    before = process.memory_info().rss

    def watch() -> int:
        peak = before
        while not done.wait(POLL):
            peak = max(peak, process.memory_info().rss)
        return max(peak, process.memory_info().rss)

    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        try:
            work()
        finally:
            done.set()
    return watcher.result() - before
