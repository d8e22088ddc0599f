"""Set up a run's devices and process group, for a single process, torchrun or Slurm."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from mat_arch.config.validation import Options
from mat_arch.errors import InputError, command_line
from mat_arch.utils.devices import choose_device


@contextmanager
def init_distributed(opt: Options, launcher: str, notes: list[str]) -> Iterator[None]:
    """Initialise the process group if the run is distributed. Set `num_gpu`, `dist`, `rank` and `world_size` in opt.

    Lines for the log are added to `notes`.
    """
    if launcher == "slurm":
        os.environ.update(_env_from_slurm(opt["dist_params"].get("port")))
    missing = [name for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
    if missing and launcher == "pytorch":
        raise InputError(f"--launcher pytorch: {missing[0]} is not set. Start with torchrun, or leave the flag out.")
    gpu_count = torch.cuda.device_count() if opt["num_gpu"] and choose_device().type == "cuda" else 0
    if not missing and opt["num_gpu"] and not gpu_count and torch.cuda.is_available():
        raise InputError(
            "this process's GPU does not work, and the others would wait for it. Free it, or set num_gpu: 0."
        )
    if missing and opt["num_gpu"] == "auto" and gpu_count > 1:
        notes.append(f"Using one of {gpu_count} GPUs. For all of them, run: {_torchrun_command(opt, gpu_count)}")
    # One process is slower with several GPUs than with one, because its Python is the limit.
    opt["num_gpu"] = min(1 if opt["num_gpu"] == "auto" else opt["num_gpu"], gpu_count)
    opt.update(dist=not missing, rank=0, world_size=1)
    if missing:
        if opt["num_gpu"] > 1 and opt.get("train", {}).get("compile"):
            raise InputError("train.compile does not work with DataParallel. Use torchrun, or set num_gpu to 1.")
        yield
        return

    backend = "gloo"
    if opt["num_gpu"]:
        opt["num_gpu"], backend = 1, opt["dist_params"].get("backend", "nccl")
        torch.cuda.set_device(_local_gpu_index(gpu_count, backend))
    dist.init_process_group(backend)
    opt.update(rank=dist.get_rank(), world_size=dist.get_world_size())
    yield
    time.sleep(0.2)  # Torch 2.7 and 2.8 hold the GIL while stopping gloo's threads, and hang if one still needs it.
    dist.destroy_process_group()  # Skipped after an error: it could wait for ranks that are waiting for this one.


def _torchrun_command(opt: Options, processes: int) -> str:
    module = "mat_arch.train" if opt.get("is_train") else "mat_arch.test"
    return command_line("torchrun", "--nproc_per_node", str(processes), "-m", module, *sys.argv[1:])


def _local_gpu_index(gpu_count: int, backend: str) -> int:
    assigned = gpu_count == 1 and "CUDA_VISIBLE_DEVICES" in os.environ  # A cluster may show each process one GPU.
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if backend == "nccl" and processes > gpu_count and not assigned:
        raise InputError(
            f"this node has {processes} processes, and NCCL needs a GPU for each. Use --nproc_per_node {gpu_count}, "
            "and train.effective_batch for a larger batch."
        )
    return int(os.environ.get("LOCAL_RANK", os.environ["RANK"])) % gpu_count


def _env_from_slurm(port: int | None) -> dict[str, str]:
    """Return the environment variables that torchrun would set, derived from Slurm's."""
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


def broadcast[T](value: T) -> T:
    """Return rank 0's `value` on every rank. The other ranks block until it arrives."""
    box: list[Any] = [value]
    if dist.is_initialized():
        dist.broadcast_object_list(box)
    return box[0]
