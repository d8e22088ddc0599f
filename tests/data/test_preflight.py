import os
import shlex
import shutil

import pytest
from PIL import Image

from mat_arch.config.options import check_dataset
from mat_arch.data.preflight import check_datasets
from mat_arch.errors import InputError
from mat_arch.prepare import main
from tests.data.pictures import entry, noise, save


@pytest.fixture
def folders(tmp_path):
    for name in "abc":
        save(tmp_path / f"hr/{name}.png", noise(24, 36))
        save(tmp_path / f"lr/{name}.png", noise(12, 18))
    return tmp_path / "hr", tmp_path / "lr"


@pytest.fixture
def lmdbs(folders, tmp_path):
    main(["train", str(folders[0]), str(tmp_path / "Set"), "--scale", "2"])
    return tmp_path / "Set/Set_train_HR_sub.lmdb", tmp_path / "Set/Set_train_LR_bicubic_X2_sub.lmdb"


def check(*roots, **keys):
    dataset = entry(*roots, **keys)
    check_dataset(dataset["phase"], dataset | {"batch_size_per_gpu": 1}, dataset["scale"])
    return check_datasets({"datasets": {dataset["phase"]: dataset}})


def benchmark(out):
    return entry(out / "GTmod2", out / "LRbicx2", "val", name=out.name)


def test_the_commands_that_it_suggests_make_the_missing_data(folders, tmp_path):
    out = tmp_path / "my data/DIV2K"
    train = entry(out / "DIV2K_train_HR_sub.lmdb", out / "DIV2K_train_LR_bicubic_X2_sub.lmdb")
    opt = {"datasets": {"train": train, "val_1": benchmark(tmp_path / "Set5")}}
    with pytest.raises(InputError) as error:
        check_datasets(opt)
    commands = [shlex.split(line) for line in str(error.value).splitlines() if "python -m mat_arch.prepare" in line]
    assert len(commands) == 2
    for command in commands:
        main([str(folders[0]) if word == "HR_DIR" else word for word in command[3:]])
    assert check_datasets(opt) == []


def test_absent_benchmarks_are_skipped_by_name_while_one_is_present(folders, tmp_path):
    other = {"type": "SingleImageDataset", "dataroot_lq": "elsewhere"}
    opt = {"datasets": {"val_1": benchmark(tmp_path / "Manga109"), "val_2": entry(*folders, "val"), "val_3": other}}
    (line,) = check_datasets(opt)
    assert line.startswith("Skipping Manga109")
    assert list(opt["datasets"]) == ["val_2", "val_3"]


def test_half_a_benchmark_is_not_skipped(folders, tmp_path):
    shutil.copytree(folders[0], tmp_path / "Set5/GTmod2")
    with pytest.raises(InputError, match="LRbicx2 does not exist"):
        check_datasets({"datasets": {"val_1": benchmark(tmp_path / "Set5"), "val_2": entry(*folders, "val")}})


@pytest.mark.parametrize("kind", ["folders", "lmdbs"])
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"scale": 3}, r"\(36 × 24\) is not 3 times the size of .*\(18 × 12\)"),
        ({"scale": 1, "phase": "val"}, "is not 1 times the size"),
        ({"gt_size": 26}, r"a\w*\.png \(36 × 24\) is smaller than gt_size, 26"),
        ({"gt_size": 13}, "gt_size is 13. Make it a multiple of the scale"),
        ({"gt_size": None}, "has no `gt_size`"),
        ({"filename_tmpl": "x2"}, "filename_tmpl needs"),
    ],
)
def test_options_that_contradict_the_images_are_refused(kind, keys, message, request):
    with pytest.raises(InputError, match=message):
        check(*request.getfixturevalue(kind), **keys)


@pytest.mark.parametrize(("side", "message"), [(0, r"b\.png has no HR image"), (1, r"b\.png has no ×2 LR image")])
def test_an_image_without_a_partner_is_named(folders, side, message):
    (folders[side] / "b.png").unlink()
    with pytest.raises(InputError, match=message):
        check(*folders)


def test_ambiguous_pairs_are_refused(folders):
    other = save(folders[0] / "deep/a.png", noise(24, 36))
    with pytest.raises(InputError, match="could belong to"):
        check(*folders)
    other.rename(folders[0] / "a.bmp")
    with pytest.raises(InputError, match="differ only in their suffix"):
        check(*folders)


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "bmp", "tif"])
@pytest.mark.parametrize("share", [0, 0.02, 0.8])
def test_a_truncated_image_is_named(folders, suffix, share):
    (folders[0] / "b.png").unlink()
    file = save(folders[0] / f"b.{suffix}", noise(24, 36))
    assert check(*folders) == []
    os.truncate(file, int(file.stat().st_size * share))
    with pytest.raises(InputError, match=rf"b\.{suffix} is damaged"):
        check(*folders)


def test_a_header_that_misleads_is_no_reason_to_refuse(folders):
    (folders[0] / "b.png").unlink()
    turned = Image.Exif()
    turned[0x0112] = 6
    save(folders[0] / "b.jpg", noise(36, 24), exif=turned)
    with (folders[0] / "c.png").open("ab") as file:
        file.write(b"a trailer")
    assert check(*folders) == []


def test_a_valid_training_set_is_not_decoded(folders, lmdbs, monkeypatch):
    monkeypatch.delattr("mat_arch.images.reading.decode")
    assert check(*folders) == check(*lmdbs) == []


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: os.truncate(root / "data.mdb", (root / "data.mdb").stat().st_size // 2), "cut short"),
        (lambda root: (root / "data.mdb").write_bytes(b"x" * 50_000), "is damaged"),
        (lambda root: (root / "meta_info.txt").write_text("z.png (24,36,3) 1"), "lists z, which it does not hold"),
        (lambda root: (root / "meta_info.txt").write_text("z.p"), "has the line 'z.p'"),
        (lambda root: (root / "meta_info.txt").unlink(), "is unfinished.*\n.*prepare train HR_DIR"),
    ],
)
def test_a_damaged_lmdb_is_refused(lmdbs, damage, message):
    damage(lmdbs[0])
    with pytest.raises(InputError, match=message):
        check(*lmdbs)
