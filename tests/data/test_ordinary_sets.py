"""Data as people have it: deep, grey, small, oddly named or oddly sized."""

import os
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from mat_arch.data.degraded_dataset import MATDegradedDataset
from mat_arch.data.paired_dataset import MATPairedDataset
from mat_arch.data.preflight import check_datasets
from mat_arch.prepare import main
from mat_arch.utils.files import lock_output
from tests.data.pictures import entry, load, noise, save
from tests.tiny import ROOT


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("cls", [MATPairedDataset, MATDegradedDataset])
@pytest.mark.parametrize("job", ["train", "benchmark"])
def test_16_bit_images_keep_their_levels(job, cls):
    ramp = np.broadcast_to(1000 + 3 * np.arange(48, dtype=np.uint16)[:, None], (24, 48, 3))
    Path("hr").mkdir()
    cv2.imwrite("hr/a.tif", ramp)
    main([job, "hr", "Set", "--scale", "2"])
    gt, lq = sorted(Path("Set").iterdir())
    keys = {"dataroot_lq": None, "degradation": {"clean_prob": 1, "resize": {"bicubic": 1}}}
    sample = cls(entry(gt, lq, "val") | (keys if cls is MATDegradedDataset else {}))[0]
    np.testing.assert_allclose(sample["gt"].permute(1, 2, 0) * 65535, ramp, atol=0.01)
    np.testing.assert_allclose(sample["lq"][0, 0, 2:-2] * 65535, 1001.5 + 6 * np.arange(2, 22), atol=0.51)


def test_grey_keeps_its_full_range():
    save(Path("a.png"), np.uint8([[0, 100, 255]]))
    sample = MATPairedDataset(entry(".", ".", "val", scale=1, color="grey"))[0]
    torch.testing.assert_close(sample["gt"], torch.tensor([[[0, 100, 255]]]) / 255)


@pytest.mark.parametrize("lq_folder", ["lr", "hr"])
@pytest.mark.parametrize(
    ("high", "low"), [("_HR", "_LR"), ("-gt", "-lq"), ("_hr", "x2"), (" HR", " LR"), ("_HR", "_LR2"), ("_HR", "_LR_x2")]
)
def test_pairs_may_end_in_hr_and_lr(high, low, lq_folder):
    for value in 1, 2:
        save(Path(f"hr/{value}{high}.png"), np.full((12, 12), value, np.uint8))
        save(Path(f"{lq_folder}/{value}{low}.png"), np.full((6, 6), value, np.uint8))
    samples = list(MATPairedDataset(entry("hr", lq_folder)))
    assert [[round(255 * float(sample[side].mean())) for side in ("gt", "lq")] for sample in samples] == [
        [1, 1],
        [2, 2],
    ]


def test_lr_sizes_may_be_rounded_either_way():
    small = noise(7, 6)
    save(Path("hr/a.png"), noise(13, 13))
    save(Path("lr/a.png"), small)
    assert check_datasets({"datasets": {"train": entry("hr", "lr")}}) == []
    sample = MATPairedDataset(entry("hr", "lr", "val"))[0]
    assert sample["gt"].shape == (3, 12, 12)
    np.testing.assert_allclose(sample["lq"].permute(1, 2, 0) * 255, small[:6], atol=1e-3)


def test_small_and_unreadable_images_are_named_and_block_nothing(capsys):
    for name, side in {"large": 36, "small": 12, "icon": 5}.items():
        save(Path(f"hr/{name}.png"), noise(side, side))
    Image.fromarray(noise(36, 36)).save("hr/web.jfif", "JPEG")
    Path("hr/phone.DNG").touch()
    main(["train", "hr", "Set", "--scale", "2"])
    said = capsys.readouterr().err
    assert "icon.png" in said and "phone.DNG" in said
    pairs = entry(*sorted(Path("Set").iterdir()), gt_size=24)
    (note,) = check_datasets({"datasets": {"train": pairs}})
    assert "1, such as" in note and "small_" in note and len(MATPairedDataset(pairs)) == 2


@pytest.mark.parametrize("scale", ["2", "3"])
def test_a_benchmark_from_other_images_of_the_same_names_is_kept_and_reported(scale):
    save(Path("hr/a.png"), noise(24, 24))
    main(["benchmark", "hr", "Set", "--scale", "2"])
    save(Path("hr/a.png"), noise(24, 24, seed=1))
    with pytest.raises(SystemExit, match=r"GTmod2.a\.png is not from hr"):
        main(["benchmark", "hr", "Set", "--scale", scale])
    np.testing.assert_array_equal(load("Set/GTmod2/a.png"), noise(24, 24))
    assert sorted(path.name for path in Path("Set").iterdir()) == ["GTmod2", "LRbicx2"]


def test_a_set_is_unfinished_while_it_is_added_to_and_a_damaged_one_is_not_done(monkeypatch):
    save(Path("hr/a.png"), noise(24, 24))
    save(Path("more/b.png"), noise(24, 24))
    main(["train", "hr", "Set"])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("mat_arch.prepare.training_set._encode_crops", lambda *_: 1 / 0)
        main(["train", "hr", "more", "Set"])
    assert not list(Path("Set").glob("*/meta_info.txt"))
    with pytest.raises(SystemExit, match="made from other images"):
        main(["train", "more", "Set"])
    file = Path("Set/Set_train_HR_sub.lmdb/data.mdb")
    start = file.read_bytes().index(b"IDAT") + 50
    file.write_bytes(file.read_bytes()[:start] + bytes(9) + file.read_bytes()[start + 9 :])
    with pytest.raises(SystemExit, match="fails its checksum"):
        main(["train", "hr", "more", "Set"])


@pytest.mark.parametrize("job", ["train", "benchmark"])
def test_a_set_that_is_being_prepared_is_left_alone(job):
    save(Path("hr/a.png"), noise(24, 24))
    with lock_output(Path("Set"), ""):
        command = [sys.executable, "-m", "mat_arch.prepare", job, "hr", "./hr/../Set"]
        done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert done.returncode == 1 and "in use" in done.stderr
    assert [path.name for path in Path().iterdir()] == ["hr"]
