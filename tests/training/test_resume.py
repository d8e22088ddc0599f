import os
import random
import resource
import shutil
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.training.harness import Command, after_iteration, assert_same_weights, run, signal_group, write_options

WORKERS = "datasets:train:num_worker_per_gpu=2"


def die_in_save(count):
    """SIGKILL when half of the run's `count`th file is written."""
    real, calls = os.fsync, []

    def fsync(descriptor):
        calls.append(descriptor)
        if len(calls) == count:
            os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
            os.killpg(0, signal.SIGKILL)
        real(descriptor)

    os.fsync = fsync


def kill_point(seed):
    rng = random.Random(seed)
    if seed % 2:
        return partial(die_in_save, rng.randint(2, 16))
    return after_iteration(rng.randint(1, 8), partial(signal_group, signal.SIGKILL, rng.uniform(0, 0.03)))


def copy_of(whole, root):
    shutil.copytree(whole.root / "experiments", root / "experiments")
    return root / "experiments/run"


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("seed", range(int(os.environ.get("KILL_POINTS", 2))))
def test_resume_after_sigkill_gives_the_same_bits(tmp_path, train_file, whole, seed):
    killed = run(tmp_path, train_file, WORKERS, before=kill_point(seed + 5))
    assert killed.code == -signal.SIGKILL, killed.output
    saved = killed.states()
    resumed = run(tmp_path, train_file, "--auto_resume", WORKERS).succeeded()
    assert f"iter: {max(saved, default=0)}\n" in resumed.output
    for label in ("latest", "best"):
        assert_same_weights(resumed.checkpoint(label), whole.checkpoint(label))
    assert not list(tmp_path.glob("experiments/run/*/*.partial"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_a_signal_saves_first(tmp_path, train_file, whole, number):
    stopped = run(tmp_path, train_file, WORKERS, before=after_iteration(3, partial(signal_group, number, 0)))
    assert (stopped.code, stopped.states()) == (128 + number, [2, 3]), stopped.output
    assert "Traceback" not in stopped.output
    assert_same_weights(run(tmp_path, train_file, "--auto_resume").succeeded().checkpoint(), whole.checkpoint())


def test_muon_and_a_drawn_seed_resume_exactly(tmp_path, train_file):
    recipe = "train:optim_g:type=Muon", "train:scheduler={type: LinearDecayLR}", "train:init=interpolate"
    run(tmp_path, train_file, *recipe, "manual_seed=~", before=after_iteration(5, partial(signal_group, 15, 0)))
    seed = torch.load(tmp_path / "experiments/run/training_states/5.state")["seed"]
    resumed = run(tmp_path, train_file, "--auto_resume", *recipe, "manual_seed=~").succeeded()
    straight = run(tmp_path / "straight", train_file, *recipe, f"manual_seed={seed}").succeeded()
    assert_same_weights(resumed.checkpoint(), straight.checkpoint())


def test_damaged_checkpoints_fall_back_to_the_one_before(tmp_path, train_file, whole):
    folder = copy_of(whole, tmp_path)
    os.truncate(folder / "training_states/12.state", 1000)
    flipped = bytearray((folder / "models/net_g_10.pth").read_bytes())
    flipped[len(flipped) // 2 : len(flipped) // 2 + 200] = bytes(200)
    (folder / "models/net_g_10.pth").write_bytes(flipped)
    (folder / "models/net_g_latest.pth").unlink()
    resumed = run(tmp_path, train_file, "--auto_resume").succeeded()
    assert "12.state: cut off" in resumed.output and "iter: 8." in resumed.output
    assert_same_weights(resumed.checkpoint(), whole.checkpoint())

    for state in folder.glob("training_states/*"):
        os.truncate(state, 0)
    run(tmp_path, train_file, "--auto_resume").refused("no checkpoint", "12.state")


def test_a_named_state_branches_off_but_never_overwrites(tmp_path, train_file, whole):
    folder = copy_of(whole, tmp_path)
    before, state = contents(folder), f"path:resume_state={folder}/training_states/6.state"
    run(tmp_path, train_file, state).refused("overwrite", "--auto_resume")
    branch = run(tmp_path, train_file, state, "name=branch", "--auto_resume").succeeded()
    assert "iter: 6." in branch.output
    assert_same_weights(branch.checkpoint(name="branch"), whole.checkpoint())
    assert contents(folder) == before


def test_a_finished_run_can_go_on_with_a_new_schedule(tmp_path, train_file, whole):
    copy_of(whole, tmp_path)
    longer = "--auto_resume", "train:total_iter=14", "train:scheduler:milestones=[8, 13]"
    output = run(tmp_path, train_file, *longer, "train:effective_batch=3").succeeded().output
    assert "effective batch was 2" in output
    assert "iter: 13/14, lr: 1.000e-03" in output and "iter: 14/14, lr: 5.000e-04" in output
    run(tmp_path, train_file, *longer, "train:optim_g:type=SGD").refused("Adam", "SGD")
    run(tmp_path, train_file, *longer, "network_g:dilations=[[1, 1], [2, 2]]").refused("dilations", "as it was")


def test_a_state_in_basicsrs_own_form_resumes(tmp_path, train_file, whole):
    folder = copy_of(whole, tmp_path)
    state = torch.load(folder / "training_states/6.state")
    shutil.rmtree(folder / "training_states")
    (folder / "training_states").mkdir()
    plain = {key: state[key] for key in ("iter", "optimizers", "schedulers")} | {"epoch": 70}
    torch.save(plain, folder / "training_states/6.state")
    resumed = run(tmp_path, train_file, "--auto_resume").succeeded()
    assert resumed.states() == [6, 8, 10, 12]
    assert_same_weights(resumed.checkpoint(), whole.checkpoint())


def test_a_forks_run_with_dilations_of_its_own_resumes(tmp_path, train_file):
    network = {"type": "MAT", "num_feat": 30, "num_block": 1, "depth": 2, "num_head": 3, "dilations": [[1] * 3] * 2}
    settings = f"network_g={network}", "datasets:val=~", "datasets:train:batch_size_per_gpu=1", "--auto_resume"
    first = run(tmp_path, train_file, *settings, "train:total_iter=1").succeeded()
    torch.save({"params": dict(first.checkpoint(1)["params"])}, tmp_path / "experiments/run/models/net_g_1.pth")
    assert run(tmp_path, train_file, *settings, "train:total_iter=2").succeeded().states() == [1, 2]


def fill_disk(model):
    resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))


def spoil_weights(model):
    next(model.net_g.parameters()).data[0] = torch.nan


@pytest.mark.parametrize(
    ("iteration", "fault", "words"),
    [(5, fill_disk, "cannot save"), (5, spoil_weights, "loss is not finite"), (6, spoil_weights, "is not finite")],
)
def test_a_fault_stops_the_run_with_the_last_checkpoint_intact(tmp_path, train_file, whole, iteration, fault, words):
    stopped = run(tmp_path, train_file, WORKERS, "logger:print_freq=100", before=after_iteration(iteration, fault))
    assert stopped.refused(words).states() == [2, 4]
    assert set(os.listdir(tmp_path / "experiments/run/models")) == {"net_g_2.pth", "net_g_4.pth", "net_g_best.pth"}  # noqa: PTH208
    assert_same_weights(stopped.checkpoint(4), whole.checkpoint(4))


def spoil_images(folder, model):
    for path in folder.iterdir():
        os.truncate(path, 200)


def test_an_image_damaged_mid_run_is_named_and_the_run_saved(tmp_path):
    files = write_options(tmp_path)
    settings = WORKERS, "datasets:train:prefetch_mode=cpu", "logger:save_checkpoint_freq=100"
    spoil = after_iteration(1, partial(spoil_images, files / "train/gt"))
    stopped = run(tmp_path, files / "train.yml", *settings, before=spoil).refused("train/gt/", ".png")
    assert len(stopped.states()) == 1


def test_starting_again_keeps_the_old_run(tmp_path, train_file, whole):
    before = contents(copy_of(whole, tmp_path))
    own = "path:pretrain_network_g=experiments/run/models/net_g_latest.pth"
    run(tmp_path, train_file, own).refused("archive", "name")
    assert run(tmp_path, train_file, "train:total_iter=1").succeeded().states() == [1]
    (archived,) = tmp_path.glob("experiments/run_archived_*")
    assert contents(archived) == before


def hold(model):
    Path("holding").touch()
    while Path("holding").exists():
        time.sleep(0.05)


def test_a_run_that_is_going_on_is_left_alone(tmp_path, train_file):
    first = Command(tmp_path, train_file, "train:total_iter=2", before=after_iteration(1, hold))
    while not (tmp_path / "holding").exists():
        assert first.process.is_alive(), first.log.read_text()
        time.sleep(0.05)
    second = run(tmp_path, train_file)
    (tmp_path / "holding").unlink()
    second.refused("in use")
    assert first.wait().succeeded().states() == [2]
