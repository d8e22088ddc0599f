#!/usr/bin/env bash
# Checks the Numba kernels on aarch64 under qemu-user, with Debian's Python and the aarch64 wheels from PyPI.
#
#   sudo apt-get install qemu-user mmdebstrap
#   tests/aarch64.sh                                        # against the published outputs and gradients
#   tests/aarch64.sh tests/network/test_numba.py -k gelu    # or any other arguments for pytest
#
# With compiling, that takes about half an hour of one core.
# The first run installs into AARCH64_DIR (default: build/aarch64). Delete that folder to install again.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$(realpath -m "${AARCH64_DIR:-build/aarch64}")

if [[ ! -e $root/installed ]]; then
    rm -rf "$root/system" "$root/packages"
    mkdir -p "$root"
    mmdebstrap --variant=extract --architectures=arm64 --include=python3,libstdc++6 trixie "$root/system"
    ln -s usr/lib "$root/system/lib"  # Programs look for their loader there.
    # An older torch, whose aarch64 wheel needs no CUDA libraries. pip would choose its dependencies for x86-64, so they
    # are listed here.
    grep -v '^torch' constraints.txt > "$root/constraints.txt"
    "${PYTHON:-python3}" -m pip install --target "$root/packages" --constraint "$root/constraints.txt" --no-deps \
        --python-version 3.13 --only-binary :all: --platform=manylinux{2014,_2_27,_2_28}_aarch64 \
        torch==2.9.1 filelock fsspec jinja2 markupsafe mpmath networkx sympy typing-extensions \
        numba llvmlite numpy pytest iniconfig packaging pluggy pygments
    touch "$root/installed"
fi

(($#)) || set -- tests/network/test_published.py -k numba --verbose
# Neoverse N1 has NEON but not SVE, like Apple silicon.
export PYTHONPATH=$root/packages
exec qemu-aarch64 -cpu neoverse-n1 -L "$root/system" "$root/system/usr/bin/python3.13" -m pytest "$@"
