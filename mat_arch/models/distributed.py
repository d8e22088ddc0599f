"""A network on several devices: in several processes, or in the threads of one."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel


class AutocastDataParallel(DataParallel):
    """DataParallel's threads inherit that autocast is on but not its dtype, and would run fp16 in place of bf16."""

    def parallel_apply(self, replicas: Sequence[Any], inputs: Sequence[Any], kwargs: Any) -> list[Any]:
        kind = inputs[0][0].device.type
        dtype, enabled = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

        def forward(replica: nn.Module, image: Tensor) -> Tensor:
            with torch.autocast(kind, dtype, enabled):
                return replica(image)

        return super().parallel_apply([partial(forward, replica) for replica in replicas], inputs, kwargs)


def distributed(net: nn.Module, device: torch.device, find_unused_parameters: bool) -> DistributedDataParallel:
    """On CPUs, its results do not depend on where a run was resumed."""
    devices = [torch.cuda.current_device()] if device.type == "cuda" else None
    net = DistributedDataParallel(net, devices, find_unused_parameters=find_unused_parameters)
    if device.type == "cpu":
        net.register_comm_hook(None, _mean_in_rank_order)
    return net


def _mean_in_rank_order(_: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """A ring sums each part of a bucket in another order, and DDP lays its buckets out anew after one iteration."""
    parts = [torch.empty_like(bucket.buffer()) for _ in range(dist.get_world_size())]
    gathered = dist.all_gather(parts, bucket.buffer(), async_op=True).get_future()

    def mean(done: torch.futures.Future) -> Tensor:
        done.wait()  # Raises if a rank has died.
        return sum(parts[1:], parts[0]) / len(parts)

    return gathered.then(mean)
