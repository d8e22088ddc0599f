"""Models that the package registers with BasicSR."""

# Import BasicSR first: that registers our classes, which would be a circular import if a submodule triggered it.
import basicsr  # noqa: F401
