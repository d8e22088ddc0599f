"""Wrappers that train a network on several devices, with DataParallel or DistributedDataParallel."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel


class AutocastDataParallel(DataParallel):
    """DataParallel that passes the autocast dtype to its threads, which would otherwise run fp16 instead of bf16."""

    def parallel_apply(self, replicas: Sequence[Any], inputs: Sequence[Any], kwargs: Any) -> list[Any]:
        device_type = inputs[0][0].device.type
        dtype, enabled = torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type)

        def forward(replica: nn.Module, image: Tensor) -> Tensor:
            with torch.autocast(device_type, dtype, enabled):
                return replica(image)

        return super().parallel_apply([partial(forward, replica) for replica in replicas], inputs, kwargs)


def wrap_in_ddp(net: nn.Module, device: torch.device, find_unused_parameters: bool) -> DistributedDataParallel:
    """Wrap `net` in DDP. On CPUs, gradients are summed in a fixed order, so resuming does not change the results."""
    devices = [torch.cuda.current_device()] if device.type == "cuda" else None
    net = DistributedDataParallel(net, devices, find_unused_parameters=find_unused_parameters)
    if device.type == "cpu":
        net.register_comm_hook(None, _mean_in_rank_order)
    return net


def _mean_in_rank_order(_: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Average gradients in rank order. All-reduce's order depends on the buckets, which DDP rebuilds after one step."""
    parts = [torch.empty_like(bucket.buffer()) for _ in range(dist.get_world_size())]
    gathered = dist.all_gather(parts, bucket.buffer(), async_op=True).get_future()

    def mean(done: torch.futures.Future) -> Tensor:
        done.wait()  # Raises if a rank has died.
        return sum(parts[1:], parts[0]) / len(parts)

    return gathered.then(mean)
