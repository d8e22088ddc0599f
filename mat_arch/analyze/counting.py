"""Counting any network's parameters and Multi-Adds, by the rule that reproduces the paper's numbers."""

import math
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from mat_arch.analyze.models import AnalyzedModel
from mat_arch.archs.mat_arch import Operations

# The Multi-Adds that the paper counts for each input element of LayerNorm and softmax.
_EXTRAS = {torch.ops.aten.native_layer_norm: 5, torch.ops.aten._softmax: 1, torch.ops.aten._safe_softmax: 1}


class MultiAdds(NamedTuple):
    """`products` counts convolutions, linear layers and attention. `total` adds LayerNorms and softmaxes."""

    products: int
    total: int


class _CountingOperations(Operations):
    """Counts the windows of Eq. 2 and 4, and not the larger tiles that a back end computes them in."""

    def __init__(self) -> None:
        self.products = self.logits = 0

    def attention(self, *arguments: Any) -> Tensor:
        qkv, _, sizes, _, heads, _ = arguments
        logits = math.prod(qkv.shape[:3]) * (heads // len(sizes)) * sum(size**2 for size in sizes)
        self.logits += logits
        self.products += 2 * logits * (qkv.shape[3] // (3 * heads))
        return qkv[..., : qkv.shape[3] // 3]


def count_parameters(model: AnalyzedModel) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def count_multi_adds(model: AnalyzedModel, height: int, width: int) -> MultiAdds:
    """Return the Multi-Adds of a forward pass on one input of `height` × `width` pixels."""
    shape = 1, model.channels, height, width
    try:
        return _count(model, shape, "meta")  # The meta device computes only shapes, which is fast.
    except RuntimeError:  # The network reads tensor values, or holds tensors that `.to()` does not move.
        return _count(model, shape, "cpu")


def _count(model: AnalyzedModel, shape: Sequence[int], device: str) -> MultiAdds:
    model, ops = deepcopy(model).to(device), _CountingOperations()
    for module in model.modules():
        if hasattr(vars(module).get("ops"), "chain"):
            vars(module)["ops"] = ops
    formulas = {op: lambda x, *_, each=each, **__: 2 * each * math.prod(x) for op, each in _EXTRAS.items()}
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False, custom_mapping=formulas) as mode:
        model(torch.zeros(shape, device=device))
    counts = {op: flops // 2 for op, flops in mode.get_flop_counts().get("Global", {}).items()}
    products = sum(count for op, count in counts.items() if op not in _EXTRAS)
    return MultiAdds(products + ops.products, sum(counts.values()) + ops.products + ops.logits)
