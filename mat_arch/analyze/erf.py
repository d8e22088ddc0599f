"""The effective receptive field (Ding et al., 2022): how much each input pixel affects the centre of the output."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from tqdm import tqdm

from mat_arch.analyze.inputs import as_batch, read_pair
from mat_arch.analyze.models import AnalyzedModel
from mat_arch.analyze.report import Report, add_panels, draw_box
from mat_arch.errors import InputError
from mat_arch.images.finding import require_images
from mat_arch.utils.devices import cuda_math
from mat_arch.utils.tables import Row

THRESHOLDS = (0.2, 0.3, 0.5, 0.99)
DECADES = 6  # The colour scale spans this many powers of ten below the figure's largest value.


def receptive_field(model: AnalyzedModel, inputs: Sequence[np.ndarray]) -> np.ndarray:
    """Return the (H, W) map log₁₀(1 + mean positive gradient of the output's centre) over LR images of one size."""
    total = np.zeros(inputs[0].shape[:2])
    for low in tqdm(inputs, model.label, leave=False, disable=None):
        x = as_batch(low, model.device).requires_grad_()
        with cuda_math():
            y = model(x)
            (gradient,) = torch.autograd.grad(y[:, :, y.shape[2] // 2, y.shape[3] // 2].relu().sum(), x)
        total += gradient.relu().sum((0, 1)).cpu().numpy()
    return np.log1p(total / len(inputs)) / np.log(10)


def covering_side(field: np.ndarray, threshold: float) -> int:
    """Return the smallest odd side of a centred square with over `threshold` of `field`'s sum, at most `len(field)`."""
    rings = np.abs(np.indices(field.shape) - len(field) // 2).max(0)
    totals = np.bincount(rings.ravel(), field.ravel()).cumsum()
    return min(2 * int(np.argmax(totals > threshold * totals[-1])) + 1, len(field))


def erf(models: Sequence[AnalyzedModel], sources: Sequence[Path], size: int = 128) -> Report:
    """Report each model's ERF. `sources` are HR images or folders, and inputs are central LR crops of side `size`."""
    inputs = []
    for source in sources:
        for image in require_images(source) if source.is_dir() else [source]:
            _, low = read_pair(image, models[0].scale, size)
            top, left = ((length - size) // 2 for length in low.shape[:2])
            inputs.append(low[top : top + size, left : left + size].copy())
    rows: list[Row] = []
    fields = [receptive_field(model, inputs) for model in models]
    for model, field in zip(models, fields, strict=True):
        if not 0 < field.sum() < np.inf:
            raise InputError(
                f"{model.label} has no gradient at the centre of these images, or none that is finite. Give images "
                "that are not black there."
            )
        for threshold in THRESHOLDS:
            side = covering_side(field, threshold)
            rows.append(
                {"model": model.label, "images": len(inputs), "size": size, "threshold": threshold, "side": side}
                | {"area_ratio_percent": round(100 * side**2 / field.size, 3)}
            )
    return Report(rows, partial(_draw, fields, rows))


def _draw(fields: list[np.ndarray], rows: list[Row], figure: Figure) -> None:
    panels, top = add_panels(figure, len(fields)), max(field.max() for field in fields)
    norm, colours = LogNorm(top / 10**DECADES, top), colormaps["inferno"].with_extremes(bad="black")
    for i, (axes, field) in enumerate(zip(panels, fields, strict=True)):
        model_rows = rows[i * len(THRESHOLDS) : (i + 1) * len(THRESHOLDS)]
        shown = axes.imshow(field, cmap=colours, norm=norm, interpolation="nearest")
        side = model_rows[-1]["side"]
        corner = len(field) // 2 - side // 2
        draw_box(axes, corner, corner, side, side, "white", linewidth=0.7, linestyle="--")
        lines = [f"{row['threshold']:>4.0%} {row['side']:>4} {row['area_ratio_percent']:>6.2f}%" for row in model_rows]
        axes.set_xlabel("\n".join([f"{'τ':>4} {'RSL':>4} {'AR':>7}", *lines]), family="monospace")
        axes.set_title(model_rows[0]["model"])
    ticks = [10.0**power for power in range(-12, 6) if top / 10**DECADES <= 10.0**power <= top]
    figure.colorbar(shown, ax=panels, label="log₁₀(1 + gradient)", ticks=ticks, format="%.0e").minorticks_off()
