"""What only GPUs reach, with stand-ins for the devices."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DataParallel

from mat_arch.data.sampler import BatchPlan, build_train_loader
from mat_arch.errors import InputError
from mat_arch.models.distributed import AutocastDataParallel
from mat_arch.runner.launch import init_distributed

TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
TORCHRUN |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}


@pytest.fixture
def launch(monkeypatch):
    """Launches with so many GPUs, and returns the device and the back end that were chosen."""

    def launch(gpus, env, **opt):
        chosen = []
        monkeypatch.setattr(os, "environ", env)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
        monkeypatch.setattr(dist, "init_process_group", chosen.append)
        for name in ("get_rank", "get_world_size", "destroy_process_group"):
            monkeypatch.setattr(dist, name, lambda: 1)
        with init_distributed({"num_gpu": "auto", "dist_params": {}} | opt, "none"):
            return chosen

    return launch


def test_a_process_takes_the_gpu_of_its_local_rank_or_the_one_that_it_is_shown(launch):
    assert launch(4, dict(TORCHRUN)) == [1, "nccl"]
    assert launch(1, TORCHRUN | {"CUDA_VISIBLE_DEVICES": "3"}) == [0, "nccl"]


@pytest.mark.parametrize("gpus", [1, 2])
def test_more_processes_than_gpus_are_refused_under_nccl(launch, gpus):
    with pytest.raises(InputError, match=f"--nproc_per_node {gpus}"):
        launch(gpus, dict(TORCHRUN))
    assert launch(gpus, dict(TORCHRUN), dist_params={"backend": "gloo"}) == [1 % gpus, "gloo"]


def test_compiling_several_gpus_in_one_process_is_refused(launch):
    with pytest.raises(InputError, match="torchrun"):
        launch(2, {}, train={"compile": True})
    assert launch(1, {}, train={"compile": True}) == []


def in_threads(_, replicas, inputs, kwargs):
    """Torch's `parallel_apply`, without its devices and streams."""
    enabled = torch.is_autocast_enabled("cpu")

    def work(replica, arguments):
        with torch.autocast("cpu", enabled=enabled):
            return replica(*arguments)

    with ThreadPoolExecutor() as pool:
        return list(pool.map(work, replicas, inputs))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_data_parallel_replicas_compute_in_the_callers_precision(monkeypatch, dtype):
    monkeypatch.setattr(DataParallel, "parallel_apply", in_threads)
    net = AutocastDataParallel(torch.nn.Identity())
    replicas = [torch.nn.Linear(2, width) for width in (1, 3)]
    with torch.autocast("cpu", None if dtype == torch.float32 else dtype, enabled=dtype != torch.float32):
        outputs = net.parallel_apply(replicas, [(torch.ones(2),)] * 2, [{}] * 2)
    assert [(len(output), output.dtype) for output in outputs] == [(1, dtype), (3, dtype)]


def test_workers_are_not_forked_from_a_process_that_uses_nccl(monkeypatch):
    def refuse_to_start(process):
        raise InterruptedError(process._start_method)

    monkeypatch.setattr("multiprocessing.process.BaseProcess.start", refuse_to_start)
    opt = {"dist": True, "num_gpu": 1, "datasets": {"train": {"num_worker_per_gpu": 1, "pin_memory": False}}}
    with pytest.raises(InterruptedError, match="spawn"):
        iter(build_train_loader([], BatchPlan(0, 1, 1, 0, 1), range(1, 2), opt))
