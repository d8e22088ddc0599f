"""The degraded dataset, against Pillow, SciPy and the statistics that its options ask for."""

import io
import random

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter
from skimage import data

from mat_arch.data.degraded_dataset import MATDegradedDataset
from mat_arch.data.paired_dataset import MATPairedDataset
from mat_arch.data.preflight import check_datasets
from mat_arch.errors import InputError
from mat_arch.prepare import main
from tests.data.pictures import entry, noise, save

PHOTO = data.astronaut()[100:196, 180:276]
NOTHING = {"resize": {"bicubic": 1}, "compression": {"none": 1}}
NOTHING |= {f"{name}_prob": 0 for name in ("rendered", "clean", "blur", "noise", "second_jpeg", "off_grid")}
JPEG = {"compression": {"jpeg": 1}, "jpeg_quality": [40, 40], "chroma_subsampling_prob": 1}


def degraded(root, phase="train", scale=2, **keys):
    return entry(root, None, phase, scale, type="MATDegradedDataset", dataroot_lq=None) | keys


def pixels(tensor):
    return (tensor * 255).round().byte().permute(1, 2, 0).numpy()


@pytest.fixture
def draw(tmp_path):
    """Return LR versions of a whole image, with no damage but what `keys` turn on."""

    def draw(image=PHOTO, scale=2, count=1, **keys):
        save(tmp_path / "a.png", image)
        whole = {"gt_size": len(image), "use_hflip": False, "use_rot": False}
        dataset = MATDegradedDataset(degraded(tmp_path, scale=scale, degradation=NOTHING | keys, **whole))
        random.seed(0)
        return np.squeeze([pixels(dataset[0]["lq"]) for _ in range(count)])

    return draw


def shrunk(image, scale=2, name="bicubic"):
    return np.asarray(Image.fromarray(image).resize((len(image) // scale,) * 2, Image.Resampling[name.upper()]))


def saved(image, codec, **settings):
    file = io.BytesIO()
    Image.fromarray(image).save(file, codec, **settings)
    return np.asarray(Image.open(file))


@pytest.mark.parametrize("scale", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("name", ["bicubic", "lanczos", "box", "nearest", "bilinear", "hamming"])
def test_filters_are_pillows_at_any_scale(draw, name, scale):
    np.testing.assert_array_equal(draw(scale=scale, resize={name: 1}), shrunk(PHOTO, scale, name))


def test_the_aliased_filter_averages_only_the_four_middle_pixels(draw):
    expected = PHOTO.reshape(24, 4, 24, 4, 3)[:, 1:3, :, 1:3].mean((1, 3))
    np.testing.assert_allclose(draw(scale=4, resize={"aliased": 1}), expected, atol=0.8)


def test_only_rendered_images_prefer_the_box_filter(draw):
    art = noise(12, 12).repeat(8, 0).repeat(8, 1)
    np.testing.assert_array_equal(draw(art, rendered_prob=1), art[::2, ::2])
    np.testing.assert_array_equal(draw(rendered_prob=1), shrunk(PHOTO))


def test_blur_is_measured_in_lr_pixels(draw):
    expected = shrunk(gaussian_filter(PHOTO.astype(float), (1.5, 1.5, 0), mode="mirror").round().astype(np.uint8), 3)
    np.testing.assert_allclose(draw(scale=3, blur_prob=1, blur_sigma=[0.5, 0.5]), expected, atol=2)


@pytest.mark.parametrize("coarse", [0, 1])
@pytest.mark.parametrize("grey", [0, 1])
def test_noise_has_the_strength_colour_and_grain_asked_for(draw, grey, coarse):
    keys = {"noise_prob": 1, "noise_sigma": [8, 8], "grey_noise_prob": grey, "coarse_noise_prob": coarse}
    added = draw(np.full((128, 128, 3), 100, np.uint8), 1, **keys) - 100.0
    assert (added.mean(), added.std()) == pytest.approx((0, 8), abs=0.4)
    assert (np.ptp(added, axis=2).max() == 0) == grey
    assert (np.corrcoef(added[1:].ravel(), added[:-1].ravel())[0, 1] > 0.3) == coarse


def test_compression_is_that_of_a_saved_file(draw):
    small = shrunk(PHOTO)
    once = saved(small, "jpeg", quality=40)
    np.testing.assert_array_equal(draw(**JPEG), once)
    np.testing.assert_array_equal(draw(**JPEG, second_jpeg_prob=1), saved(once, "jpeg", quality=40))
    full = JPEG | {"chroma_subsampling_prob": 0}
    np.testing.assert_array_equal(draw(**full), saved(small, "jpeg", quality=40, subsampling=0))
    np.testing.assert_array_equal(
        draw(compression={"webp": 1}, webp_quality=[60, 60]), saved(small, "webp", quality=60)
    )


def test_off_its_grid_a_jpegs_blocks_start_anywhere(draw):
    def block_starts(off_grid_prob):
        images = draw(scale=1, count=60, **JPEG | {"jpeg_quality": [5, 5]}, off_grid_prob=off_grid_prob)
        steps = np.abs(np.diff(images[:, :, :89].astype(int), axis=2)).sum((1, 3))
        return set(steps.reshape(60, -1, 8).sum(1).argmax(1) + 1)

    assert block_starts(0) == {8}
    assert block_starts(1) == set(range(1, 9))


def test_the_clean_share_is_only_resized(draw):
    images = draw(count=300, **JPEG, noise_prob=1, clean_prob=0.3)
    assert (images == shrunk(PHOTO)).all((1, 2, 3)).mean() == pytest.approx(0.3, abs=0.07)


def test_patches_from_an_lmdb_are_aligned_and_equal_those_from_a_folder(tmp_path):
    save(tmp_path / "hr/a.png", PHOTO)
    main(["train", str(tmp_path / "hr"), str(tmp_path / "Set")])
    samples = []
    for root in tmp_path / "hr", tmp_path / "Set/Set_train_HR_sub.lmdb":
        dataset = MATDegradedDataset(degraded(root, scale=3, gt_size=24, detail_draws=3, degradation=NOTHING))
        random.seed(1)
        samples.append([(sample["gt"], sample["lq"]) for sample in (dataset[0] for _ in range(8))])
    torch.testing.assert_close(*samples, rtol=0, atol=0)
    for gt, lq in samples[0]:
        np.testing.assert_array_equal(pixels(lq), shrunk(pixels(gt), 3))


def test_validation_damage_depends_on_the_name_alone(tmp_path):
    for name in "ab":
        save(tmp_path / f"{name}.png", PHOTO[:95, :93])
    dataset = MATDegradedDataset(degraded(tmp_path, "val", degradation={"clean_prob": 0}))
    first, again, other = dataset[0], dataset[0], dataset[1]
    assert first["gt"].shape == (3, 94, 92) and first["lq"].shape == (3, 47, 46)
    assert torch.equal(first["lq"], again["lq"]) and not torch.equal(first["lq"], other["lq"])


def test_given_lr_images_it_reads_those_pairs(tmp_path):
    save(tmp_path / "hr/a.png", PHOTO)
    save(tmp_path / "lr/a.png", noise(48, 48))
    samples = []
    for cls in MATDegradedDataset, MATPairedDataset:
        random.seed(0)
        samples.append(cls(entry(tmp_path / "hr", tmp_path / "lr"))[0]["lq"])
    assert torch.equal(*samples)


def test_images_too_small_for_a_patch_are_skipped_and_counted(tmp_path):
    save(tmp_path / "large.png", PHOTO)
    save(tmp_path / "small.png", PHOTO[:11])
    (note,) = check_datasets({"datasets": {"train": degraded(tmp_path)}})
    assert "1, such as" in note and "small.png" in note
    assert len(MATDegradedDataset(degraded(tmp_path))) == 1
    with pytest.raises(InputError, match="Lower gt_size"):
        MATDegradedDataset(degraded(tmp_path, gt_size=98))


@pytest.mark.parametrize(("images", "held_out"), [(4, 0), (5, 1), (11, 2), (30, 3)])
def test_no_crop_of_a_held_out_image_is_trained_on(tmp_path, images, held_out):
    for image in range(images):
        for crop in range(1, 11):
            save(tmp_path / f"{image}_s{crop:03}.png", np.full((12, 12), image, np.uint8))
    train, val = (
        MATDegradedDataset(degraded(tmp_path, phase, hold_out=3, degradation=NOTHING)) for phase in ("train", "val")
    )
    trained, scored = ({pixels(sample["gt"])[0, 0, 0] for sample in dataset} for dataset in (train, val))
    assert len(scored) == held_out and trained == set(range(images)) - scored
    assert len(train) == 10 * len(trained) and len(val) <= 8 * held_out
