#!/usr/bin/env bash
# Builds NATTEN 0.17.5, which the paper's code runs on, into build/natten-0.17.5 for `python -m benchmarks.cpu`.
# It needs cmake and a C++20 compiler, and takes a few minutes.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
pip=("$root/.venv/bin/python" -m pip)
source=$(mktemp -d)
trap 'rm -rf "$source"' EXIT

"${pip[@]}" download --no-deps --no-build-isolation --no-binary natten --dest "$source" natten==0.17.5
tar -xf "$source"/*.tar.gz -C "$source" --strip-components 1
cd "$source"

# Current torch needs C++20, and has dropped a name that NATTEN imports.
sed -i 's/CXX_STD "17"/CXX_STD "20"/; s/-std=c++17/-std=c++20/' csrc/CMakeLists.txt
sed -i 's/^from torch.cuda import _device_t/_device_t = int/' src/natten/*.py src/natten/*/*.py
# NATTEN asks for the GPU's generation on import, even without a GPU.
sed -i 's/= torch.cuda.get_device_capability(device_index)/& if torch.cuda.is_available() else (0, 0)/' \
  src/natten/*/*.py

CMAKE_BUILD_TYPE=Release "${pip[@]}" install --no-deps --no-build-isolation --upgrade --target "$root/build/natten-0.17.5" .
