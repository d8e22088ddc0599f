"""Comparing the test's output with bicubic upscaling, by PSNR and SSIM and in a picture."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from basicsr.metrics import calculate_psnr, calculate_ssim
from basicsr.utils.matlab_functions import imresize
from PIL import Image, ImageDraw

from mat_arch.data.stores import FolderStore
from mat_arch.images.layout import benchmark_folders
from mat_arch.quickstart.steps import DATA
from mat_arch.utils.files import atomic_write

SCALE = 2
RESULTS = Path("results/quickstart")
PICTURE = RESULTS / "comparison.png"
_CROP_CORNERS = {"astronaut": (60, 170), "chelsea": (60, 120), "coffee": (220, 310)}  # top, left
_SIDE, _ZOOM, _CAPTION, _GAP = 110, 3, 28, 6


class Score(NamedTuple):
    psnr: float
    ssim: float

    def __str__(self) -> str:
        return f"{self.psnr:.2f} / {self.ssim:.4f}"


def compare() -> dict[str, tuple[Score, Score]]:
    """Save the comparison picture, and return the (bicubic, network) scores of each photograph and their mean."""
    gt, lq = map(FolderStore, benchmark_folders(DATA, SCALE))
    outputs = FolderStore(RESULTS / "visualization/Photos")
    scores, rows = {}, []
    for name, (top, left) in _CROP_CORNERS.items():
        original, mat = gt.image(name), outputs.image(f"{name}_MAT")
        bicubic = imresize(lq.image(name).astype(np.float32), SCALE).clip(0, 255).round().astype(np.uint8)
        scores[name] = _score(bicubic, original), _score(mat, original)
        panels = {f"Bicubic, {scores[name][0]}": bicubic, f"MAT-light, {scores[name][1]}": mat, "Original": original}
        rows.append(np.hstack([_panel(image[top:, left:], caption) for caption, image in panels.items()]))
    with atomic_write(PICTURE) as file:
        Image.fromarray(np.vstack(rows)).save(file, "PNG")
    bicubic_mean, mat_mean = np.mean(list(scores.values()), axis=0)
    return scores | {"mean": (Score(*bicubic_mean), Score(*mat_mean))}


def _score(image: np.ndarray, original: np.ndarray) -> Score:
    return Score(*(metric(image, original, SCALE, test_y_channel=True) for metric in (calculate_psnr, calculate_ssim)))


def _panel(image: np.ndarray, caption: str) -> np.ndarray:
    """Return an RGB panel that shows the top left corner of a BGR image, magnified, under a caption."""
    side = _SIDE * _ZOOM
    panel = Image.new("RGB", (side + 2 * _GAP, side + _CAPTION + _GAP), "white")
    detail = Image.fromarray(image[:_SIDE, :_SIDE, ::-1]).resize((side, side), Image.Resampling.NEAREST)
    panel.paste(detail, (_GAP, _CAPTION))
    ImageDraw.Draw(panel).text((_GAP, _GAP), caption, "black", font_size=16)
    return np.asarray(panel)
