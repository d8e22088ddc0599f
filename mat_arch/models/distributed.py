"""DistributedDataParallel whose results on CPUs do not depend on where a run was resumed."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


def distributed(net: nn.Module, device: torch.device, find_unused_parameters: bool) -> DistributedDataParallel:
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
