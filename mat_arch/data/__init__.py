"""Datasets that the package registers with BasicSR, their sampler and their checks."""

# BasicSR loads first: importing it registers our classes, which would be a circular import from a module here.
import basicsr  # noqa: F401
