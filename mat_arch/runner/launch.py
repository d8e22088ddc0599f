"""Which devices and processes a run has: one process, torchrun's or Slurm's."""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from mat_arch.config.validation import Options
from mat_arch.errors import InputError

T = TypeVar("T")


@contextmanager
def launched(opt: Options, launcher: str) -> Iterator[None]:
    """Join the other processes, if there are any, and set `num_gpu`, `dist`, `rank` and `world_size`."""
    present = torch.cuda.device_count()
    opt["num_gpu"] = present if opt["num_gpu"] == "auto" else min(opt["num_gpu"], present)
    if launcher == "slurm":
        os.environ.update(_from_slurm(opt["dist_params"].get("port")))
    missing = [name for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
    if missing and launcher == "pytorch":
        raise InputError(f"--launcher pytorch: {missing[0]} is not set. Start with torchrun, or leave the flag out.")
    opt.update(dist=not missing, rank=0, world_size=1)
    if missing:
        if opt["num_gpu"] > 1 and opt.get("train", {}).get("compile"):
            raise InputError("train.compile does not reach DataParallel's threads. Use torchrun, or set num_gpu to 1.")
        yield
        return

    backend = "gloo"
    if opt["num_gpu"]:
        opt["num_gpu"], backend = 1, opt["dist_params"].get("backend", "nccl")
        torch.cuda.set_device(_own_gpu(present, backend))
    dist.init_process_group(backend)
    opt.update(rank=dist.get_rank(), world_size=dist.get_world_size())
    yield
    time.sleep(0.2)  # Torch 2.7 and 2.8 hold the GIL while they end gloo's threads, and hang if one still needs it.
    dist.destroy_process_group()  # Not after an error: it may wait for ranks that are waiting for this one.


def _own_gpu(present: int, backend: str) -> int:
    assigned = present == 1 and "CUDA_VISIBLE_DEVICES" in os.environ  # A cluster may show each process only its own.
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if backend == "nccl" and processes > present and not assigned:
        raise InputError(
            f"this node has {processes} processes, and NCCL needs a GPU for each. Use --nproc_per_node {present}, "
            "and train.effective_batch for a larger batch."
        )
    return int(os.environ.get("LOCAL_RANK", os.environ["RANK"])) % present


def _from_slurm(port: int | None) -> dict[str, str]:
    """What torchrun would have put in the environment."""
    if missing := {"SLURM_PROCID", "SLURM_NTASKS", "SLURM_NODELIST"} - os.environ.keys():
        raise InputError(f"--launcher slurm: {min(missing)} is not set. Start with srun, or leave the flag out.")
    nodes = os.environ.get("SLURM_STEP_NODELIST", os.environ["SLURM_NODELIST"])  # A step may use part of the job.
    hosts = subprocess.run(["scontrol", "show", "hostname", nodes], capture_output=True, text=True)
    if hosts.returncode or not hosts.stdout.split():
        raise InputError(f"--launcher slurm: scontrol names no host in {nodes} ({hosts.stderr.strip()}). Use torchrun.")
    return {
        "RANK": os.environ["SLURM_PROCID"],
        "LOCAL_RANK": os.environ.get("SLURM_LOCALID", os.environ["SLURM_PROCID"]),
        "WORLD_SIZE": os.environ["SLURM_NTASKS"],
        "MASTER_ADDR": hosts.stdout.split()[0],
        "MASTER_PORT": str(port or os.environ.get("MASTER_PORT", 29500)),
    }


def broadcast(value: T) -> T:
    """The value that rank 0 passed. The other ranks wait for it."""
    box: list[Any] = [value]
    if dist.is_initialized():
        dist.broadcast_object_list(box)
    return box[0]
