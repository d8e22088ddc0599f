"""MATModel, which BasicSR's model registry receives, and its parts."""

# Importing BasicSR registers MATModel, so it must not begin in the middle of a module that MATModel needs.
import basicsr  # noqa: F401
