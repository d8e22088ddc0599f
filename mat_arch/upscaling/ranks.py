"""A run of the command: alone, or as one of torchrun's processes, which share out the files."""

import os
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from mat_arch.checkpoints import load
from mat_arch.devices import best_device
from mat_arch.errors import InputError
from mat_arch.upscaling.batch import Batch
from mat_arch.upscaling.jobs import Job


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
    dist.init_process_group("gloo", timeout=timedelta(days=30))  # One rank may finish long before another.
    try:
        rank, ranks = dist.get_rank(), dist.get_world_size()
        dist.barrier()  # Every rank has listed the files before any is written.
        counts = [Counter[str]()] * ranks
        # All wait here, because torchrun kills the rest as soon as one exits with a failure.
        dist.all_gather_object(counts, batch.run(jobs[rank::ranks], show_progress=rank == 0))
    finally:
        dist.destroy_process_group()
    return sum(counts, Counter[str]()) if rank == 0 else None
