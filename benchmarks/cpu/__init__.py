"""MAT beside its peers on a CPU. Run `python -m benchmarks.cpu`."""
