"""`train` and `test` read folders of HEIC and AVIF as they read PNGs with the same pixels."""

import shutil

import numpy as np
import torch
from PIL import Image

from tests.training.harness import run
from tests.upscaling.test_heif import write


def train_and_test(folder, root):
    """Return the weights and the table of scores from the option files in `folder`."""
    trained = run(root, folder / "train.yml", "network_g:backend=torch", "train:total_iter=4").succeeded()
    weights = "path:pretrain_network_g=experiments/run/models/net_g_latest.pth"
    run(root, folder / "test.yml", "network_g:backend=torch", weights).succeeded()
    rows = (root / "results/run/scores.csv").read_text().splitlines()
    return trained.checkpoint()["params"], [row.split(",")[-2:] for row in rows]


def test_training_and_testing_give_the_same_as_on_pngs(files, tmp_path):
    for folder in "train", "val":
        shutil.copytree(files / folder, tmp_path / folder)
    for index, path in enumerate(sorted(tmp_path.rglob("*.png"))):
        write(path.with_suffix((".heic", ".avif")[index % 2]), np.asarray(Image.open(path)))
        path.unlink()
    for name in "train.yml", "test.yml":
        (tmp_path / name).write_text((files / name).read_text().replace(str(files), str(tmp_path)))
    (expected, expected_scores), (weights, scores) = (
        train_and_test(folder, tmp_path / name) for name, folder in (("png", files), ("heif", tmp_path))
    )
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert len(scores) > 3 and scores == expected_scores
