"""The kernels compile for Turing, Ampere and Hopper, and stay within those GPUs' limits."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks.gpu.builds import SHARED_BYTES, Build
from tests.tiny import ROOT

PRODUCTS = {"linear_forward", "backward_inputs", "backward_weights", "forward", "backward_queries", "backward_keys"}
KERNELS = PRODUCTS | {"strip_table", "norm_backward", "star_gate", "star_taps_backward"}


@pytest.fixture(scope="module")
def targets():
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    printed = subprocess.check_output([sys.executable, "-m", "tests.gpu.build_all"], cwd=ROOT, env=environment)
    found = [json.loads(line) for line in printed.splitlines()]
    assert len(found) == 4
    return [target | {"builds": [Build(*build) for build in target["builds"]]} for target in found]


def test_every_kernel_builds_within_shared_memory(targets):
    for target in targets:
        assert target["preset"] == "widest" or {build.kernel for build in target["builds"]} == KERNELS
        assert [build for build in target["builds"] if build.shared_bytes > SHARED_BYTES[target["arch"]]] == []


def test_a_new_image_size_compiles_nothing(targets):
    assert [target["recompiled"] for target in targets] == [0] * len(targets)


def test_on_hopper_nothing_spills_and_products_use_its_tensor_cores(targets):
    builds = [build for target in targets if target["arch"] == 90 for build in target["builds"]]
    assert [build for build in builds if build.spilled_bytes] == []
    assert {build.products for build in builds if build.kernel in PRODUCTS} == {"wgmma"}
