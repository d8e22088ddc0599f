"""Fast back ends for the arch file's operations. `chooser.py` says what a back end exports."""

from mat_arch.kernels.chooser import Kernels

__all__ = ["Kernels"]
