from fractions import Fraction

import numpy as np
import pytest

from mat_arch.images.resize import downscale
from mat_arch.prepare import main
from tests.data.pictures import load, noise
from tests.tiny import SHARED


def shrink_rows_exactly(image, scale):
    """Downscale the height by the definition of bicubic, in exact fractions, one output row at a time."""

    def cubic(x):
        if x <= 1:
            return Fraction(3, 2) * x**3 - Fraction(5, 2) * x**2 + 1
        return -Fraction(1, 2) * x**3 + Fraction(5, 2) * x**2 - 4 * x + 2 if x < 2 else 0

    mirrored = [*image, *image[::-1]]
    rows = []
    for row in range(len(image) // scale):
        centre = row * scale + Fraction(scale - 1, 2)
        near = range((row - 3) * scale, (row + 4) * scale)
        total = sum(cubic(abs(i - centre) / scale) * mirrored[i % len(mirrored)].astype(object) for i in near)
        rows.append((total / scale + Fraction(1, 2)) // 1)
    return np.array(rows).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(("scale", "height", "width"), [(2, 35, 3), (3, 17, 2), (4, 1, 1), (4, 2, 5), (8, 3, 1)])
def test_downscale_follows_the_definition(scale, height, width):
    image = noise(height * scale, width * scale) // 128 * 255  # Black and white overshoots, and makes ties.
    expected = shrink_rows_exactly(shrink_rows_exactly(image, scale).swapaxes(0, 1), scale).swapaxes(0, 1)
    np.testing.assert_array_equal(downscale(image, scale), expected)


@pytest.mark.skipif(not SHARED.exists(), reason="needs Set5 and Set14")
@pytest.mark.parametrize(("name", "count"), [("Set5", 15), ("Set14", 42)])
def test_prepare_benchmark_reproduces_matlabs_files(name, count, tmp_path):
    main(["benchmark", str(SHARED / "data" / name / "HR"), str(tmp_path)])
    published = list((SHARED / "data" / name / "LR_bicubic").glob("X?/*.png"))
    assert len(published) == count
    for file in published:
        np.testing.assert_array_equal(load(tmp_path / f"LRbicx{file.stem[-1]}" / f"{file.stem[:-2]}.png"), load(file))
