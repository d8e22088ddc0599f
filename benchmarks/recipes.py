"""Plots PSNR against patches seen, from the checkpoints of training runs. docs/model-card.md has our commands.

example:
  python -m benchmarks.recipes experiments/paper experiments/fast --data datasets/HeldOut -o recipes.png
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from PIL import Image

from benchmarks.upscale import psnr, rgb
from mat_arch import load, upscale_image
from mat_arch.analyze.report import Report
from mat_arch.config.reading import read_options
from mat_arch.images.finding import find_images
from mat_arch.images.layout import benchmark_folders
from mat_arch.utils.tables import Row, format_table


def mean_psnr(upscaler, data: Path, scale: int) -> float:
    pairs = zip(*map(find_images, benchmark_folders(data, scale)), strict=True)
    return round(float(np.mean([psnr(upscaler(rgb(low)), rgb(high), scale) for high, low in pairs])), 3)


def curve(run: Path, sets: list[Path]) -> list[Row]:
    """Return the PSNR of about ten checkpoints, and of the final EMA weights if any. Earlier EMA weights lag behind."""
    opt = read_options(run / "options.yml")
    total, batch = opt["train"]["total_iter"], opt["train"]["effective_batch"]
    saved = sorted(int(path.stem.removeprefix("net_g_")) for path in run.glob("models/net_g_[0-9]*.pth"))
    points = [(iteration, "params") for iteration in saved[:: -max(len(saved) // 10, 1)][::-1]]
    rows = []
    for iteration, key in points + [(total, "params_ema")] * bool(opt["train"]["ema_decay"]):
        net = load(run / "models" / f"net_g_{iteration}.pth", key)
        scores = {data.name: mean_psnr(lambda x, net=net: upscale_image(x, net), data, net.upscale) for data in sets}
        rows.append({"weights": key, "patches": iteration * batch, **scores})
    return rows


def draw(curves: dict[str, list[Row]], bicubic: dict[str, float], figure: Figure) -> None:
    """Draw one plot for each dataset, with a curve for each run and a line for bicubic upscaling."""
    figure.set_size_inches(3.6 * len(bicubic), 3)
    for place, (name, level) in enumerate(bicubic.items(), 1):
        axes = figure.add_subplot(1, len(bicubic), place, xscale="log", title=name)
        axes.set(xlabel="Patches seen", ylabel="PSNR on Y (dB)")
        axes.axhline(level, color="grey", linestyle=":", label="Bicubic")
        for number, (label, rows) in enumerate(curves.items()):
            for key, style, text in ("params", ".-", label), ("params_ema", "*", f"{label}, moving average"):
                if points := [(row["patches"], row[name]) for row in rows if row["weights"] == key]:
                    axes.plot(*zip(*points, strict=True), style, color=f"C{number}", label=text)
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:,.0f}", minor_formatter="")
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path, nargs="+", help="run folders under experiments/, all of one scale")
    parser.add_argument("--labels", nargs="+", help="the runs' names in the figure")
    parser.add_argument("--data", type=Path, nargs="+", required=True, help="outputs of `prepare benchmark`")
    parser.add_argument("-o", "--out", type=Path, required=True, help="where to save the plot; a CSV goes beside it")
    args = parser.parse_args()
    scale = read_options(args.runs[0] / "options.yml")["scale"]

    def upscale_bicubic(image: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(image).resize([scale * side for side in image.shape[1::-1]], Image.BICUBIC))

    labels = args.labels or [run.name for run in args.runs]
    curves = {label: curve(run, args.data) for label, run in zip(labels, args.runs, strict=True)}
    bicubic = {data.name: mean_psnr(upscale_bicubic, data, scale) for data in args.data}
    rows = [{"run": label, **row} for label in curves for row in curves[label]]
    print(format_table(rows))
    Report(rows, lambda figure: draw(curves, bicubic, figure)).save(args.out)


if __name__ == "__main__":
    main()
