"""The `analyze` command: the paper's tables and figures, for MAT and any other registered network."""

from mat_arch.analyze.cli import main as main
