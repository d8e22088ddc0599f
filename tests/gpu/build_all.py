"""Prints the ahead-of-time builds as JSON. It runs in its own process, because Triton's interpreter must be off."""

import json

import torch

from benchmarks.gpu.builds import building, describe, train_step
from benchmarks.gpu.setting import PRESETS
from mat_arch.kernels.triton import attention

# Each architecture and dtype once. The widest network goes to the GPU with the least shared memory.
TARGETS = [(75, "MAT", torch.float32), (80, "MAT-light", torch.float16), (90, "MAT-light", torch.bfloat16)]


def record(arch, preset, binaries, **more):
    print(json.dumps({"arch": arch, "preset": preset, "builds": [describe(b) for b in binaries.values()], **more}))


for arch, preset, dtype in TARGETS:
    with building(arch) as binaries:
        train_step(PRESETS[preset], dtype, (1, 69, 71))
        count = len(binaries)
        train_step(PRESETS[preset], dtype, (2, 80, 96))  # Triton would specialise on these multiples of 16
    record(arch, preset, binaries, recompiled=len(binaries) - count)

with building(75) as binaries:  # the widest head in the widest dtype, on the smallest GPU
    leaves = [torch.zeros(shape, requires_grad=True) for shape in ((1, 31, 31, 192), (1, 61, 61))]
    attention(leaves[0], leaves[1:], [31], [1], 1, 1.0).sum().backward()
record(75, "widest", binaries, recompiled=0)
