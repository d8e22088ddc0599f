"""Optimizers by name: those of `torch.optim`, and Muon beside Adam."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from mat_arch.models.muon import Muon


def muon_and_adam(
    net: nn.Module,
    lr: float,
    adam_lr: float = 1e-3,
    momentum: float = 0.95,
    nesterov: bool = True,
    betas: Sequence[float] = (0.9, 0.99),
    weight_decay: float = 0.0,
    upsampler_lr: float | None = None,
) -> list[Optimizer]:
    """Muon for the linear layers and dense convolutions between the first one and the upsampler, Adam for the rest."""
    dense = [
        (name, layer.weight)
        for name, layer in net.named_modules()
        if isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and layer.groups == 1)
    ]
    inner = {weight for name, weight in dense[1:-1] if "upsampl" not in name}
    trained = [param for param in net.parameters() if param.requires_grad]
    groups: list[dict[str, Any]] = [{"params": [param for param in trained if param not in inner]}]
    if upsampler_lr is not None:
        if not upsampler_lr > 0:
            raise ValueError(f"upsampler_lr is {upsampler_lr}, but must be positive")
        head = {param for name, param in net.named_parameters() if "upsampl" in name}
        groups = [
            {"params": [param for param in groups[0]["params"] if param not in head]},
            {"params": [param for param in trained if param in head], "lr": upsampler_lr},
        ]
    first, second = betas
    return [
        Muon([param for param in trained if param in inner], lr, momentum, nesterov, weight_decay),
        torch.optim.Adam(groups, adam_lr, (first, second), fused=True),
    ]


OPTIMIZERS: dict[str, Callable[..., Any]] = {
    name: kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, Optimizer) and kind is not Optimizer
} | {"Muon": muon_and_adam}


def build_optimizers(net: nn.Module, section: dict[str, Any]) -> list[Optimizer]:
    """What `train.optim_g` describes: one optimizer, or Muon's two."""
    options = dict(section)
    name = options.pop("type")
    if "betas" in options:  # torch refuses the 0 in [0, 0.99].
        options["betas"] = tuple(map(float, options["betas"]))
    if name == "Muon":
        return muon_and_adam(net, **options)
    if name == "SparseAdam":
        raise ValueError("SparseAdam takes only sparse gradients, and these are dense. Use Adam.")
    if name in ("Adam", "AdamW") and "foreach" not in options:
        options.setdefault("fused", True)
    return [OPTIMIZERS[name]([param for param in net.parameters() if param.requires_grad], **options)]


def restore_optimizer(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Take up the saved moments. Rates and other settings stay as the options give them now."""
    optimizer.load_state_dict({"state": saved["state"], "param_groups": optimizer.state_dict()["param_groups"]})
    for param, state in optimizer.state.items():
        for key, value in state.items():
            # Fused kernels walk memory in order, and `channels_last` may have changed since the save.
            if isinstance(value, torch.Tensor) and value.shape == param.shape and value.stride() != param.stride():
                state[key] = torch.empty_like(param, dtype=value.dtype).copy_(value)
