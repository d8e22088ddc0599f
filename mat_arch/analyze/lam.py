"""Local attribution maps (Gu and Dong, 2021): which input pixels contribute to the edges in a patch of the output."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from matplotlib.colors import LinearSegmentedColormap, PowerNorm
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import trange

from mat_arch.analyze.inputs import as_batch, check_box_inside, read_pair
from mat_arch.analyze.models import AnalyzedModel
from mat_arch.analyze.report import Report, add_panels, draw_box
from mat_arch.errors import InputError
from mat_arch.utils.devices import cuda_math

STEPS, SIGMA, KERNEL = 50, 1.2, 9  # These define the path from the blurred input to the sharp one.
WINDOW = 16  # the patch's side, in output pixels
_REDS = LinearSegmentedColormap.from_list("attribution", [(1, 0.1, 0, 0), (1, 0.1, 0, 0.85), (0.45, 0, 0, 1)])


class Attribution(NamedTuple):
    """`pixels` is the (H, W) map, summed over channels. It sums to about `change`, the detector's total change."""

    pixels: np.ndarray
    change: float


def detector(y: Tensor, left: int, top: int) -> Tensor:
    """Return the sum of the image gradient's magnitude over the patch. Its derivative at zero is zero, not NaN."""
    y = y[:, :, top : top + WINDOW + 1, left : left + WINDOW + 1]
    steps = torch.stack([y.diff(dim=2)[:, :, :, :-1], y.diff(dim=3)[:, :, :-1]])
    return torch.linalg.vector_norm(steps, dim=0).sum()


def attribute(model: AnalyzedModel, low: np.ndarray, left: int, top: int, steps: int = STEPS) -> Attribution:
    """Return the attribution of the output patch at (`left`, `top`) to the pixels of the LR image `low`."""

    def path_input(i: int) -> Tensor:
        image: np.ndarray = low.astype(np.float64)
        sigma = SIGMA * (1 - i / steps)
        if i < steps:  # OpenCV takes a sigma of zero to mean that it should choose one.
            image = cv2.GaussianBlur(image, (KERNEL, KERNEL), sigma, borderType=cv2.BORDER_REFLECT_101)
        return as_batch(image, model.device)

    with cuda_math():
        before = path_input(0)
        total, first = torch.zeros_like(before), detector(model(before), left, top)
        for i in trange(1, steps + 1, desc=model.label, leave=False, disable=None):
            x = path_input(i).requires_grad_()
            last = detector(model(x), left, top)
            total += torch.autograd.grad(last, x)[0] * (x.detach() - before)
            before = x.detach()
    return Attribution(total.sum((0, 1)).cpu().double().numpy(), float(last.detach() - first))


def diffusion_index(magnitudes: np.ndarray) -> float:
    """Return 100 × (1 − Gini index), which is 100 if all pixels contribute equally and near 0 if only one does."""
    ordered, n = np.sort(magnitudes, axis=None), magnitudes.size
    return float(100 * (1 - (2 * np.arange(1, n + 1) - n - 1) @ ordered / (n * ordered.sum())))


def lam(models: Sequence[AnalyzedModel], image: Path, corner: tuple[int, int] | None = None, size: int = 64) -> Report:
    """Report each model's LAM for the patch at the HR `corner` (left, top), from the `size` × `size` LR crop there."""
    scale = models[0].scale
    if size * scale <= WINDOW + scale:
        raise InputError(f"--size is {size}, too small for the {WINDOW} × {WINDOW} patch. Try 64.")
    high, low = read_pair(image, scale, size)
    x, y = corner or ((high.shape[1] - WINDOW) // 2, (high.shape[0] - WINDOW) // 2)
    check_box_inside("--patch", (x, y, WINDOW + 1, WINDOW + 1), high, image)
    top, left = (
        min(max((start + WINDOW // 2) // scale - (size - 1) // 2, 0), length - size)
        for start, length in zip((y, x), low.shape[:2], strict=True)
    )
    low = low[top : top + size, left : left + size]
    high = high[top * scale : (top + size) * scale, left * scale : (left + size) * scale]
    patch = x - left * scale, y - top * scale
    rows, maps = [], []
    for model in models:
        pixels, change = attribute(model, low, *patch)
        magnitudes = np.abs(pixels)
        if not 0 < magnitudes.max() < np.inf:
            raise InputError(
                f"{image}: {model.label} sees nothing but one colour from x = {x}, y = {y}, or its gradient is not "
                "finite. Put --patch on some detail."
            )
        maps.append(magnitudes / magnitudes.max())
        rows.append(
            {"model": model.label, "x": x, "y": y, "size": size}
            | {"diffusion_index": round(diffusion_index(magnitudes), 3)}
            | {"attribution_sum": round(float(pixels.sum()), 4), "detector_change": round(change, 4)}
        )
    titles = [f"{row['model']}\nDI {row['diffusion_index']:.2f}" for row in rows]
    return Report(rows, partial(_draw, high, patch, titles, maps))


def _draw(high: np.ndarray, patch: tuple[int, int], titles: list[str], maps: list[np.ndarray], figure: Figure) -> None:
    panels = add_panels(figure, 1 + len(maps))
    panels[0].imshow(high)
    panels[0].set_title("HR")
    grey, norm = cv2.cvtColor(high, cv2.COLOR_RGB2GRAY), PowerNorm(0.5, 0, 1)
    for axes, title, magnitudes in zip(panels[1:], titles, maps, strict=True):
        extent = axes.imshow(grey, cmap="gray", vmin=-400, vmax=255).get_extent()  # pale
        shown = axes.imshow(magnitudes, cmap=_REDS, norm=norm, extent=extent, interpolation="nearest")
        axes.set_title(title)
    for axes in panels:
        draw_box(axes, *patch, WINDOW, WINDOW, "#0080ff", linewidth=1)
    figure.colorbar(shown, ax=panels, label="Attribution / maximum", ticks=[0, 0.01, 0.1, 0.5, 1])
