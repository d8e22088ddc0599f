"""Every file of options/ablation through `train` and `test`, all in one process and cut to one group of two blocks."""

import csv
import math
import sys
from functools import partial

import pytest
import torch

import mat_arch
from mat_arch.config.reading import read_options
from tests.tiny import ROOT
from tests.training.harness import run, write_pairs

FILES = sorted((ROOT / "options/ablation").glob("*.yml"))


def train_and_test_all(overrides):
    from mat_arch import test, train

    for file in FILES:
        weights = f"path:pretrain_network_g=experiments/{file.stem}/models/net_g_latest.pth"
        for command, more in ((train, []), (test, [weights])):
            sys.argv[1:] = ["-opt", str(file), "--force_yml", *overrides, *more]
            command.main()
    sys.exit(0)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("ablations")
    data = write_pairs(root / "data", 1, 2, side=64)
    overrides = [f"datasets:{name}:{key}={value}" for name in ("train", "val_1") for key, value in data.items()]
    overrides += [f"datasets:train:{key}" for key in ("io_backend:type=disk", "batch_size_per_gpu=1")]
    overrides += ["datasets:train:num_worker_per_gpu=0", "network_g:num_block=1", "network_g:depth=2", "num_gpu=0"]
    overrides += ["train:total_iter=3", "logger:use_tb_logger=false"]
    return run(root, FILES[0], command="train", before=partial(train_and_test_all, overrides)).succeeded()


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_it_trains_scores_and_loads_as_itself(runs, file):
    saved = runs.checkpoint(name=file.stem)
    net = mat_arch.load(runs.root / "experiments" / file.stem / "models/net_g_latest.pth")
    for name, _ in net.named_parameters():  # The EMA lags behind whatever moves.
        assert not torch.equal(saved["params"][name], saved["params_ema"][name]), f"{name} did not learn"
    section = read_options(file)["network_g"] | {"num_block": 1, "depth": 2}
    assert type(net).__name__ == section.pop("type")
    assert section.items() <= net.config.items()
    (row,) = csv.DictReader((runs.root / "results" / file.stem / "scores.csv").read_text().splitlines())
    assert math.isfinite(float(row["psnr"]))
