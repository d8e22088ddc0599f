"""Optimizers, learning-rate schedules, and the interpolating initialisation."""

# BasicSR loads first: importing it registers our classes, which would be a circular import from a module here.
import basicsr  # noqa: F401
