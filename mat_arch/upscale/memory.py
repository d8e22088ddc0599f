"""How much memory there is, and how much the network needs."""

import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from mat_arch.archs.mat_arch import MAT

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
# For each version of cgroups: its folder, its limit, its usage, and the prefix of its entries in memory.stat.
_CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_FUSED = ("auto", "numba", "triton")


def free_memory(device: torch.device) -> int:
    """Bytes that this process can still take on `device`."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # torchrun's processes on this machine
    shared = min([psutil.virtual_memory().available, *_free_in_cgroups()])
    return max(min([shared // ranks, *_free_under_ulimit()]), 0)


def bytes_per_pixel(net: MAT, device: torch.device) -> int:
    """The network's peak for each input pixel, rounded up from measurements of MAT-light and MAT on a CPU."""
    config, ops = net.config, net.ops
    fused = device.type in ("cpu", "cuda") and getattr(ops, "backend", "") in _FUSED and not ops.edited()
    widest = max(3, config["mlp_ratio"], config["expanded_ratio"]) * config["num_feat"]  # qkv, as published
    enlarged = (64 if config["upsampler"] == "pixelshuffle" else config["num_out_ch"]) * net.upscale**2
    return int(4 * (widest * (3.2 if fused else 6) + enlarged * (6 if net.self_ensemble else 3.5)))


def _free_in_cgroups() -> list[int]:
    """What is left under each limit of a container. The page cache counts as free, since the kernel gives it up."""
    free = []
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        root, limit, usage, prefix = _CGROUP_FILES[controller]
        group = Path(name.lstrip("/"))
        for folder in (CGROUPS / root / part for part in (group, *group.parents)):
            with suppress(OSError, ValueError):  # A group that a container hides, or one whose limit is "max".
                left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stat = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                free.append(left + sum(int(stat.get(f"{prefix}{age}_file", 0)) for age in ("inactive", "active")))
    return free


def _free_under_ulimit() -> list[int]:
    if not psutil.LINUX:
        return []
    process = psutil.Process()
    used = process.memory_info()
    limits = ((process.rlimit(psutil.RLIMIT_AS)[0], used.vms), (process.rlimit(psutil.RLIMIT_DATA)[0], used.data))
    return [limit - size for limit, size in limits if limit != psutil.RLIM_INFINITY]
