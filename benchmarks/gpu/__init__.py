"""Checks and benchmarks that need a GPU. Run them all with `python -m benchmarks.gpu`."""
