"""Fast back ends for the arch file's operations. `dispatch.py` says what a back end exports."""

from mat_arch.kernels.dispatch import Kernels

__all__ = ["Kernels"]
