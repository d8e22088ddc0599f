"""The visual comparison of Figures 5 and 11: one region from the HR image, bicubic and each model."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from mat_arch.analyze.inputs import as_batch, check_box_inside, read_pair
from mat_arch.analyze.models import AnalyzedModel
from mat_arch.analyze.report import Report, draw_box
from mat_arch.errors import InputError
from mat_arch.utils.devices import cuda_math
from mat_arch.utils.tables import Row

Box = tuple[int, int, int, int]  # left, top, width, height
DEFAULT_REGION = 96  # The side of the central region that is shown if none is given.
MIN_LR_SIDE = 16  # Anything smaller may not hold SSIM's window.


def compare(models: Sequence[AnalyzedModel], image: Path, region: Box | None = None) -> Report:
    """Compare the models on `image`. As in `test`, PSNR and SSIM are on 8-bit Y, without a border of `scale` pixels."""
    from basicsr.metrics import calculate_psnr, calculate_ssim
    from basicsr.utils.matlab_functions import imresize

    scale = models[0].scale
    high, low = read_pair(image, scale, MIN_LR_SIDE)
    side = min(DEFAULT_REGION, *high.shape[:2])
    region = region or ((high.shape[1] - side) // 2, (high.shape[0] - side) // 2, side, side)
    check_box_inside("--region", region, high, image)
    left, top, width, height = region
    crop = np.s_[top : top + height, left : left + width]

    outputs = [("Bicubic", imresize(low.astype(np.float32), scale))]
    outputs += [(model.label, _upscale(model, low)) for model in models]
    rows: list[Row] = []
    details = [("HR\nPSNR: image / region", high[crop])]
    for label, output in outputs:
        output = output.clip(0, 255).round().astype(np.uint8)
        sr, gt = output[..., ::-1], high[..., ::-1]  # BasicSR's metrics expect BGR.
        psnr, ssim = (metric(sr, gt, scale, test_y_channel=True) for metric in (calculate_psnr, calculate_ssim))
        local = calculate_psnr(sr[crop], gt[crop], 0, test_y_channel=True)
        scores = {"psnr": psnr, "ssim": ssim, "region_psnr": local}
        rows.append({"model": label} | {name: round(float(score), 4) for name, score in scores.items()})
        details.append((f"{label}\n{psnr:.2f} / {local:.2f} dB", output[crop]))
    return Report(rows, partial(_draw, high, f"{image.stem}, ×{scale}", region, details))


@torch.inference_mode()
def _upscale(model: AnalyzedModel, low: np.ndarray) -> np.ndarray:
    with cuda_math():
        y = model(as_batch(low, model.device))[0]
    if not y.isfinite().all():
        raise InputError(f"the output of {model.label} is not finite. Use an earlier checkpoint.")
    return y.permute(1, 2, 0).cpu().numpy() * 255


def _draw(high: np.ndarray, title: str, region: Box, details: list[tuple[str, np.ndarray]], figure: Figure) -> None:
    """Draw the full image, with the crops in one or two rows to its right. All lengths are in inches."""
    rows = 1 if len(details) < 4 else 2
    columns, gap, caption = -(-len(details) // rows), 0.06, 0.36
    width, height = 1.5, 1.5 * min(max(region[3] / region[2], 0.4), 2)
    tall = rows * (height + caption) - caption
    wide = tall * min(high.shape[1] / high.shape[0], 2)
    size = wide + columns * (width + gap), tall + caption
    figure.set_layout_engine("none")
    figure.set_size_inches(size)

    def show(image: np.ndarray, text: str, x: float, y: float, w: float, h: float, interpolation: str) -> None:
        axes = figure.add_axes((x / size[0], y / size[1], w / size[0], h / size[1]), xticks=[], yticks=[])
        axes.imshow(image, interpolation=interpolation)
        axes.set(xlabel=text, frame_on=False)

    show(high, title, 0, caption, wide, tall, "antialiased")
    draw_box(figure.axes[0], *region, "red", linewidth=1.2)
    for i, (text, detail) in enumerate(details):
        row, column = divmod(i, columns)
        x, y = wide + gap + column * (width + gap), caption + (rows - 1 - row) * (height + caption)
        show(detail, text, x, y, width, height, "nearest")
