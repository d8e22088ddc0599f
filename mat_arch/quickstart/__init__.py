"""The `quickstart` command: prepares, trains and tests on the photographs that come with scikit-image."""

from mat_arch.quickstart.cli import main as main
