"""Picture quality on ten ordinary kinds of file: PSNR, LPIPS, DISTS and pictures, beside bicubic and Real-ESRGAN.

MAT runs through the upscale command, on files in the format of each kind. `--lpips` needs `pip install lpips
dists-pytorch huggingface_hub`, and downloads VGG16 from huggingface.co.

examples:
  python -m benchmarks.quality score datasets/Open/held_out/GTmod4 --weights MAT_light_x4 --lpips \\
      --real-esrgan realesr-general-x4v3.pth realesr-general-wdn-x4v3.pth
  python -m benchmarks.quality sheet docs/images/kinds.png --weights MAT_light_x4
  python -m benchmarks.quality readme docs/images/jpeg.png
"""

import argparse
import contextlib
import io
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFilter
from skimage import data

from benchmarks.upscale import psnr, rgb
from mat_arch.images.finding import find_images
from mat_arch.images.resize import mod_crop
from mat_arch.upscale import main as upscale
from mat_arch.utils.tables import format_table
from mat_arch.weights.lpips_network import VGG_ON_THE_HUB
from mat_arch.weights.pickles import read_pickle, reading_safely

Method = Callable[[list[Path]], list[np.ndarray]]  # From LR files to RGB results.


class Kind(NamedTuple):
    """How an LR file is made. `blur` is in LR pixels and `noise` in levels. `formats` are saved one after the other."""

    resize: str
    formats: tuple[str, ...] = ("png",)
    quality: int = 100
    blur: float = 0
    noise: float = 0


# These use Pillow alone, and share no code with the training set's degradation.
KINDS = {
    "PNG, bicubic": Kind("BICUBIC"),
    "PNG, Lanczos": Kind("LANCZOS"),
    "PNG, box": Kind("BOX"),
    "PNG, nearest": Kind("NEAREST"),
    "JPEG 92": Kind("LANCZOS", ("jpeg",), 92),
    "JPEG 75": Kind("BICUBIC", ("jpeg",), 75),
    "JPEG 50, as PNG": Kind("BICUBIC", ("jpeg", "png"), 50),
    "WebP 75": Kind("LANCZOS", ("webp",), 75),
    "Noise, JPEG 85": Kind("BICUBIC", ("jpeg",), 85, noise=6),
    "Blur, JPEG 85": Kind("BICUBIC", ("jpeg",), 85, blur=0.4),
}
LPIPS_KINDS = ("PNG, bicubic", "JPEG 75", "WebP 75", "Noise, JPEG 85")
LPIPS_SIDE = 224  # LPIPS and DISTS are computed on the centre of each image, at the size that VGG was trained on.
# scikit-image's public-domain and CC0 photographs: the kind of file, and the top and left of the detail shown.
SHEET = [
    (data.astronaut, "JPEG 75", 40, 140),
    (data.coffee, "Noise, JPEG 85", 190, 260),
    (data.chelsea, "WebP 75", 60, 110),
    (data.rocket, "JPEG 50, as PNG", 110, 235),
    (data.camera, "PNG, nearest", 80, 180),
]
DETAIL = 176


def write_input(original: np.ndarray, kind: Kind, scale: int, stem: Path) -> Path:
    """Save the LR file of `kind` for an RGB image, and return its path."""
    image = Image.fromarray(original).filter(ImageFilter.GaussianBlur(kind.blur * scale))
    image = image.resize((image.width // scale, image.height // scale), Image.Resampling[kind.resize])
    noise = np.random.default_rng(original.sum()).normal(0, kind.noise, (image.height, image.width, 3))
    image = Image.fromarray((np.asarray(image) + noise).round().clip(0, 255).astype(np.uint8))
    for suffix in kind.formats:
        path = stem.with_suffix(f".{suffix}")
        image.save(path, quality=kind.quality)
        image = Image.open(path)
    return path


def resize(image: Image.Image, factor: float, resample: int = Image.Resampling.BICUBIC) -> np.ndarray:
    return np.array(image.resize((round(image.width * factor), round(image.height * factor)), resample))


def mat(*flags: str) -> Method:
    def run(files: list[Path]) -> list[np.ndarray]:
        with tempfile.TemporaryDirectory() as out:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                upscale([*map(str, files), "-o", out, "--format", "png", *flags])
            return [rgb(next(Path(out).glob(f"{file.stem}.*"))) for file in files]

    return run


def real_esrgan(checkpoints: list[Path], scale: int) -> Method:
    """The compact network with the mean of the checkpoints' weights. Below ×4, its result is shrunk with Lanczos."""
    from basicsr.archs.srvgg_arch import SRVGGNetCompact

    states = [read_pickle(path)["params"] for path in checkpoints]
    net = SRVGGNetCompact(3, 3, 64, 32, 4, "prelu").eval().requires_grad_(False)
    net.load_state_dict({key: sum(state[key] for state in states) / len(states) for key in states[0]})

    def run(file: Path) -> np.ndarray:
        result = (net(as_tensor(rgb(file)))[0].clamp(0, 1) * 255).round().byte().permute(1, 2, 0)
        return resize(Image.fromarray(result.numpy()), scale / 4, Image.Resampling.LANCZOS)

    return lambda files: [run(file) for file in files]


def as_tensor(image: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(image).permute(2, 0, 1)[None] / 255


def load_distances() -> dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]]:
    """The VGG metrics of the `lpips` and `dists-pytorch` packages, with torchvision's VGG16 as timm publishes it."""
    import lpips
    from DISTS_pytorch import DISTS
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torchvision.models import vgg16

    vgg = vgg16()
    vgg.load_state_dict(load_file(hf_hub_download(*VGG_ON_THE_HUB)), strict=False)  # Its classifier has other keys.
    with patch("torchvision.models.vgg16", return_value=vgg), reading_safely():  # Both would download it elsewhere.
        return {"LPIPS": partial(lpips.LPIPS(net="vgg", verbose=False), normalize=True), "DISTS": DISTS()}


def centre(image: np.ndarray) -> torch.Tensor:
    top, left = (max(side - LPIPS_SIDE, 0) // 2 for side in image.shape[:2])
    return as_tensor(image)[..., top : top + LPIPS_SIDE, left : left + LPIPS_SIDE]


@torch.no_grad()
def score(args: argparse.Namespace, methods: dict[str, Method], scratch: Path) -> None:
    """Print each method's PSNR gain over bicubic by kind, how often it loses to bicubic, and its LPIPS and DISTS."""
    originals = [np.ascontiguousarray(mod_crop(rgb(path), args.scale)) for path in find_images(args.path)]
    metrics = load_distances() if args.lpips else {}
    scores = {name: np.empty((len(KINDS), len(originals))) for name in methods}
    distances = {metric: {name: [] for name in methods} for metric in metrics}
    for row, (label, kind) in enumerate(KINDS.items()):
        files = [write_input(each, kind, args.scale, scratch / f"{row}_{i}") for i, each in enumerate(originals)]
        for name, method in methods.items():
            pairs = list(zip(method(files), originals, strict=True))
            scores[name][row] = [psnr(*pair, args.scale) for pair in pairs]
            for metric in metrics if label in LPIPS_KINDS else ():
                distances[metric][name] += [float(metrics[metric](*map(centre, pair))) for pair in pairs]
    gains = {name: values - scores["Bicubic"] for name, values in scores.items()}
    summaries = {label: lambda name, row=row: f"{gains[name][row].mean():+.2f}" for row, label in enumerate(KINDS)}
    summaries["Mean gain, dB"] = lambda name: f"{gains[name].mean():+.3f}"
    summaries["Mean PSNR, dB"] = lambda name: f"{scores[name].mean():.2f}"
    summaries[f"Worse than bicubic, of {scores['Bicubic'].size}"] = lambda name: str((gains[name] < 0).sum())
    for metric, found in distances.items():
        summaries[metric] = lambda name, found=found: f"{np.mean(found[name]):.3f}"
    print(format_table([{"": label} | {name: cell(name) for name in methods} for label, cell in summaries.items()]))


def sheet(args: argparse.Namespace, methods: dict[str, Method], scratch: Path, rows: list = SHEET) -> None:
    """Save a picture with a row for each photograph, and a column for each method and the original."""
    zoom, caption, gap = 2, 26, 6
    width, height = zoom * DETAIL + gap, zoom * DETAIL + caption
    picture = Image.new("RGB", (width * (len(methods) + 1) - gap, height * len(rows)), "white")
    for row, (photograph, label, top, left) in enumerate(rows):
        original = np.ascontiguousarray(mod_crop(np.array(Image.fromarray(photograph()).convert("RGB")), args.scale))
        file = write_input(original, KINDS[label], args.scale, scratch / str(row))
        results = {name: method([file])[0] for name, method in methods.items()}
        panels = {f"{name}, {psnr(image, original, args.scale):.2f} dB": image for name, image in results.items()}
        for column, (text, image) in enumerate((panels | {f"Original (input: {label})": original}).items()):
            detail = Image.fromarray(image[top : top + DETAIL, left : left + DETAIL].repeat(zoom, 0).repeat(zoom, 1))
            picture.paste(detail, (column * width, row * height + caption))
            ImageDraw.Draw(picture).text((column * width, row * height + 4), text, "black", font_size=16)
    picture.save(args.path, optimize=True)


def readme(args: argparse.Namespace, methods: dict[str, Method], scratch: Path) -> None:
    """Save the first row of the sheet."""
    sheet(args, methods, scratch, SHEET[:1])


def main(argv: list[str] | None = None) -> None:
    jobs = {job.__name__: job for job in (score, sheet, readme)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("path", type=Path, help="a folder of HR images to score, or the picture to write")
    parser.add_argument("--scale", type=int, default=4, choices=(2, 3, 4))
    parser.add_argument("--weights", nargs="+", default=[], help="weights to compare with the default ones")
    parser.add_argument("--real-esrgan", nargs="+", type=Path, metavar="PTH", help="the compact model's checkpoints")
    parser.add_argument("--lpips", action="store_true", help=f"add LPIPS and DISTS, on: {'; '.join(LPIPS_KINDS)}")
    args = parser.parse_args(argv)
    methods: dict[str, Method] = {
        "Bicubic": lambda files: [resize(Image.open(file).convert("RGB"), args.scale) for file in files]
    }
    if args.real_esrgan:
        methods["Real-ESRGAN"] = real_esrgan(args.real_esrgan, args.scale)
    methods |= {Path(weights).stem: mat("--weights", weights, "--scale", str(args.scale)) for weights in args.weights}
    methods["MAT, default"] = mat("--scale", str(args.scale))
    with tempfile.TemporaryDirectory() as scratch:
        jobs[args.job](args, methods, Path(scratch))


if __name__ == "__main__":
    main()
