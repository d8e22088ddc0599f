"""Compiles the Triton kernels without a GPU, and prints the registers and shared memory that each needs.

    python -m benchmarks.gpu.builds --arch 90 --preset MAT-light --dtype bfloat16

The real layers run forward and backward on CPU tensors, with a driver that compiles each launch and runs nothing. So
the binaries are the ones that a GPU would be given.
"""

import argparse
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.gpu.setting import PRESETS
from mat_arch import MAT
from mat_arch.kernels import triton as backend
from mat_arch.kernels.triton.runtime import has_tensor_cores

SHARED_BYTES = {75: 64 * 1024, 80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}  # the limit per thread block


class Build(NamedTuple):
    kernel: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    products: str  # the instruction that multiplies matrices


@contextmanager
def building(arch: int) -> Iterator[dict[str, Any]]:
    """Make launches only compile, for sm_`arch`. Yield a dict that collects the distinct binaries by hash."""
    binaries: dict[str, Any] = {}
    run = triton.JITFunction.run

    def compile_only(self, *arguments, warmup, **keywords):
        binary = run(self, *arguments, warmup=True, **keywords)
        binaries[binary.hash] = binary

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: arch,  # Triton keeps a target and binaries for each device
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", arch, 32),
        )
    )
    has_tensor_cores.cache_clear()
    with patch.object(triton.JITFunction, "run", compile_only):
        yield binaries


def train_step(config: dict[str, Any], dtype: torch.dtype, shape: tuple[int, int, int], blocks: int = 2) -> None:
    """Run the kernels of an RMAG forward and backward. Of its `blocks` MABs, the first is dense, the second dilated."""
    group = MAT(**config | {"num_block": 1, "depth": blocks}, backend="torch").body[0]
    x = torch.zeros(shape[0], group.conv.in_channels, *shape[1:], requires_grad=True)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        x = backend.local_block(x, group.lab)
        for block in group.mabs:
            x = backend.star_block(backend.attention_block(x, block.norm1, block.attn), block.norm2, block.ffn)
    x.backward(x.detach())


def describe(binary: Any) -> Build:
    """Return a compiled kernel's use of registers and memory, and its matrix instruction."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(binary.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0])
    ptx = binary.asm["ptx"]
    products = "wgmma" if "wgmma.mma" in ptx else "mma" if "mma.sync" in ptx else "-"
    return Build(binary.name, registers, stack, binary.metadata.shared, products)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", type=int, choices=SHARED_BYTES, default=90)
    parser.add_argument("--preset", choices=PRESETS, default="MAT-light")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="bfloat16")
    args = parser.parse_args()
    with building(args.arch) as binaries:
        train_step(PRESETS[args.preset], getattr(torch, args.dtype), (1, 64, 64))
    print(f"{'kernel':20} registers  spilled bytes  shared bytes (of {SHARED_BYTES[args.arch]})  products")
    for build in map(describe, binaries.values()):
        print("{:20} {:9} {:14} {:25}  {}".format(*build))


if __name__ == "__main__":
    main()
