"""Losses that the package registers with BasicSR."""
