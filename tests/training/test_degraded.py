"""Training on degraded images, and fine-tuning with held-out ones."""

import re
import signal
from functools import partial

import numpy as np
import pytest

from mat_arch.errors import InputError
from tests.training.harness import after_iteration, assert_same_weights, run, signal_group
from tests.training.test_options import check

DEGRADED = "datasets:train:type=MATDegradedDataset", "datasets:train:dataroot_lq=~"


def test_a_run_resumes_exactly_with_another_number_of_workers(tmp_path, train_file, whole):
    stop = after_iteration(5, partial(signal_group, signal.SIGTERM, 0))
    run(tmp_path, train_file, *DEGRADED, "datasets:train:num_worker_per_gpu=2", before=stop)
    resumed = run(tmp_path, train_file, *DEGRADED, "--auto_resume").succeeded()
    assert "iter: 5." in resumed.output
    assert_same_weights(resumed.checkpoint(), run(tmp_path / "straight", train_file, *DEGRADED).checkpoint())
    with pytest.raises(AssertionError):
        assert_same_weights(resumed.checkpoint(), whole.checkpoint())


def scores(result):
    return [float(re.search(rf"^{row} +1 +(\S+)", result.output, re.M)[1]) for row in ("Before", "After")]


@pytest.mark.parametrize("data", [DEGRADED, ()], ids=["degraded", "pairs"])
def test_fine_tuning_ends_with_the_held_out_score_before_and_after(tmp_path, train_file, weights, data):
    settings = *data, f"path:pretrain_network_g={weights}", "datasets:train:hold_out=4", "datasets:val=~"
    settings += ("train:ema_decay=0", "--auto_resume")
    still = run(tmp_path / "still", train_file, *settings, "train:optim_g:lr=1e-30", "train:total_iter=1").succeeded()
    unchanged = float(re.search(r"# psnr: (\S+)", still.output)[1])
    assert "on 4 images" in still.output
    run(tmp_path, train_file, *settings, "train:total_iter=3").succeeded()
    resumed = run(tmp_path, train_file, *settings).succeeded()
    last = float(re.findall(r"# psnr: (\S+)", resumed.output)[-1])
    np.testing.assert_allclose(scores(resumed), [unchanged, last], atol=1e-4)
    assert last > unchanged


def test_weights_that_fit_only_in_part_get_a_score_after_but_none_before(tmp_path, train_file, weights):
    settings = f"path:pretrain_network_g={weights}", "path:strict_load_g=false", "network_g:depth=3"
    output = run(tmp_path, train_file, *settings, "datasets:train:hold_out=1", "train:total_iter=1").succeeded().output
    assert "\nAfter" in output and "\nBefore" not in output


def test_with_too_few_images_it_trains_on_all_and_says_so(tmp_path, files, train_file):
    settings = f"datasets:train:dataroot_gt={files}/val/gt", "datasets:train:hold_out=4", "train:total_iter=1"
    output = run(tmp_path, train_file, *DEGRADED, *settings).succeeded().output
    assert "training on all" in output and "on 3 images" in output and "Before" not in output


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("noise_prop=0.5", "Did you mean datasets.train.degradation.noise_prob"),
        ("clean_prob=30", "clean_prob is 30.*from 0 to 1"),
        ("jpeg_quality=[95, 30]", r"jpeg_quality is .* \[low, high\]"),
        ("webp_quality=[0, 101]", "webp_quality is .* 1 to 100"),
        ("blur_sigma=1", "blur_sigma is 1"),
        ("resize={cubic: 1}", "bicubic"),
        ("compression={jpeg: 0}", "not all 0"),
    ],
)
def test_a_wrong_degradation_key_is_refused(train_file, setting, message):
    with pytest.raises(InputError, match=message):
        check(train_file, *DEGRADED, f"datasets:train:degradation:{setting}")
