"""Benchmarks MAT against other networks on a CPU. Run `python -m benchmarks.cpu`."""
