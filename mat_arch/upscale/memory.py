"""Measuring the free memory, and estimating how much the network needs."""

import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from mat_arch.archs.mat_arch import MAT
from mat_arch.errors import InputError

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
# For each version of cgroups: its folder, its limit, its usage, and the prefix of its entries in memory.stat.
_CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def free_memory(device: torch.device) -> int:
    """Return the number of bytes that this process can still allocate on `device`."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # torchrun's processes on this machine
    shared = min([psutil.virtual_memory().available, *_free_in_cgroups()])
    return max(min([shared // processes, *_free_under_ulimit()]), 0)


def require(needed: int, free: int) -> None:
    """Raise InputError if an image and its result need more bytes than are `free`."""
    if needed > free:
        raise InputError(
            f"its result needs {needed / 1e9:,.1f} GB of memory, and {free / 1e9:.1f} GB is free. "
            "Cut it into parts, or ask for a smaller size."
        )


def bytes_per_pixel(net: MAT, is_fused: bool) -> int:
    """Estimate the peak memory per input pixel on the fused or plain layers. It is rounded up from measurements."""
    config = net.config
    widest = max(3, config["mlp_ratio"], config["expanded_ratio"]) * config["num_feat"]  # 3 is for qkv.
    upscaled = (64 if config["upsampler"] == "pixelshuffle" else config["num_out_ch"]) * net.upscale**2
    return int(4 * (widest * (3.2 if is_fused else 6) + upscaled * (6 if net.self_ensemble else 3.5)))


def _free_in_cgroups() -> list[int]:
    """Return the bytes left under each cgroup (container) limit. The page cache can be reclaimed, so it is free."""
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
