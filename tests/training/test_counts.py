import json
import multiprocessing
import re
from collections import Counter
from pathlib import Path

import pytest
import torch

from mat_arch.data.sampler import BatchPlan
from mat_arch.errors import InputError
from tests.training.harness import after_iteration, assert_same_weights, run


def rates(output):
    return [float(rate) for rate in re.findall(r"iter: \S+ lr: ([\d.e-]+)", output)]


def test_warm_up_reaches_the_base_rate_and_milestones_fire(whole):
    assert rates(whole.output) == [0.0005, 0.001, 0.0015] + [0.002] * 5 + [0.001] * 4


def record_batch(model):
    with Path("batches.jsonl").open("a") as file:
        print(json.dumps([hash(tuple(image.flatten().tolist())) for image in model.lq]), file=file)


def test_a_batch_larger_than_the_dataset_trains_every_iteration_on_fresh_crops(tmp_path, train_file):
    settings = "datasets:train:batch_size_per_gpu=7", "train:total_iter=5", "datasets:train:num_worker_per_gpu=1"
    done = run(tmp_path, train_file, *settings, before=after_iteration(None, record_batch)).succeeded()
    batches = [json.loads(line) for line in (tmp_path / "batches.jsonl").read_text().splitlines()]
    assert [len(batch) for batch in batches] == [7] * 5
    assert len({crop for batch in batches for crop in batch}) > 30  # Of 35, from 5 images in 7 epochs.
    state = torch.load(tmp_path / "experiments/run/training_states/5.state")
    assert {int(moments["step"]) for moments in state["optimizers"][0]["state"].values()} == {5}
    assert done.states() == [2, 4, 5]


def spawn_workers():
    multiprocessing.set_start_method("spawn", force=True)


def test_the_seed_alone_decides_the_weights(tmp_path, train_file, whole):
    short = "train:total_iter=2"
    spawned = run(tmp_path / "a", train_file, short, "datasets:train:num_worker_per_gpu=1", before=spawn_workers)
    assert_same_weights(spawned.succeeded().checkpoint(), whole.checkpoint(2))
    other = run(tmp_path / "b", train_file, short, "manual_seed=4").succeeded().checkpoint()["params"]
    assert not torch.equal(other["fea_conv.weight"], whole.checkpoint(2)["params"]["fea_conv.weight"])


@pytest.mark.parametrize(
    ("gpus", "processes", "effective", "batch"), [(4, 1, None, 32), (1, 3, None, 24), (1, 3, 64, 64)]
)
def test_devices_share_each_iteration_without_gaps(gpus, processes, effective, batch):
    opt = {"manual_seed": 0, "num_gpu": gpus, "world_size": processes, "datasets": {"train": {"batch_size_per_gpu": 8}}}
    opt["train"] = {"effective_batch": effective} if effective else {}
    plans = [BatchPlan.from_options(opt | {"rank": rank}) for rank in range(processes)]
    seen = Counter(position for plan in plans for iteration in (1, 2, 3) for position in plan.positions(iteration))
    assert seen == Counter(range(3 * batch))
    with pytest.raises(InputError, match="effective_batch"):
        BatchPlan.from_options(opt | {"rank": 0, "world_size": 3, "train": {"effective_batch": 2}})
