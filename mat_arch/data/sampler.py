"""The order of the training samples, which depends only on the seed and the iteration.

Samples form one endless stream of shuffled epochs, and each has its own seed for its crop and flips. So neither a
resume nor the number of workers, devices or accumulation steps changes what an iteration sees.
"""

import multiprocessing
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
import torch
from basicsr.data import build_dataloader
from torch.utils.data import DataLoader, Dataset, Sampler

from mat_arch.config.validation import Options
from mat_arch.errors import InputError

_ORDER, _SAMPLE, _STEP = range(3)  # Keep the three uses of the run's seed apart.


class SampleError(InputError):
    """A training sample cannot be read."""

    def __init__(self, message: str) -> None:
        # torch raises a worker's error again, with the worker's traceback in front of the message.
        super().__init__(message.rpartition(f"{type(self).__name__}: ")[2].strip())


@dataclass(frozen=True)
class BatchPlan:
    """How an iteration's `batch` is shared among processes. A forward pass takes `micro_batch` samples."""

    seed: int
    batch: int
    micro_batch: int
    rank: int
    world_size: int

    @classmethod
    def from_options(cls, opt: Options) -> "BatchPlan":
        micro_batch = opt["datasets"]["train"]["batch_size_per_gpu"] * max(opt["num_gpu"], 1)
        world_size = opt["world_size"]
        batch = opt["train"].get("effective_batch", micro_batch * world_size)
        if batch < world_size:
            raise InputError(f"train.effective_batch is {batch}. Make it at least the {world_size} processes.")
        return cls(opt["manual_seed"], batch, micro_batch, opt["rank"], world_size)

    @property
    def weight(self) -> float:
        """The factor for this process's loss. DDP takes a plain mean over processes, whose shares may differ by one."""
        return len(self.positions(1)) * self.world_size / self.batch

    def positions(self, iteration: int) -> range:
        """Return this process's positions in the stream of samples at an iteration, counted from 1."""
        return range((iteration - 1) * self.batch + self.rank, iteration * self.batch, self.world_size)

    def seed_step(self, iteration: int) -> None:
        """Seed what a network or a loss draws in an iteration, such as dropout."""
        seed = _seed_cpu(self.seed, _STEP, iteration, self.rank)
        for generator in torch.cuda.default_generators:
            generator.manual_seed(seed)


class StreamSampler(Sampler[int]):
    """Yields this process's positions in the stream of samples, for all of `iterations`."""

    def __init__(self, plan: BatchPlan, iterations: range) -> None:
        self.plan, self.iterations = plan, iterations

    def __iter__(self) -> Iterator[int]:
        return (position for iteration in self.iterations for position in self.plan.positions(iteration))

    def set_epoch(self, epoch: int) -> None:
        """Do nothing: the sample order depends only on the iteration."""


class SampleStream(Dataset):
    """Any dataset as an endless stream: each position gives the same sample, with the same crop, every time."""

    def __init__(self, dataset: Any, seed: int) -> None:
        self.dataset, self.seed = dataset, seed

    def __getitem__(self, position: int) -> dict[str, Any]:
        epoch, place = divmod(position, len(self.dataset))
        _seed_cpu(self.seed, _SAMPLE, position)
        try:
            return self.dataset[int(_shuffled(self.seed, epoch, len(self.dataset))[place])]
        except (InputError, OSError) as error:
            raise SampleError(str(error)) from None


def build_train_loader(
    dataset: Any, plan: BatchPlan, iterations: range, opt: Options, init_worker: Callable[[int], None] | None = None
) -> DataLoader:
    """Return BasicSR's loader, with this process's batch for each of `iterations`."""
    options = opt["datasets"]["train"]
    workers = min(options["num_worker_per_gpu"] * max(opt["num_gpu"], 1), cv2.getNumberOfCPUs())
    settings = {
        "phase": "train",
        "batch_size_per_gpu": len(plan.positions(1)),
        "num_worker_per_gpu": workers,
        "persistent_workers": workers > 0,  # BasicSR starts the loader twice.
        "pin_memory": opt["num_gpu"] > 0 and options.get("pin_memory", True),
    }
    loader = build_dataloader(SampleStream(dataset, plan.seed), settings, sampler=StreamSampler(plan, iterations))
    loader.worker_init_fn = init_worker
    if workers and opt["dist"] and opt["num_gpu"]:  # A process that uses NCCL must not fork.
        loader.multiprocessing_context = "spawn"
    elif workers and multiprocessing.get_start_method() == "forkserver":  # Or each worker would import torch anew.
        multiprocessing.set_forkserver_preload([__name__])
    return loader


def _seed_cpu(*parts: int) -> int:
    """Seed Python, NumPy and torch from `parts`, and return the seed."""
    seed = int(np.random.SeedSequence(parts).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    return seed


@lru_cache(maxsize=2)
def _shuffled(seed: int, epoch: int, length: int) -> np.ndarray:
    return np.random.default_rng([seed, _ORDER, epoch]).permutation(length)
