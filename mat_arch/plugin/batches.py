"""The training batches, as a function of the seed and the iteration alone.

Samples form one endless stream of shuffled epochs, and each has a seed of its own for its crop and flips. So neither a
resume nor the number of workers, devices or accumulation steps changes what an iteration sees.
"""

import random
import signal
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from mat_arch.errors import InputError
from mat_arch.plugin.option_files import Options
from mat_arch.plugin.stopping import STOP_SIGNALS

_ORDER, _SAMPLE, _STEP = range(3)  # Keep the three uses of the run's seed apart.


@dataclass(frozen=True)
class Plan:
    """How an iteration's `batch` is shared out. `at_once` is what a process puts through the network in one pass."""

    seed: int
    batch: int
    at_once: int
    rank: int
    world_size: int

    @classmethod
    def of(cls, opt: Options) -> "Plan":
        at_once = opt["datasets"]["train"]["batch_size_per_gpu"] * max(opt["num_gpu"], 1)
        world_size = opt["world_size"]
        batch = opt["train"].get("effective_batch", at_once * world_size)
        if batch < world_size:
            raise InputError(f"train.effective_batch is {batch}. Make it at least the {world_size} processes.")
        return cls(opt["manual_seed"], batch, at_once, opt["rank"], world_size)

    def positions(self, iteration: int) -> range:
        """This process's places in the stream at an iteration, counted from 1."""
        return range((iteration - 1) * self.batch + self.rank, iteration * self.batch, self.world_size)

    def seed_step(self, iteration: int) -> None:
        """Seed what a network or a loss draws in an iteration, such as dropout."""
        seed = _seed_cpu(self.seed, _STEP, iteration, self.rank)
        for generator in torch.cuda.default_generators:
            generator.manual_seed(seed)


def _seed_cpu(*parts: int) -> int:
    seed = int(np.random.SeedSequence(parts).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    return seed


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, length: int) -> np.ndarray:
    return np.random.default_rng([seed, _ORDER, epoch]).permutation(length)


class _Batches(Dataset):
    """A process's batch by iteration. An error is returned, since torch would bury its message in a traceback."""

    def __init__(self, dataset: Any, plan: Plan) -> None:
        self.dataset, self.plan = dataset, plan

    def __getitem__(self, iteration: int) -> dict[str, Any] | InputError:
        plan, samples = self.plan, []
        for position in plan.positions(iteration):
            epoch, place = divmod(position, len(self.dataset))
            _seed_cpu(plan.seed, _SAMPLE, position)
            try:
                samples.append(self.dataset[int(_order(plan.seed, epoch, len(self.dataset))[place])])
            except (InputError, OSError) as error:
                return InputError(str(error))
        # DDP takes the plain mean over processes, whose batches may differ by one.
        return default_collate(samples) | {"weight": len(samples) * plan.world_size / plan.batch}


def _ignore_stop_signals(_: int) -> None:
    """A terminal or a scheduler signals workers too, but they must last until the main process has saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def batches(dataset: Any, plan: Plan, iterations: range, opt: Options) -> Generator[dict[str, Any], None, None]:
    """This process's batch for each of `iterations`. Close it to end the workers."""
    options = opt["datasets"]["train"]
    workers = min(options["num_worker_per_gpu"] * max(opt["num_gpu"], 1), cv2.getNumberOfCPUs())
    loader = DataLoader(
        _Batches(dataset, plan),
        batch_size=None,
        sampler=iterations,
        num_workers=workers,
        multiprocessing_context="spawn" if workers and opt["dist"] and opt["num_gpu"] else None,  # NCCL cannot fork.
        pin_memory=opt["num_gpu"] > 0 and options.get("pin_memory", True),
        worker_init_fn=_ignore_stop_signals,
    )
    stream: Iterator[Any] = iter(loader)
    try:
        # Taking a batch wakes its worker. Training on a CPU stalls while any worker runs, so wake them together.
        while some := list(islice(stream, 1 if opt["num_gpu"] else max(workers, 1))):
            for batch in some:
                if isinstance(batch, InputError):
                    raise batch
                yield batch
    finally:
        if workers:  # A traceback may hold the iterator until exit, when torch would rely on SIGTERM.
            stream._shutdown_workers()  # type: ignore[attr-defined]
