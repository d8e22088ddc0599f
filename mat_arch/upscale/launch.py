"""A run of the command: alone, or as one of torchrun's processes, which share out the files."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from mat_arch.errors import InputError
from mat_arch.upscale.batch import Batch
from mat_arch.upscale.jobs import Job
from mat_arch.utils.devices import best_device
from mat_arch.weights.fitting import load


def run_jobs(
    jobs: Sequence[Job], weights: Path, scale: int | None, tile: int | None, self_ensemble: bool, overwrite: bool
) -> Counter[str] | None:
    """The counts of `Batch.run` over all processes, for the first of them. The others get None."""
    net = load(weights, self_ensemble=self_ensemble)
    if scale not in (None, net.upscale):
        raise InputError(f"{weights} upscales by {net.upscale}, not {scale}. Leave out --scale, or use other weights.")
    device = best_device(int(os.environ.get("LOCAL_RANK", 0)))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    batch = Batch(net.to(device), tile, overwrite)
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return batch.run(jobs)
    # A store is all that they need to share. One rank may finish long before another.
    store, rank, ranks = next(dist.rendezvous("env://", timeout=timedelta(days=30)))
    store = dist.PrefixStore(f"mat_arch/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    store.set(f"listed/{rank}", "")
    store.wait([f"listed/{other}" for other in range(ranks)])  # Every rank has listed the files before any is written.
    store.set(f"counts/{rank}", json.dumps(batch.run(jobs[rank::ranks], show_progress=rank == 0)))
    if rank:
        return None
    # The first waits for all, because torchrun kills the rest as soon as one exits with a failure.
    return sum((Counter(json.loads(store.get(f"counts/{other}"))) for other in range(ranks)), Counter[str]())
