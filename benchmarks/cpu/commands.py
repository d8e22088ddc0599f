"""Times the commands end to end, each in a new process, on photographs that come with scikit-image."""

import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import numpy as np
from PIL import Image
from skimage import data

from benchmarks.cpu.contestants import MAT, Case, time_case

ROOT = Path(__file__).parents[2]
STEPS = 16
FIRST_CALL = """
import time, torch, mat_arch
x, seconds = torch.rand(1, 3, 64, 64), []
for _ in range(3):
    start = time.perf_counter()
    net = mat_arch.MAT()
    with torch.set_grad_enabled({train}):
        y = net(x)
    if y.requires_grad:
        y.sum().backward()
    seconds.append(time.perf_counter() - start)
print(seconds[0] - min(seconds))
"""
TIMED_UPSCALE = """
import time
from mat_arch.archs.mat_arch import MAT
from mat_arch.images import reading, writing
from mat_arch.upscale import main

seconds = {}
for owner, name in (reading, "decode"), (MAT, "forward"), (writing, "write_picture"):
    def timed(*arguments, name=name, function=getattr(owner, name)):
        start = time.perf_counter()
        result = function(*arguments)
        seconds[name] = seconds.get(name, 0) + time.perf_counter() - start
        return result
    setattr(owner, name, timed)
main()
print("seconds:", *seconds.values())
"""


def python(*arguments: object, folder: Path, **environment: str) -> tuple[float, str]:
    """Run Python with `arguments` in `folder`, and return the seconds that it took and its output."""
    start = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start, done.stdout + done.stderr


def first_calls(folder: Path) -> Iterator[tuple[str, str]]:
    """Yield (label, result) for the extra time of a process's first call, with a warm and a cold kernel cache."""
    for train in (False, True):
        cache, code = str(folder / f"cache-{train}"), FIRST_CALL.format(train=train)
        outputs = [python("-c", code, folder=folder, NUMBA_CACHE_DIR=cache)[1] for _ in range(4)]
        cold, *warm = (float(output.split()[0]) for output in outputs)
        what = "training step" if train else "inference"
        yield f"First {what} in a process", f"{statistics.median(warm):.2f} s extra, or {cold:.1f} s with a cold cache"


def training_speed(log: str) -> float:
    """Return the median seconds between the lines that `train` logs, one for each iteration."""
    stamps = [datetime.fromisoformat(stamp) for stamp in re.findall(r"^(\S+ \S+) INFO: .*l_pix", log, re.MULTILINE)]
    return statistics.median(np.diff(stamps)).total_seconds()


def commands(folder: Path) -> Iterator[tuple[str, str]]:
    """Yield (label, result) for the time of `prepare`, `train`, `test` and `upscale`."""
    photographs = (data.astronaut(), data.coffee(), data.chelsea(), data.rocket(), data.immunohistochemistry())
    for name in ("small", "large"):
        (folder / name).mkdir()
    for i, photograph in enumerate(photographs):
        Image.fromarray(photograph).save(folder / "small" / f"{i}.png")
        Image.fromarray(np.tile(photograph, (5, 5, 1))[:1356, :2040]).save(folder / "large" / f"{i}.png")

    def command(name: str, *arguments: object) -> tuple[float, str]:
        return python("-m", f"mat_arch.{name}", *arguments, folder=folder)

    yield '`python -c "import torch"`', f"{python('-c', 'import torch', folder=folder)[0]:.1f} s"
    seconds, _ = command("prepare", "train", "large", "datasets/DIV2K")
    yield "`prepare train`, five images of 2040 × 1356, three scales", f"{seconds:.1f} s"
    seconds, _ = command("prepare", "benchmark", "small", "datasets/Set5")
    yield "`prepare benchmark`, five images of about 512 × 512, three scales", f"{seconds:.1f} s"

    # Alternate bare training steps with runs of `train`, so that a drift in the machine's speed affects both.
    bare, full = [], []
    for run in range(3):
        bare += time_case(Case(64, 64, (MAT,), batch=8, train=True), STEPS // 3, np.inf)[0].seconds
        keys = [f"name=run{run}", f"train:total_iter={STEPS}", "logger:print_freq=1", "path:pretrain_network_g=~"]
        full.append(
            training_speed(command("train", "-opt", ROOT / "options/train/MAT_light_x4.yml", "--force_yml", *keys)[1])
        )
    step, share = statistics.median(full), statistics.median(bare) / statistics.median(full)
    yield (
        "`train`, `MAT_light_x4.yml` with its loader and EMA",
        f"{step:.3f} s a step, {share:.0%} of the bare step's speed",
    )

    keys = [f"train:total_iter={3 * STEPS}", "logger:print_freq=1", "datasets:train:batch_size_per_gpu=4"]
    keys += ["datasets:train:gt_size=128", "datasets:train:num_worker_per_gpu=0"]
    _, log = command("train", "-opt", ROOT / "options/train/MAT_light_x2_fast.yml", "--force_yml", *keys)
    yield "`train`, the fast recipe at 4 × 64², with its loader and SOAP", f"{training_speed(log):.3f} s a step"

    weights = "experiments/run0/models/net_g_latest.pth"
    seconds, _ = command(
        "test", "-opt", ROOT / "options/test/MAT_light_x4.yml", "--force_yml", f"path:pretrain_network_g={weights}"
    )
    yield "`test`, ×4, those five images", f"{seconds:.1f} s"
    for source, what in (
        ("datasets/Set5/LRbicx4/0.png", "one image of 128 × 128"),
        ("small", "five images of about 512 × 512"),
    ):
        seconds, _ = command("upscale", source, "-o", f"big-{len(source)}", "--weights", weights)
        yield f"`upscale`, ×4, {what}", f"{seconds:.1f} s"


def phone_photograph(folder: Path) -> Iterator[tuple[str, str]]:
    """Yield (label, result) for `upscale` of a 12-megapixel JPEG to PNG, with the time of each part."""
    Image.fromarray(np.tile(data.coffee(), (8, 7, 1))[:3000, :4000]).save(folder / "phone.jpg", quality=92)
    for scale in (2, 4):
        total, output = python("-c", TIMED_UPSCALE, "phone.jpg", "-o", f"x{scale}.png", "--scale", scale, folder=folder)
        read, network, write = map(float, re.findall("seconds: (.*)", output)[0].split())
        parts = f"reading {read:.1f}, network {network:.1f} ({network / total:.0%}), writing {write:.1f}"
        yield f"`upscale`, ×{scale}, a JPEG of 4000 × 3000", f"{total:.1f} s: {parts}"
