"""Running the jobs in one process, or split between the processes that torchrun starts."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from mat_arch.upscale.batch import Batch
from mat_arch.upscale.jobs import Job
from mat_arch.upscale.sizes import OutputSize
from mat_arch.utils.devices import choose_device
from mat_arch.weights.fitting import load


def run_jobs(
    jobs: Sequence[Job],
    weights: Path | None,
    size: OutputSize,
    self_ensemble: bool,
    device_name: str | None,
    **settings: Any,
) -> Counter[str] | None:
    """Run `jobs` in a `Batch` with `settings`. Return its counts, summed over all processes, on rank 0 only."""
    nets = [load(file, self_ensemble=self_ensemble) for file in ([weights] if weights else size.default_weights())]
    size = size.for_weights(weights, nets[0].upscale) if weights else size
    device = choose_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    batch = Batch([net.to(device) for net in nets], size, **settings)
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return batch.run(jobs)
    # The ranks need only a key-value store. The timeout is long because one may finish long before another.
    store, rank, world_size = next(dist.rendezvous("env://", timeout=timedelta(days=30)))
    store = dist.PrefixStore(f"mat_arch/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    store.set(f"listed/{rank}", "")
    store.wait([f"listed/{other}" for other in range(world_size)])  # No rank writes until all have listed the files.
    store.set(f"counts/{rank}", json.dumps(batch.run(jobs[rank::world_size], show_progress=rank == 0)))
    if rank:
        return None
    # Rank 0 waits for all ranks, because torchrun kills the others as soon as one exits with an error.
    return sum((Counter(json.loads(store.get(f"counts/{other}"))) for other in range(world_size)), Counter[str]())
