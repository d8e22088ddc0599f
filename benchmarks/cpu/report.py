"""Formats the results as Markdown and plots them."""

import platform
import re
import statistics
from importlib.metadata import distributions
from pathlib import Path

import psutil
from llvmlite.binding import get_host_cpu_name
from matplotlib.figure import Figure

from benchmarks.cpu.contestants import MAT, MAT_BF16, OPENVINO, OPENVINO_BF16, SWINIR_COMPILED, Case, Contestant

HEADER = """| Case | Network | Seconds | Range (calls) | Time over MAT's | Added MB | Process MB |
|---|---|--:|--:|--:|--:|--:|"""


def machine() -> str:
    """Return a line that describes the CPU and the package versions."""
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None

    names = "torch", "numba", "basicsr", "onnxruntime", "openvino"
    versions = {each.name: each.version for each in distributions()}
    packages = ", ".join(f"{name} {versions[name]}" for name in names if name in versions)
    processor = found[1] if found else platform.processor()
    hardware = f"{psutil.cpu_count()} cores, {processor} ({get_host_cpu_name()})"
    return f"{hardware}. Python {platform.python_version()}, {packages}."


def median(contestant: Contestant) -> float:
    return statistics.median(contestant.seconds)


def rows(case: Case, contestants: list[Contestant]) -> str:
    """Return one case's rows of the Markdown table."""
    lines = []
    for c in contestants:
        spread = f"{min(c.seconds):.3g} – {max(c.seconds):.3g} ({len(c.seconds)})"
        # The memory of these peaks during compilation or export, which says nothing about a call.
        is_converted = c.name in (SWINIR_COMPILED, *OPENVINO, *OPENVINO_BF16)
        memory = ["", ""] if is_converted else [f"{c.added / 1e6:,.0f}", f"{c.peak / 1e6:,.0f}"]
        cells = [
            "" if lines else str(case),
            c.name,
            f"{median(c):.3g}",
            spread,
            f"{median(c) / median(contestants[0]):.2f}",
        ]
        lines.append(f"| {' | '.join(cells + memory)} |")
    return "\n".join(lines)


def plot(results: dict[Case, list[Contestant]], path: Path) -> None:
    """Plot bars for the inference and training cases with the most networks, and time per pixel against input size."""
    figure = Figure(figsize=(14, 3.6), layout="constrained")
    *bars, scaling = figure.subplots(1, 3)
    for axes, train in zip(bars, (False, True), strict=True):
        case = max((case for case in results if case.train == train), key=lambda case: len(results[case]))
        ranked = sorted(results[case], key=median, reverse=True)
        colours = ["tab:orange" if c.name in (MAT, MAT_BF16) else "tab:gray" for c in ranked]
        axes.bar_label(axes.barh([c.name for c in ranked], list(map(median, ranked)), color=colours), fmt=" %.3g")
        axes.set(title=str(case), xlabel="seconds")
        axes.margins(x=0.18)

    curves: dict[str, list[tuple[int, float]]] = {}
    for case, contestants in results.items():
        if not (case.train or case.classical or case.avx2) and (case.batch, case.threads) == (1, 2):
            pixels = case.width * case.height
            for c in contestants:
                curves.setdefault(c.name, []).append((pixels, 1e6 * median(c) / pixels))
    scaling.set_prop_cycle(color=["tab:blue", "tab:purple", "tab:green", "tab:red", "tab:brown", "tab:cyan"])
    for name, points in curves.items():
        if len(points) > 2:
            scaling.loglog(
                *zip(*sorted(points), strict=True), "o-", label=name, color="tab:orange" if name == MAT else None
            )
    scaling.set(title="MAT-light, inference", xlabel="input pixels", ylabel="µs a pixel")
    scaling.set_ylim(top=10 * scaling.get_ylim()[1])  # room for the legend
    scaling.legend(fontsize="small", loc="upper left")
    figure.savefig(path, dpi=100)
