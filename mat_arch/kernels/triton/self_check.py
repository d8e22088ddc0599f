"""Runs every kernel on a small input, forward and backward, and compares it with the arch file's plain layers."""

import torch
from torch import Tensor, nn

from mat_arch.archs.mat_arch import MAB, Operations
from mat_arch.kernels.triton.layers import attention_block, star_block
from mat_arch.kernels.triton.runtime import has_tensor_cores

# For ‖error‖ / ‖value‖. Rounding leaves half of these or less, and a wrong index leaves about 1.
TOLERANCE = {torch.float32: 5e-5, torch.float16: 1e-2, torch.bfloat16: 8e-2}

# MAT-light's head size, a dense and a dilated range, and whole and partial tiles.
SHAPE, DILATIONS = (1, 7, 11, 20), [1, 2]
CONFIG = {
    "num_feat": 20,
    "num_head": 2,
    "kernel_sizes": [5, 3],
    "mlp_ratio": 2,
    "dw_sizes": [1, 3],
    "qk_scale": None,
    "qkv_bias": True,
    "rel_pos_bias": True,
}


class FusedMAB(MAB):
    """A MAB on the kernels, without asking the chooser, which is waiting for this check."""

    def forward(self, x: Tensor) -> Tensor:
        x = attention_block(x.permute(0, 3, 1, 2), self.norm1, self.attn)
        return star_block(x, self.norm2, self.ffn).permute(0, 2, 3, 1)


def disagreement(device: torch.device) -> str | None:
    """What the kernels get wrong on `device`, in fp32 and in the half precision that suits it, or None."""
    half = torch.bfloat16 if device.type == "cuda" and has_tensor_cores(device) else torch.float16
    for dtype in (torch.float32, half):
        with torch.device("meta"):  # draws nothing from the user's random numbers
            plain, fused = (kind(CONFIG, DILATIONS, Operations()) for kind in (MAB, FusedMAB))
        for name, error in relative_errors(plain, fused, SHAPE, device, dtype).items():
            # The user may have let cuBLAS use TF32, which has the precision of fp16.
            if not error <= max(TOLERANCE[dtype], TOLERANCE[torch.float16]):
                return f"in {dtype} its {name} differs from the torch back end's by {error:.1e}"
    return None


def relative_errors(
    plain: nn.Module, fast: nn.Module, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype
) -> dict[str, float]:
    """How far the result and each gradient of `fast`, under autocast, are from those of `plain`, on seeded noise.

    `plain` runs in fp64 on the CPU, out of reach of TF32 and of whatever may be wrong with the device.
    """
    expected = results(randomise(plain).double(), noise(shape).double(), torch.float64)
    found = results(randomise(fast).to(device), noise(shape).to(device), dtype)
    return {name: float((found[name].cpu() - value).norm() / value.norm()) for name, value in expected.items()}


def results(module: nn.Module, x: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    """The result, and the gradients of its product with noise."""
    leaves = {"input": x.requires_grad_(), **dict(module.named_parameters())}
    with torch.autocast(x.device.type, dtype, enabled=dtype.itemsize == 2):
        y = module(x)
    with torch.autograd.set_multithreading_enabled(False):  # in a fresh thread, cuBLAS warns that it has no context
        gradients = torch.autograd.grad(y, list(leaves.values()), noise(y.shape, seed=1).to(y))
    return {"result": y.detach()} | {f"gradient of {name}": gradients[i] for i, name in enumerate(leaves)}


def randomise(module: nn.Module) -> nn.Module:
    """Give `module` seeded weights on the CPU, large enough that every layer shows in its result."""
    state = {
        name: noise(value.shape, seed=2 + i) / (1 if "rpb" in name else value[0].numel() ** 0.5)
        for i, (name, value) in enumerate(module.state_dict().items())
    }
    module.load_state_dict(state, assign=True)
    return module


def noise(shape: tuple[int, ...], seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu", dtype=torch.float32)
