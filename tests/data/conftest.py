"""Importing BasicSR registers the datasets, so it comes before any of them."""

import mat_arch.models  # noqa: F401
