import random

import numpy as np
import pytest
import torch

from mat_arch.data.paired_dataset import MATPairedDataset
from tests.data.pictures import entry, noise, save


@pytest.fixture
def dataset(tmp_path):
    """A flat image and a noisy one. HR repeats LR's pixels, so a patch shows whether it is aligned."""
    for name, lq in {"flat": np.full((20, 30, 3), 99, np.uint8), "noisy": noise(20, 30)}.items():
        save(tmp_path / f"lq/{name}.png", lq)
        save(tmp_path / f"gt/{name}.png", lq.repeat(3, 0).repeat(3, 1))
    return lambda **keys: MATPairedDataset(entry(tmp_path / "gt", tmp_path / "lq", scale=3, **keys))


def draw(dataset, seed):
    random.seed(seed)
    return dataset[0]


@pytest.mark.parametrize(("draws", "share"), [(1, 1), (2, 1 / 2), (4, 1 / 8)])
def test_a_flat_patch_is_taken_only_if_every_draw_is_flat(dataset, draws, share):
    pairs = dataset(detail_draws=draws)
    samples = [draw(pairs, seed) for seed in range(300)]
    flat = [bool(sample["lq"].std() < 1e-4) for sample in samples]
    assert np.mean(flat) == pytest.approx(share, abs=0.07)
    assert flat == [sample["gt_path"].endswith("flat.png") for sample in samples]


def test_patches_are_aligned_and_depend_on_the_seed_alone(dataset):
    pairs = dataset(detail_draws=8)
    samples = [draw(pairs, seed) for seed in range(10)]
    for seed, sample in reversed(list(enumerate(samples))):
        assert sample["gt"].shape == (3, 12, 12)
        assert torch.equal(sample["gt"], sample["lq"].repeat_interleave(3, 1).repeat_interleave(3, 2))
        assert torch.equal(sample["gt"], draw(dataset(detail_draws=8), seed)["gt"])


def test_edges_are_preferred_to_noise_of_the_same_contrast(tmp_path):
    stripes = np.tile(np.repeat(np.uint8([0, 255] * 2), 4)[:, None], (16, 1, 3))
    save(tmp_path / "edges.png", stripes)
    save(tmp_path / "noise.png", np.random.default_rng(0).permutation(stripes.reshape(-1, 3)).reshape(16, 16, 3))
    pairs = MATPairedDataset(entry(tmp_path, tmp_path, scale=1, gt_size=16, detail_draws=30))
    assert all(draw(pairs, seed)["gt_path"].endswith("edges.png") for seed in range(5))


def test_the_detailed_part_of_an_image_is_preferred(tmp_path):
    image = np.zeros((4, 40, 3), np.uint8)
    image[:, 30:] = noise(4, 10)
    save(tmp_path / "a.png", image)
    pairs = MATPairedDataset(entry(tmp_path, tmp_path, scale=1, gt_size=4, detail_draws=50))
    assert all(draw(pairs, seed)["lq"].any() for seed in range(20))
