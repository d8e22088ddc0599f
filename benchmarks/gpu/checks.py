"""Jobs that check the kernels where the interpreter cannot: on the hardware, at real sizes, and inside graphs."""

from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import triton

import mat_arch
from benchmarks.gpu.jobs import Job, Steps
from benchmarks.gpu.setting import PRESETS, Setting
from mat_arch import MAT
from mat_arch.images.finding import find_images
from mat_arch.kernels.triton.self_check import TOLERANCE, noise, randomise, relative_errors, results

HUGE_SIDE = 4300  # MAT-light's qkv and MSConvStar then hold 3.3 and 2.2 billion values
HUGE_BYTES = 50 * 2**30


def jobs(setting: Setting) -> dict[str, Job]:
    found = {f"check {preset}": partial(without_tf32, accuracy, setting, preset) for preset in PRESETS}
    return found | {
        f"check {job.__name__}": partial(without_tf32, job, setting) for job in (promises, graphs, huge, set5)
    }


def without_tf32(job: Any, *arguments: Any) -> Steps:
    torch.backends.cudnn.allow_tf32 = False
    return job(*arguments)


def require(condition: Any, message: str) -> None:
    """Raise AssertionError with `message` unless `condition` is true."""
    if not condition:
        raise AssertionError(message)


def build_rmag(config: dict[str, Any], backend: str) -> Any:
    """Return an RMAG with a dense and a dilated block, which has every kind of layer that the kernels compute."""
    return MAT(**config | {"num_block": 1, "depth": 2}, backend=backend).body[0]


def feature_shape(module: Any, batch: int, height: int, width: int) -> tuple[int, ...]:
    return batch, module.conv.in_channels, height, width


def accuracy(setting: Setting, preset: str) -> Steps:
    """Check an RMAG's output and all its gradients, and yield the largest relative error for each dtype."""
    worst = {}
    for dtype, tolerance in TOLERANCE.items():
        plain, fast = (build_rmag(setting.config(preset), backend) for backend in ("torch", "triton"))
        shape = feature_shape(plain, *setting.shape(2, 67, 75))
        errors = relative_errors(plain, fast, shape, setting.device, dtype)
        wrong = {name: error for name, error in errors.items() if not error <= tolerance}
        require(not wrong, f"in {dtype}, errors beyond {tolerance}: {wrong}")
        worst[str(dtype)] = max(errors.values())
    yield worst


def promises(setting: Setting) -> Steps:
    """Check that gradients repeat in deterministic mode, a new size compiles nothing, and fp16 stays finite."""
    module = randomise(build_rmag(setting.config("MAT-light"), "triton")).to(setting.device)
    x = noise(feature_shape(module, *setting.shape(8, 67, 75))).to(setting.device)
    with patch.dict("os.environ", CUBLAS_WORKSPACE_CONFIG=":4096:8"):
        torch.use_deterministic_algorithms(True)
        first, second = (results(module, x, torch.float16) for _ in range(2))
        torch.use_deterministic_algorithms(False)
    differing = [name for name in first if not torch.equal(first[name], second[name])]
    require(not differing, f"not repeatable: {differing}")

    compiled = []
    triton.knobs.runtime.jit_cache_hook = lambda **call: compiled.append(call["repr"])
    results(module, noise(feature_shape(module, *setting.shape(1, 96, 128))).to(setting.device), torch.float16)
    require(not compiled, f"a new size compiled {compiled}")

    with torch.no_grad(), torch.autocast(setting.device.type, torch.float16):
        require(module(1e6 * x).isfinite().all(), "fp16 overflowed")
    yield {"passed": True}


@torch.no_grad()
def graphs(setting: Setting) -> Steps:
    """Check that the forward pass never waits for the GPU, compiles as one graph, and replays as a CUDA graph."""
    net = MAT(**setting.config("MAT-light") | {"num_block": 1}, backend=setting.whole_network_backend)
    net.to(setting.device).eval()
    x, other = (torch.rand(1, 3, 70, width, device=setting.device) for width in (90, 101))
    net(x)
    if not setting.rehearsal:
        torch.cuda.set_sync_debug_mode("error")
    net(other)
    if not setting.rehearsal:
        torch.cuda.set_sync_debug_mode("default")
    errors = {}
    for name, forward in (("eager", net), ("compiled", setting.compile(net, fullgraph=True))):
        forward(x)
        replay = setting.graphed(partial(forward, x))
        x.uniform_()
        errors[name] = float((replay() - net(x)).abs().max())
        require(errors[name] < 1e-4, f"the {name} graph is off by {errors[name]}")
    yield errors


def huge(setting: Setting) -> Steps:
    """Check that, beyond 2³¹ elements, a MAB's bottom-right output and its gradients match those on a small crop."""
    if not setting.rehearsal and torch.cuda.get_device_properties(0).total_memory < HUGE_BYTES:
        yield {"skipped": f"it needs {HUGE_BYTES >> 30} GiB"}
    side, crop, corner = (9, 8, 2) if setting.rehearsal else (HUGE_SIDE, 64, 16)
    block = randomise(build_rmag(setting.config("MAT-light"), "triton").mabs[0]).to(setting.device, torch.bfloat16)

    def corner_of(x: torch.Tensor) -> list[torch.Tensor]:
        y = block(x.requires_grad_())[:, -corner:, -corner:].float()
        d_x, *d_weights = torch.autograd.grad(y.square().sum(), [x, *block.parameters()])
        return [y.detach(), d_x[:, -crop:, -crop:].float(), *(gradient.float() for gradient in d_weights)]

    small = noise((1, crop, crop, block.norm1.weight.numel())).to(setting.device, torch.bfloat16)
    expected = corner_of(small.clone())
    yield None
    x = torch.randn(1, side, side, small.shape[3], device=setting.device, dtype=torch.bfloat16)
    x[:, -crop:, -crop:] = small
    errors = [float((a - b).norm() / b.norm()) for a, b in zip(corner_of(x), expected, strict=True)]
    require(all(error <= TOLERANCE[torch.bfloat16] for error in errors), f"the corner is off by {errors}")
    yield {"error": max(errors)}


@torch.no_grad()
def set5(setting: Setting) -> Steps:
    """Check that Set5's PSNR on Y in bf16 is within 0.02 dB of that in fp32."""
    if setting.weights is None or setting.set5 is None:
        yield {"skipped": "it needs --weights and --set5"}
    import numpy as np
    from PIL import Image

    trained = mat_arch.load(setting.weights)
    net = MAT(**trained.config, backend=setting.whole_network_backend).to(setting.device).eval()
    net.load_state_dict(trained.state_dict())
    scale = net.upscale

    def read(folder: str) -> list[torch.Tensor]:
        paths = find_images(setting.set5 / folder)
        require(paths, f"{setting.set5 / folder} has no images")
        arrays = [np.array(Image.open(path).convert("RGB")) for path in paths]
        return [torch.from_numpy(array).to(setting.device).permute(2, 0, 1)[None] / 255 for array in arrays]

    def psnr(low: torch.Tensor, truth: torch.Tensor) -> float:
        difference = ((net(low).clamp(0, 1) * 255).round() / 255 - truth)[0, :, scale:-scale, scale:-scale]
        luma = 65.481 * difference[0] + 128.553 * difference[1] + 24.966 * difference[2]
        return float(-10 * (luma / 255).square().mean().log10())

    pairs = list(zip(read(f"LRbicx{scale}"), read(f"GTmod{scale}"), strict=True))
    full = sum(psnr(*pair) for pair in pairs) / len(pairs)
    with setting.autocast():
        half = sum(psnr(*pair) for pair in pairs) / len(pairs)
    require(abs(full - half) <= 0.02, f"fp32 gives {full:.4f} dB and bf16 {half:.4f} dB")
    yield {"fp32": round(full, 4), "bf16": round(half, 4)}
