"""Measures the speed, memory and tiling error of upscaling, through the upscale command itself where possible.

examples:
  python benchmarks/upscale.py start  --weights MAT_light_x2.pth
  python benchmarks/upscale.py folder --weights MAT_light_x2.pth --images datasets/Set14/LRbicx2
  python benchmarks/upscale.py tiles  --weights MAT_light_x2.pth --images datasets/Set14/LRbicx2 \\
      --truth datasets/Set14/GTmod2 --picture seams.png
  python benchmarks/upscale.py memory --weights MAT_light_x2.pth
"""

import argparse
import contextlib
import io
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from skimage import color, data

from mat_arch import load, upscale_image
from mat_arch.images.finding import find_images
from mat_arch.upscale import main as upscale

COMMAND = [sys.executable, "-m", "mat_arch.upscale"]


def seconds(function, *arguments, **options) -> float:
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def process(command: list) -> float:
    return seconds(subprocess.run, command, check=True, capture_output=True)


def spread(values: list[float]) -> str:
    """Format `values` as "median (min to max)"."""
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def start(args: argparse.Namespace, scratch: Path) -> None:
    """Time the command on one 128 × 128 image in a new process, and compare it with `import torch`."""
    Image.fromarray(data.astronaut()[::4, ::4]).save(scratch / "small.jpg")
    command = [*COMMAND, scratch / "small.jpg", "-o", scratch / "big.png", "--weights", args.weights, "--overwrite"]
    process(command)  # The kernels are compiled once, and then come from the disk.
    runs = [(process([sys.executable, "-c", "import torch"]), process(command)) for _ in range(args.repeats)]
    print(f"import torch {spread([a for a, _ in runs])} s, the command {spread([b for _, b in runs])} s")
    print(f"difference {spread([b - a for a, b in runs])} s")


def folder(args: argparse.Namespace, scratch: Path) -> None:
    """Compare the command's `main`, which loads weights and reads and writes files, with the bare network's time."""
    net, images = load(args.weights), [rgb(path) for path in find_images(args.images)]
    tensors = [torch.from_numpy(image).permute(2, 0, 1)[None] / 255 for image in images]

    @torch.inference_mode()
    def bare() -> None:
        for x in tensors:
            net(x)

    def command() -> None:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            upscale([str(args.images), "-o", str(scratch), "--weights", args.weights, "--overwrite"])

    net(tensors[0])
    runs = [(seconds(bare), seconds(command)) for _ in range(args.repeats)]
    print(f"{len(images)} images: network {spread([a for a, _ in runs])} s, command {spread([b for _, b in runs])} s")
    print(f"share of the network's speed {spread([100 * a / b for a, b in runs])} %")


def tiles(args: argparse.Namespace, scratch: Path) -> None:
    """Compare PSNR on Y with tiles of 128 and without tiling, also on crops one pixel past a multiple of 128."""
    net, differences = load(args.weights), []
    scale = net.upscale
    pairs = [(rgb(a), rgb(b)) for a, b in zip(find_images(args.images), find_images(args.truth), strict=True)]
    for name, cut in (("as they are", lambda n: n), ("cut to 128 n + 1", lambda n: (n - 1) // 128 * 128 + 1)):
        scores, largest = [], 0
        for small, truth in pairs:
            height, width = (cut(side) if side > 128 else side for side in small.shape[:2])
            whole, tiled = (upscale_image(small[:height, :width], net, tile=tile) for tile in (None, 128))
            scores.append([psnr(result, truth[: height * scale, : width * scale], scale) for result in (whole, tiled)])
            largest = max(largest, np.abs(whole.astype(int) - tiled).max())
        whole, tiled = np.transpose(scores)
        print(
            f"{name}: whole {whole.mean():.4f} dB, tiles {tiled.mean():.4f} dB, worst loss {max(whole - tiled):.4f} dB,"
            f" largest difference {largest} of 255"
        )
    if args.picture:  # Show the difference before rounding, amplified 200 times. Grey means no difference.
        for small, _ in sorted(pairs, key=lambda pair: -min(pair[0].shape[:2]))[:2]:
            whole, tiled = (upscale_image(small[:257, :257] / 255, net, tile=tile) for tile in (None, 128))
            differences.append(Image.fromarray((127.5 + 255 * 200 * (tiled - whole)).clip(0, 255).astype(np.uint8)))
        sheet = Image.new("RGB", (2 * 260 * scale, 257 * scale))
        for index, difference in enumerate(differences):
            sheet.paste(difference, (index * 260 * scale, 0))
        sheet.save(args.picture)


def memory(args: argparse.Namespace, scratch: Path) -> None:
    """Measure time and peak memory for a 4000 × 3000 JPEG, with the process's data limited to 4 GB (`ulimit -d`)."""
    Image.fromarray(np.tile(data.coffee(), (8, 7, 1))[:3000, :4000]).save(scratch / "photo.jpg", quality=92)
    command = [*COMMAND, scratch / "photo.jpg", "-o", scratch / "big.png", "--weights", args.weights]
    limit = 4 * 10**9
    taken = seconds(
        subprocess.run, command, check=True, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    )
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    print(f"{Image.open(scratch / 'big.png').size} in {taken:.0f} s, with a peak of {peak / 1e9:.2f} GB resident")


def rgb(path: Path) -> np.ndarray:
    return np.array(Image.open(path).convert("RGB"))


def psnr(a: np.ndarray, b: np.ndarray, border: int) -> float:
    """Return the PSNR on the Y channel of two RGB images, without `border` pixels on each side."""
    error = (color.rgb2ycbcr(a) - color.rgb2ycbcr(b))[border:-border, border:-border, 0]
    return 10 * np.log10(255**2 / np.mean(error**2))


if __name__ == "__main__":
    measures = {function.__name__: function for function in (start, folder, tiles, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--weights", required=True)
    parser.add_argument("--images", type=Path, help="for folder and tiles: low-resolution images")
    parser.add_argument("--truth", type=Path, help="for tiles: their originals, in the same order")
    parser.add_argument("--picture", type=Path, help="for tiles: where to save a picture of the difference")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    for needed in {"folder": ["images"], "tiles": ["images", "truth"]}.get(arguments.measure, []):
        if getattr(arguments, needed) is None:
            parser.error(f"{arguments.measure} needs --{needed}")
    with tempfile.TemporaryDirectory() as directory:
        measures[arguments.measure](arguments, Path(directory))
