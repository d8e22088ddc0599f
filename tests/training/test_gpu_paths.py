"""What only GPUs reach, with stand-ins for the devices."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import attrgetter
from unittest.mock import create_autospec

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DataParallel

from mat_arch.data.sampler import BatchPlan, build_train_loader
from mat_arch.errors import InputError
from mat_arch.models.cuda_graph import GraphedFunction
from mat_arch.models.distributed import AutocastDataParallel
from mat_arch.runner.launch import init_distributed
from mat_arch.utils import devices

TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
TORCHRUN |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}


@pytest.fixture
def launch(monkeypatch):
    """Launches with so many GPUs, and returns the device and the back end that were chosen."""

    def launch(gpus, env, failure=None, notes=None, **opt):
        chosen = []
        devices._best_device.cache_clear()
        monkeypatch.setattr(devices, "_try_device", lambda name: failure)
        monkeypatch.setattr(os, "environ", env)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
        monkeypatch.setattr(dist, "init_process_group", chosen.append)
        for name in ("get_rank", "get_world_size", "destroy_process_group"):
            monkeypatch.setattr(dist, name, lambda: 1)
        opt = {"num_gpu": "auto", "dist_params": {}, "is_train": True} | opt
        with init_distributed(opt, "none", [] if notes is None else notes):
            return chosen or opt["num_gpu"]

    yield launch
    devices._best_device.cache_clear()


def test_without_a_launcher_auto_is_one_gpu_and_the_log_says_how_to_use_all(launch, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "-opt", "my file.yml"])
    notes = []
    assert [launch(4, {}, notes=notes), launch(4, {}, notes=notes, num_gpu=2), launch(1, {}, notes=notes)] == [1, 2, 1]
    assert [note.split(": ")[1] for note in notes] == [
        "torchrun --nproc_per_node 4 -m mat_arch.train -opt 'my file.yml'"
    ]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a GPU that is counted but does not work")
def test_a_gpu_that_does_not_work_gives_the_cpu_and_the_reason(launch, monkeypatch, capsys):
    try_device = devices._try_device
    assert launch(2, {}, failure="the driver is too old") == 0
    assert "the driver is too old" in capsys.readouterr().err
    monkeypatch.setattr(devices, "_try_device", try_device)
    devices._best_device.cache_clear()
    assert devices.choose_device() == torch.device("cpu")
    assert "Using the CPU, because cuda:0 does not work" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["cuda:99", "gpu", "meta", ""])
def test_a_named_device_that_does_not_work_is_refused(name):
    with pytest.raises(InputError, match=f"--device {name} does not work"):
        devices.choose_device(name)


@pytest.mark.parametrize("owner", ["backends", "backends.cuda.matmul", "backends.cudnn.conv"])
@pytest.mark.parametrize("value", ["tf32", "ieee"])
def test_fp32_turns_tf32_off_and_restores_the_callers_setting(request, owner, value):
    def precisions():
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision

    owner = attrgetter(owner)(torch)
    request.addfinalizer(partial(setattr, owner, "fp32_precision", owner.fp32_precision))
    owner.fp32_precision = value
    before = precisions()
    with devices.cuda_math("fp32"):
        assert precisions() == ("ieee", "ieee")
        with devices.cuda_math("bf16"):
            assert precisions() == ("tf32", "tf32")
    assert precisions() == before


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
        launch(2, {}, num_gpu=2, train={"compile": True})
    assert launch(2, {}, train={"compile": True}) == 1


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


def test_a_graph_is_recorded_once_for_each_shape_and_replayed_on_the_new_input(monkeypatch):
    for name in ("Stream", "CUDAGraph", "synchronize", "stream", "graph"):
        monkeypatch.setattr(torch.cuda, name, create_autospec(getattr(torch.cuda, name)))
    calls = []

    def double(x):
        calls.append((x, 2 * x))
        return calls[-1][1]

    # As a real graph does, this repeats the last call's arithmetic on that call's tensors.
    torch.cuda.CUDAGraph.return_value.replay.side_effect = lambda: torch.mul(calls[-1][0], 2, out=calls[-1][1])
    graphed = GraphedFunction(double)
    for length in (2, 3):
        assert [graphed(torch.full((length,), float(i))).tolist() for i in range(7)] == [
            [2 * i] * length for i in range(7)
        ]
    assert (len(calls), torch.cuda.graph.call_count) == (8, 2)


@pytest.mark.parametrize("before", ["highest", "high", "medium"])
def test_the_older_matmul_setting_can_be_read_inside_and_is_restored(request, before):
    request.addfinalizer(partial(torch.set_float32_matmul_precision, "highest"))
    torch.set_float32_matmul_precision(before)
    for precision, inside in ("fp32", "highest"), ("tf32", "high"):
        with devices.cuda_math(precision):
            assert torch.get_float32_matmul_precision() == inside
        assert torch.get_float32_matmul_precision() == before


def test_a_rank_whose_gpu_fails_stops_instead_of_joining_on_the_cpu(launch, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(InputError, match="others would wait"):
        launch(4, dict(TORCHRUN), failure="out of memory")


def test_under_a_launcher_cuda_means_the_process_own_gpu(launch):
    launch(4, dict(TORCHRUN))
    assert devices.choose_device("cuda") == torch.device("cuda:1")
