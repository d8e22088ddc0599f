import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from mat_arch.data.paired_dataset import MATPairedDataset
from mat_arch.errors import InputError
from mat_arch.prepare import main
from tests.data.pictures import entry, noise, save


@pytest.fixture
def roots(tmp_path):
    save(tmp_path / "hr/a.png", noise(37, 50))
    save(tmp_path / "hr/b.png", noise(48, 24)[..., 0])
    for job in "train", "benchmark":
        main([job, str(tmp_path / "hr"), str(tmp_path / "Set")])
    out = tmp_path / "Set"
    return {
        "disk": (out / "GTmod3", out / "LRbicx3"),
        "lmdb": (out / "Set_train_HR_sub.lmdb", out / "Set_train_LR_bicubic_X3_sub.lmdb"),
    }


def samples(dataset):
    """Several draws of each pair, by name, because BasicSR's order is the file system's."""
    drawn = {}
    for seed in range(8):
        for index in range(len(dataset)):
            random.seed(seed)
            sample = dataset[index]
            drawn[seed, Path(sample["lq_path"]).stem] = sample["lq"], sample["gt"]
    return drawn


@pytest.mark.parametrize("backend", ["disk", "lmdb"])
@pytest.mark.parametrize(
    "keys", [{}, {"phase": "val"}, {"use_rot": False}, {"color": "y"}, {"mean": [0.1, 0.2, 0.3], "std": [1, 2, 3]}]
)
def test_samples_equal_basicsrs(roots, backend, keys):
    from basicsr.data.paired_image_dataset import PairedImageDataset

    expected = samples(PairedImageDataset(entry(*roots[backend], scale=3, **keys)))
    actual = samples(MATPairedDataset(entry(*roots[backend], scale=3, **keys)))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("phase", ["train", "val"])
def test_a_set_works_as_downloaded(tmp_path, phase):
    pairs = {"0001.PNG": "0001x2.png", "0002.bmp": "0002X2.PNG", "sub/v1.2 猫.png": "sub/v1.2 猫.tif"}
    for value, (gt, lq) in enumerate(pairs.items()):
        save(tmp_path / "hr" / gt, np.full((13, 12), value, np.uint8))
        save(tmp_path / "lr" / lq, np.full((6, 6, 3), value, np.uint8))
    for litter in "hr/Thumbs.db", "lr/.DS_Store", "hr/._0001.PNG":
        (tmp_path / litter).write_text("litter")
    dataset = MATPairedDataset(entry(tmp_path / "hr", tmp_path / "lr", phase))
    assert len(dataset) == 3
    for value in range(3):
        torch.testing.assert_close(dataset[value]["gt"], torch.full((3, 12, 12), value / 255))
        torch.testing.assert_close(dataset[value]["lq"], torch.full((3, 6, 6), value / 255))


def test_a_list_chooses_images_and_a_template_finds_their_partners(tmp_path):
    for name in "a", "b c", "d":
        save(tmp_path / f"hr/{name}.png", noise(12, 12))
        save(tmp_path / f"lr/small_{name}.png", noise(6, 6))
    listing = tmp_path / "list.txt"
    listing.write_bytes(b"\xef\xbb\xbfb c.png (12,12,3)\r\n\r\nd.png\r\n")
    opt = entry(tmp_path / "hr", tmp_path / "lr", meta_info_file=str(listing), filename_tmpl="small_{}")
    assert [Path(sample["lq_path"]).stem for sample in MATPairedDataset(opt)] == ["small_b c", "small_d"]
    listing.write_text("e.png")
    with pytest.raises(InputError, match="lists e, which is not in"):
        MATPairedDataset(opt)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_one_lmdb_serves_two_datasets_forked_workers_and_pickled_copies(roots, tmp_path):
    (tmp_path / "link.lmdb").symlink_to(roots["lmdb"][0])
    first = MATPairedDataset(entry(*roots["lmdb"], "val", scale=3))
    second = MATPairedDataset(entry(tmp_path / "link.lmdb", roots["lmdb"][1], "val", scale=3))
    expected = [sample["gt"] for sample in first]
    for reader in DataLoader(second, batch_size=None, num_workers=1), pickle.loads(pickle.dumps(second)):
        torch.testing.assert_close([sample["gt"] for sample in reader], expected)


def test_an_image_damaged_in_its_middle_is_named_when_read(roots):
    file = roots["disk"][0] / "a.png"
    content = file.read_bytes()
    file.write_bytes(content[:500] + bytes(100) + content[600:])
    with pytest.raises(InputError, match=r"GTmod3.a\.png is damaged"):
        MATPairedDataset(entry(*roots["disk"], scale=3))[0]
