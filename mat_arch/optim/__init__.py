"""Optimizers, learning-rate schedules, and the interpolating initialisation."""

# Import BasicSR first: that registers our classes, which would be a circular import if a submodule triggered it.
import basicsr  # noqa: F401
