"""Upscale image files and folders, keeping their bit depth, transparency, animation and colour profile."""

import argparse
import sys
from pathlib import Path

from mat_arch.errors import exit_on_input_error
from mat_arch.upscale.sizes import OutputSize
from mat_arch.utils.parsers import PRECISIONS, add_device_option, command_parser
from mat_arch.utils.plugins import import_plugins
from mat_arch.weights import DEFAULT_SCALE

_EXAMPLES = (
    *("photo.jpg -o big.png", "photo.heic -o big.png --width 6000", "photos/ -o big/ --scale 2 --compare"),
    "photos/ -o big/ --weights net_g_latest.pth",
)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = command_parser("upscale", __doc__, *_EXAMPLES)
    add = parser.add_argument
    add("inputs", nargs="+", type=Path, metavar="INPUT", help="PNG, JPEG, HEIC, AVIF, WebP, TIFF, BMP, GIF or folders")
    add("-o", "--output", required=True, type=Path, metavar="OUT", help="output folder, or file name for one input")
    add("--weights", type=Path, metavar="F", help="a .pth or .safetensors file (default: the shipped weights)")
    add("--scale", type=float, metavar="S", help=f"such as 1.5 or 8 (default: {DEFAULT_SCALE}, or that of --weights)")
    add("--width", type=int, metavar="W", help="the output's width in pixels; alone, it keeps the aspect ratio")
    add("--height", type=int, metavar="H", help="the output's height in pixels; alone, it keeps the aspect ratio")
    add("--tile", type=int, metavar="N", help="use tiles of at most N × N pixels (default: only if memory is low)")
    add("--self-ensemble", action="store_true", help="average 8 flips and rotations (MAT+): a little better, 8× slower")
    add_device_option(parser)
    add("--precision", choices=PRECISIONS, help="default: bf16 for 8-bit images on a CPU that has it, else fp32")
    formats = ["png", "tif", "webp", "bmp", "jpg"]
    add("--format", choices=formats, help="format of the files in an output folder (default: the input's, or else PNG)")
    add("--compare", action="store_true", help="also write <output>.compare.png, with bicubic on the left")
    add("--keep-metadata", action="store_true", help="keep all EXIF and XMP, including the location and the camera")
    add(
        "--overwrite",
        action="store_true",
        help="replace existing outputs (default: keep them, and fail if they differ)",
    )
    return parser.parse_intermixed_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    with exit_on_input_error():
        import_plugins(args.imports)
        size = OutputSize(args.scale, args.width, args.height)
        from mat_arch.upscale.jobs import plan_jobs  # After parsing, so that --help does not wait for torch.
        from mat_arch.upscale.launch import run_jobs

        jobs = plan_jobs(args.inputs, args.output, args.format, args.compare)
        settings = {key: getattr(args, key) for key in ("tile", "precision", "overwrite", "keep_metadata")}
        counts = run_jobs(jobs, args.weights, size, args.self_ensemble, args.device, **settings)
    if counts is not None:
        kept = f", {counts['kept']} there already (--overwrite redoes them)" if counts["kept"] else ""
        failed = f", {counts['failed']} failed" if counts["failed"] else ""
        print(f"{args.output}: {counts['upscaled']} upscaled{kept}{failed}")
        if failed:
            sys.exit(1)
