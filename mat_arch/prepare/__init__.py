"""The `prepare` command: builds training sets and benchmarks from HR images."""

from mat_arch.prepare.cli import main as main
