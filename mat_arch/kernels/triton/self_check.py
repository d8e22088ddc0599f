"""Runs every kernel on a small input, forward and backward, and compares it with the arch file's plain layers."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from mat_arch.archs.mat_arch import MAB, Operations
from mat_arch.kernels.triton.layers import attention_block, star_block
from mat_arch.kernels.triton.runtime import has_tensor_cores

# For ‖error‖ / ‖value‖. Rounding leaves a third of these or less, and a wrong index leaves about 1.
TOLERANCE = {torch.float32: 5e-5, torch.float16: 1e-2, torch.bfloat16: 8e-2}
# MAT-light's head size, a dense and a dilated range, more than one tile, and a part of a tile at both borders.
SMALL = {"num_feat": 20, "num_head": 2, "kernel_sizes": [5, 3], "mlp_ratio": 2, "dw_sizes": [1, 3]}
DILATIONS, SHAPE = [1, 2], (1, 7, 11)


def block_errors(
    config: dict[str, Any], dilations: list[int], shape: tuple[int, ...], device: torch.device, dtype: torch.dtype
) -> dict[str, float]:
    """The relative error of a MAB's result and of each gradient, on (B, H, W) = `shape` of seeded noise.

    The reference is in fp64 on the CPU, out of reach of TF32 and of whatever may be wrong with the device.
    """
    generator = torch.Generator().manual_seed(0)
    with torch.device("meta"):  # draws no random numbers from the user's generator
        block = MAB({"qk_scale": None, "qkv_bias": True, "rel_pos_bias": True} | config, dilations, Operations())

    def noise(*sizes: int) -> Tensor:
        return torch.randn(sizes, generator=generator, device="cpu", dtype=torch.float32)

    state = {name: noise(*value.shape) for name, value in block.state_dict().items()}
    state = {name: value / (1 if "rpb" in name else value[0].numel() ** 0.5) for name, value in state.items()}
    block.load_state_dict(state, assign=True)
    x, cotangent = noise(*shape, config["num_feat"]), noise(*shape, config["num_feat"])

    def fused(block: Any, x: Tensor) -> Tensor:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            x = attention_block(x.permute(0, 3, 1, 2), block.norm1, block.attn)
            return star_block(x, block.norm2, block.ffn).permute(0, 2, 3, 1)

    expected = _results(MAB.forward, deepcopy(block).double(), x.double(), cotangent.double())
    found = _results(fused, block.to(device), x.to(device), cotangent.to(device))
    return {name: float((found[name].cpu() - value).norm() / value.norm()) for name, value in expected.items()}


def _results(forward: Callable[..., Tensor], block: nn.Module, x: Tensor, cotangent: Tensor) -> dict[str, Tensor]:
    leaves = {"input": x.requires_grad_(), **dict(block.named_parameters())}
    y = forward(block, x)
    gradients = torch.autograd.grad(y, list(leaves.values()), cotangent)
    return {"result": y.detach()} | {f"gradient of {name}": gradients[i] for i, name in enumerate(leaves)}


def disagreement(device: torch.device) -> str | None:
    """What the kernels get wrong on `device`, in fp32 and in the half precision that suits it, or None."""
    half = torch.bfloat16 if device.type == "cuda" and has_tensor_cores(device) else torch.float16
    for dtype in (torch.float32, half):
        for name, error in block_errors(SMALL, DILATIONS, SHAPE, device, dtype).items():
            # The user may have let cuBLAS use TF32, which has the precision of fp16.
            if not error <= max(TOLERANCE[dtype], TOLERANCE[torch.float16]):
                return f"in {dtype} its {name} differs from the torch back end's by {error:.1e}"
    return None
