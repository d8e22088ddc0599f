"""Local attribution maps (Gu and Dong, 2021): which input pixels a patch of the output owes its edges to."""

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

from mat_arch.analyze.inputs import as_batch, check_inside, read_pair
from mat_arch.analyze.models import AnalyzedModel
from mat_arch.analyze.report import Report, mark, panels
from mat_arch.errors import InputError
from mat_arch.utils.devices import cuda_math

STEPS, SIGMA, KERNEL = 50, 1.2, 9  # of the path from the blurred input to the sharp one
WINDOW = 16  # the patch's side, in output pixels
_REDS = LinearSegmentedColormap.from_list("attribution", [(1, 0.1, 0, 0), (1, 0.1, 0, 0.85), (0.45, 0, 0, 1)])


class Attribution(NamedTuple):
    """`pixels` is (H, W), summed over the channels. It adds up to about `change`, the detector's along the path."""

    pixels: np.ndarray
    change: float


def detector(y: Tensor, left: int, top: int) -> Tensor:
    """The summed lengths of the image gradient in the patch. The norm's derivative at zero is zero, and not NaN."""
    y = y[:, :, top : top + WINDOW + 1, left : left + WINDOW + 1]
    steps = torch.stack([y.diff(dim=2)[:, :, :, :-1], y.diff(dim=3)[:, :, :-1]])
    return torch.linalg.vector_norm(steps, dim=0).sum()


def attribute(subject: AnalyzedModel, low: np.ndarray, left: int, top: int, steps: int = STEPS) -> Attribution:
    """For the LR image `low`, and the patch with that corner in the output."""

    def point(i: int) -> Tensor:
        image: np.ndarray = low.astype(np.float64)
        sigma = SIGMA * (1 - i / steps)
        if i < steps:  # OpenCV takes a sigma of zero to mean that it should choose one.
            image = cv2.GaussianBlur(image, (KERNEL, KERNEL), sigma, borderType=cv2.BORDER_REFLECT_101)
        return as_batch(image, subject.device)

    with cuda_math():
        before = point(0)
        total, first = torch.zeros_like(before), detector(subject(before), left, top)
        for i in trange(1, steps + 1, desc=subject.label, leave=False, disable=None):
            x = point(i).requires_grad_()
            last = detector(subject(x), left, top)
            total += torch.autograd.grad(last, x)[0] * (x.detach() - before)
            before = x.detach()
    return Attribution(total.sum((0, 1)).cpu().double().numpy(), float(last.detach() - first))


def diffusion_index(magnitudes: np.ndarray) -> float:
    """100 (1 − the Gini index): 100 if all pixels count alike, and near 0 if one alone does."""
    ordered, n = np.sort(magnitudes, axis=None), magnitudes.size
    return float(100 * (1 - (2 * np.arange(1, n + 1) - n - 1) @ ordered / (n * ordered.sum())))


def lam(
    subjects: Sequence[AnalyzedModel], image: Path, corner: tuple[int, int] | None = None, size: int = 64
) -> Report:
    """The patch has its top left `corner` in the HR `image`. The input is the `size` × `size` LR pixels around it."""
    scale = subjects[0].scale
    if size * scale <= WINDOW + scale:
        raise InputError(f"--size is {size}, too small for the {WINDOW} × {WINDOW} patch. Try 64.")
    high, low = read_pair(image, scale, size)
    x, y = corner or ((high.shape[1] - WINDOW) // 2, (high.shape[0] - WINDOW) // 2)
    check_inside("--patch", (x, y, WINDOW + 1, WINDOW + 1), high, image)
    top, left = (
        min(max((start + WINDOW // 2) // scale - (size - 1) // 2, 0), length - size)
        for start, length in zip((y, x), low.shape[:2], strict=True)
    )
    low = low[top : top + size, left : left + size]
    high = high[top * scale : (top + size) * scale, left * scale : (left + size) * scale]
    patch = x - left * scale, y - top * scale
    rows, maps = [], []
    for subject in subjects:
        pixels, change = attribute(subject, low, *patch)
        magnitudes = np.abs(pixels)
        if not 0 < magnitudes.max() < np.inf:
            raise InputError(
                f"{image}: {subject.label} sees nothing but one colour from x = {x}, y = {y}, or its gradient is not "
                "finite. Put --patch on some detail."
            )
        maps.append(magnitudes / magnitudes.max())
        rows.append(
            {"model": subject.label, "x": x, "y": y, "size": size}
            | {"diffusion_index": round(diffusion_index(magnitudes), 3)}
            | {"attribution_sum": round(float(pixels.sum()), 4), "detector_change": round(change, 4)}
        )
    titles = [f"{row['model']}\nDI {row['diffusion_index']:.2f}" for row in rows]
    return Report(rows, partial(_draw, high, patch, titles, maps))


def _draw(high: np.ndarray, patch: tuple[int, int], titles: list[str], maps: list[np.ndarray], figure: Figure) -> None:
    places = panels(figure, 1 + len(maps))
    places[0].imshow(high)
    places[0].set_title("HR")
    grey, norm = cv2.cvtColor(high, cv2.COLOR_RGB2GRAY), PowerNorm(0.5, 0, 1)
    for axes, title, magnitudes in zip(places[1:], titles, maps, strict=True):
        extent = axes.imshow(grey, cmap="gray", vmin=-400, vmax=255).get_extent()  # pale
        shown = axes.imshow(magnitudes, cmap=_REDS, norm=norm, extent=extent, interpolation="nearest")
        axes.set_title(title)
    for axes in places:
        mark(axes, *patch, WINDOW, WINDOW, "#0080ff", linewidth=1)
    figure.colorbar(shown, ax=places, label="Attribution, of its maximum", ticks=[0, 0.01, 0.1, 0.5, 1])
