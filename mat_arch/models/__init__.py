"""Models that the package registers with BasicSR."""

# BasicSR loads first: importing it registers our classes, which would be a circular import from a module here.
import basicsr  # noqa: F401
