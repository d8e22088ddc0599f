"""Multi-Adds of any network, by the rule that gives the paper's figures."""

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

# What the paper counts beside the products, for each element of the operator's input.
_EXTRAS = {torch.ops.aten.native_layer_norm: 5, torch.ops.aten._softmax: 1, torch.ops.aten._safe_softmax: 1}


class MultiAdds(NamedTuple):
    """`products` are those of convolutions, linear layers and attention. `total` adds LayerNorms and softmaxes."""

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


def count_parameters(subject: AnalyzedModel) -> int:
    return sum(parameter.numel() for parameter in subject.parameters())


def count_multi_adds(subject: AnalyzedModel, height: int, width: int) -> MultiAdds:
    """For one input of `height` × `width` pixels."""
    shape = 1, subject.channels, height, width
    try:
        return _count(subject, shape, "meta")  # Shapes alone, at no cost.
    except RuntimeError:  # The network looks at its values, or keeps tensors that do not follow it to a device.
        return _count(subject, shape, "cpu")


def _count(subject: AnalyzedModel, shape: Sequence[int], device: str) -> MultiAdds:
    subject, ops = deepcopy(subject).to(device), _CountingOperations()
    for module in subject.modules():
        if hasattr(vars(module).get("ops"), "chain"):
            vars(module)["ops"] = ops
    formulas = {op: lambda x, *_, each=each, **__: 2 * each * math.prod(x) for op, each in _EXTRAS.items()}
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False, custom_mapping=formulas) as mode:
        subject(torch.zeros(shape, device=device))
    counts = {op: flops // 2 for op, flops in mode.get_flop_counts().get("Global", {}).items()}
    products = sum(count for op, count in counts.items() if op not in _EXTRAS)
    return MultiAdds(products + ops.products, sum(counts.values()) + ops.products + ops.logits)
