name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: .ci/run
        env:
          PIP_NO_CACHE_DIR: "1"  # A second copy of torch's CUDA libraries would crowd the runner's disk.

  # This job has never run. It takes the tests that need neither `make` nor Unix's processes and signals.
  other-systems:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest]
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: python -m pip install --constraint constraints.txt --editable . pytest
      - run: python -m mat_arch.install_basicsr
      - run: >-
          python -m pytest tests/test_commands.py tests/test_other_systems.py tests/test_quickstart.py
          tests/network/test_published.py tests/network/test_without_masks.py
