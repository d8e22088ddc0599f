import csv
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from skimage import color, data, metrics

from mat_arch.quickstart.steps import PHOTOS
from tests.tiny import ROOT


def test_the_photographs_are_not_used_twice():
    assert not set(PHOTOS["train"]) & set(PHOTOS["test"])


def test_a_short_quickstart_prints_true_scores_and_saves_the_picture(tmp_path):
    command = [sys.executable, "-m", "mat_arch.quickstart", "--iterations", "2"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    (row,) = (line.split() for line in result.stdout.splitlines() if line.startswith("coffee"))

    with (tmp_path / "results/quickstart/scores.csv").open() as file:
        (scored,) = (line for line in csv.DictReader(file) if line["image"].startswith("coffee"))
    assert float(row[4]) == pytest.approx(float(scored["psnr"]), abs=0.006)

    original = data.coffee()
    small = Image.fromarray(original).resize((300, 200), Image.Resampling.BICUBIC)
    bicubic = np.asarray(small.resize((600, 400), Image.Resampling.BICUBIC))
    lumas = (color.rgb2ycbcr(image)[2:-2, 2:-2, 0] for image in (original, bicubic))
    # Pillow rounds between its two passes.
    assert float(row[1]) == pytest.approx(metrics.peak_signal_noise_ratio(*lumas, data_range=255), abs=0.02)

    with Image.open(tmp_path / "results/quickstart/comparison.png") as picture:
        assert np.asarray(picture).std() > 20
