"""Benchmarks MAT against other networks on an idle CPU, and writes docs/benchmark.md with its plot.

examples:
  python -m benchmarks.cpu                      measure everything
  python -m benchmarks.cpu --only "320 × 180"   print the cases whose title contains this text
  python -m benchmarks.cpu --only commands      print the end-to-end times of the commands
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.cpu import commands, report
from benchmarks.cpu.contestants import (
    MAT,
    MAT_BF16,
    MAT_ONNX,
    MAT_OPENVINO,
    MAT_TORCH,
    OPENVINO,
    OPENVINO_BF16,
    PUBLISHED,
    SRFORMER,
    SWINIR,
    SWINIR_COMPILED,
    SWINIR_ONNX,
    Case,
    time_case,
)

DOCS = Path(__file__).parents[2] / "docs"
PORTABLE = MAT, MAT_TORCH, SWINIR, MAT_ONNX, SWINIR_ONNX, MAT_OPENVINO, OPENVINO[0]
CASES = [
    Case(320, 180, (MAT, MAT_BF16, MAT_TORCH, MAT_ONNX, PUBLISHED, SWINIR, SWINIR_COMPILED, SWINIR_ONNX, SRFORMER)),
    Case(347, 203, (MAT, MAT_BF16, *OPENVINO, *OPENVINO_BF16)),
    Case(200, 136, PORTABLE),
    Case(640, 360, PORTABLE),
    Case(32, 32, (MAT, SWINIR, SRFORMER)),
    Case(64, 64, (MAT, PUBLISHED, SWINIR, SWINIR_ONNX, SRFORMER)),
    Case(151, 97, (MAT, SWINIR, SWINIR_ONNX, SRFORMER)),
    Case(501, 333, (MAT, SWINIR)),
    Case(1920, 1080, (MAT,)),
    Case(72, 72, (MAT, SWINIR), batch=6),
    Case(320, 180, (MAT, SWINIR), threads=1),
    Case(347, 203, (MAT, *OPENVINO), avx2=True),
    Case(64, 64, (MAT, MAT_BF16, MAT_TORCH, PUBLISHED, SWINIR, SRFORMER), batch=4, train=True),
    Case(64, 64, (MAT, SWINIR), batch=2, train=True, threads=1),
    Case(71, 65, (MAT, PUBLISHED), classical=True),
    Case(64, 64, (MAT, PUBLISHED), train=True, classical=True),
]
PAGE = """# CPU benchmark

Written by `python -m benchmarks.cpu`. [performance.md](performance.md) has the method.

{machine}

![Seconds for inference and for a training step, and time per pixel against size](images/benchmark.png)

{table}

| Command | Time |
|---|---|
{commands}
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", metavar="TEXT", help="run only the matching cases, and write no files")
    parser.add_argument("--rounds", type=int, default=9, help="timed calls of each network")
    parser.add_argument("--budget", type=float, default=8, help="seconds after which a network gets no more calls")
    args = parser.parse_args()

    print(report.machine(), report.HEADER, sep="\n", flush=True)
    results, command_rows = {}, []
    for case in (case for case in CASES if args.only in str(case)):
        results[case] = time_case(case, args.rounds, args.budget)
        print(report.rows(case, results[case]), flush=True)
    if args.only in ("", "commands"):
        with tempfile.TemporaryDirectory() as folder:
            for measure in (commands.first_calls, commands.commands, commands.phone_photograph):
                for what, figure in measure(Path(folder)):
                    command_rows.append(f"| {what} | {figure} |")
                    print(command_rows[-1], flush=True)
    if not args.only:
        table = "\n".join([report.HEADER, *(report.rows(*result) for result in results.items())])
        page = PAGE.format(machine=report.machine(), table=table, commands="\n".join(command_rows))
        (DOCS / "benchmark.md").write_text(page, encoding="utf-8")
        report.plot(results, DOCS / "images" / "benchmark.png")


if __name__ == "__main__":
    main()
