"""Accumulation, and several processes on this machine's loopback."""

import atexit
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

from tests.tiny import ROOT
from tests.training.harness import (
    PATIENCE,
    Command,
    Result,
    after_iteration,
    assert_same_weights,
    free_port,
    run,
    run_ranks,
    signal_group,
)

# With SGD a wrongly weighted gradient shows in the weights. Adam would scale the error away.
SGD = "train:optim_g={type: SGD, lr: 0.1}", "train:total_iter=4", "train:warmup_iter=-1"


def keep_own_weights(model):
    torch.save(model.net_g.state_dict(), f"rank{model.opt['rank']}.pt")


@pytest.fixture(scope="module")
def large(train_file, tmp_path_factory):
    return run(tmp_path_factory.mktemp("large"), train_file, *SGD, "datasets:train:batch_size_per_gpu=5").succeeded()


def test_accumulation_matches_the_large_batch(tmp_path, train_file, large):
    accumulated = run(tmp_path, train_file, *SGD, "train:effective_batch=5").succeeded()
    assert "Effective batch: 5 (devices: 1 CPU, accumulated passes: 3" in accumulated.output
    assert_same_weights(accumulated.checkpoint(), large.checkpoint(), atol=1e-6)
    with pytest.raises(AssertionError):
        assert_same_weights(accumulated.checkpoint(2), large.checkpoint(), atol=1e-3)


def test_ranks_with_uneven_shares_match_the_large_batch(tmp_path, train_file, large):
    keep = after_iteration(4, keep_own_weights)
    first, second = run_ranks(tmp_path, train_file, *SGD, "train:effective_batch=5", before=(keep, keep))
    second.succeeded()
    assert_same_weights(first.succeeded().checkpoint(), large.checkpoint(), atol=1e-6)
    torch.testing.assert_close(torch.load(tmp_path / "rank0.pt"), torch.load(tmp_path / "rank1.pt"), rtol=0, atol=0)
    assert [path.name for path in tmp_path.glob("experiments/run*")] == ["run"]


def test_a_signal_to_one_rank_saves_and_stops_all(tmp_path, train_file):
    plain = None, None, None  # With three, the order in which gradients are summed shows in the last bit.
    muon = "train:optim_g:type=Muon", "train:total_iter=5"
    stop = after_iteration(3, partial(signal_group, signal.SIGTERM, 0))
    stopped = run_ranks(tmp_path, train_file, *muon, before=(None, stop, None))
    assert [each.code for each in stopped] == [143] * 3, stopped
    assert stopped[0].states() == [2, 3]
    resumed = run_ranks(tmp_path, train_file, *muon, "--auto_resume", "--launcher=pytorch", before=plain)[0].succeeded()
    straight = run_ranks(tmp_path / "straight", train_file, *muon, before=plain)[0].succeeded()
    assert_same_weights(resumed.checkpoint(), straight.checkpoint())


def stop_and_save_slowly(model):
    save = model.save_training_state
    model.save_training_state = lambda *arguments: (time.sleep(1), save(*arguments))
    signal_group(signal.SIGTERM, 0)


def note_states_at_exit():
    end = sys.exit
    sys.exit = lambda code: (print("states:", Result(0, "", Path()).states(), flush=True), end(code))


def test_no_rank_ends_before_the_save(tmp_path, train_file):
    _, second = run_ranks(tmp_path, train_file, before=(after_iteration(1, stop_and_save_slowly), note_states_at_exit))
    assert "states: [1]" in second.output


def test_ranks_share_a_test_and_give_the_same_scores(tmp_path, files, weights):
    arguments = files / "test.yml", f"path:pretrain_network_g={weights}"
    assert all(each.succeeded() for each in run_ranks(tmp_path / "two", *arguments))
    run(tmp_path / "one", *arguments).succeeded()
    one, two = ((tmp_path / name / "results/run/scores.csv").read_text() for name in ("one", "two"))
    assert one == two


def test_slurm_finds_its_first_node_through_scontrol(tmp_path, train_file, large):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text('#!/bin/sh\n[ "$*" = "show hostname node[1-2]" ] && printf "127.0.0.1\\n127.0.0.1\\n"\n')
    scontrol.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_NTASKS": "2", "SLURM_NODELIST": "node[1-2]"}
    arguments = *SGD, "train:effective_batch=5", "--launcher=slurm", f"dist_params:port={free_port()}"
    tasks = [Command(tmp_path, train_file, *arguments, env=env | {"SLURM_PROCID": rank}) for rank in "01"]
    first, _ = (task.wait().succeeded() for task in tasks)
    assert "devices: 2 CPU" in first.output
    assert_same_weights(first.checkpoint(), large.checkpoint(), atol=1e-6)


@pytest.mark.parametrize(("launcher", "fix"), [("pytorch", "torchrun"), ("slurm", "srun")])
def test_a_launcher_that_is_not_there_is_named(tmp_path, train_file, launcher, fix):
    run(tmp_path, train_file, f"--launcher={launcher}").refused(fix)


def kill_tree(launcher):
    if launcher.poll() is None:
        for process in [*psutil.Process(launcher.pid).children(recursive=True), launcher]:
            process.kill()
        launcher.wait()


def two_nodes(root, file, total):
    port, launchers = free_port(), []
    for node in "01":
        command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node_rank={node}"]
        command += ["--master_addr=127.0.0.1", f"--master_port={port}", "-m", "mat_arch.train", "-opt", str(file)]
        command += ["--auto_resume", "--force_yml", f"train:total_iter={total}", "datasets:train:num_worker_per_gpu=1"]
        env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
        with Path(root, "nodes.txt").open("a") as log:
            launchers.append(subprocess.Popen(command, cwd=root, env=env, stdout=log, stderr=log))
        atexit.register(kill_tree, launchers[-1])
    return launchers


def test_two_torchrun_nodes_survive_a_kill(tmp_path, train_file):
    log, result = tmp_path / "nodes.txt", Result(0, "", tmp_path)
    first, second = two_nodes(tmp_path, train_file, 100_000)
    while len(result.states()) < 2:
        assert first.poll() is second.poll() is None, log.read_text()
        time.sleep(0.02)
    kill_tree(second)
    assert first.wait(PATIENCE) != 0
    saved = max(result.states())
    assert [node.wait(PATIENCE) for node in two_nodes(tmp_path, train_file, saved + 3)] == [0, 0], log.read_text()
    assert f"iter: {saved}." in log.read_text()
    straight = run_ranks(tmp_path / "straight", train_file, f"train:total_iter={saved + 3}")[0].succeeded()
    assert_same_weights(result.checkpoint(), straight.checkpoint())
