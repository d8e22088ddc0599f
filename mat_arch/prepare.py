"""Make the datasets that the option files read from folders of HR images, or copy the option files."""

import argparse
from pathlib import Path

from mat_arch.data.benchmark import prepare_benchmark
from mat_arch.data.layout import SCALES
from mat_arch.data.option_files import copy_options
from mat_arch.data.training_set import prepare_training_set
from mat_arch.errors import reported

_PROGRAM = "python -m mat_arch.prepare"
_JOBS = {
    "train": (
        "LMDBs of crops, named after OUT's last part; goes on where an earlier run stopped",
        "DIV2K_train_HR Flickr2K_HR datasets/DF2K",
    ),
    "benchmark": ("OUT/GTmod<s> and OUT/LRbicx<s>, for validation and testing", "Set5/HR datasets/Set5"),
    "options": ("a copy of the option files", "options"),
}


def _parser() -> argparse.ArgumentParser:
    examples = {job: f"  {_PROGRAM} {job} {arguments}" for job, (_, arguments) in _JOBS.items()}
    raw = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        _PROGRAM, description=__doc__, epilog="\n".join(["examples:", *examples.values()]), formatter_class=raw
    )
    jobs = parser.add_subparsers(dest="job", required=True)
    for job, (text, _) in _JOBS.items():
        command = jobs.add_parser(
            job, help=text, description=f"Writes {text}.", epilog=f"example:\n{examples[job]}", formatter_class=raw
        )
        if job != "options":
            many = job == "train"
            command.add_argument("source", metavar="HR_DIR", type=Path, nargs="+" if many else None, help="HR images")
            command.add_argument(
                "--scale", type=int, nargs="+", default=SCALES, choices=SCALES if many else None, help="default: 2 3 4"
            )
        command.add_argument("out", metavar="OUT", type=Path, help="the folder to write into")
    return parser


def main(argv: list[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    with reported():
        if args.job == "train":
            counts, unit = prepare_training_set(args.source, args.out, args.scale), "crops"
        elif args.job == "benchmark":
            counts, unit = prepare_benchmark(args.source, args.out, args.scale), "images"
        else:
            counts, unit = copy_options(args.out), "option files"
    for path, count in counts.items():
        print(f"{path}: {count} {unit}")


if __name__ == "__main__":
    main()
