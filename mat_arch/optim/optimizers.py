"""Optimizers by name: those of `torch.optim`, SOAP, and Muon beside Adam."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from mat_arch.optim.muon import Muon
from mat_arch.optim.soap import SOAP


def soap(
    net: nn.Module,
    lr: float,
    first_lr: float | None = None,
    upsampler_lr: float | None = None,
    betas: Sequence[float] = (0.9, 0.99),
    eps: float = 1e-12,
    weight_decay: float = 0.0,
    frequency: int = 10,
    normalize: bool = False,
    lr_factors: dict[str, float] | None = None,
) -> list[Optimizer]:
    """SOAP for every weight. The first layer and the upsampler may have rates of their own, and never decay."""
    first = next(layer for layer in net.modules() if isinstance(layer, nn.Linear | nn.Conv2d))
    rates = {"first_lr": (set(first.parameters()), first_lr), "upsampler_lr": (_upsampler(net), upsampler_lr)}
    body, *ends = _groups(_trained(net), rates)
    groups = [body, *(group | {"weight_decay": 0.0, "lr_factors": {}} for group in ends)]
    return [SOAP(groups, lr, betas, eps, weight_decay, frequency, normalize, lr_factors)]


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
    rest = [param for param in _trained(net) if param not in inner]
    groups = _groups(rest, {} if upsampler_lr is None else {"upsampler_lr": (_upsampler(net), upsampler_lr)})
    first, second = betas
    return [
        Muon([param for param in _trained(net) if param in inner], lr, momentum, nesterov, weight_decay),
        torch.optim.Adam(groups, adam_lr, (first, second), fused=True),
    ]


def _trained(net: nn.Module) -> list[nn.Parameter]:
    return [param for param in net.parameters() if param.requires_grad]


def _upsampler(net: nn.Module) -> set[nn.Parameter]:
    return {param for name, param in net.named_parameters() if "upsampl" in name}


def _groups(params: list[nn.Parameter], rates: dict[str, tuple[set[nn.Parameter], float | None]]) -> list[Any]:
    """A group of the other `params`, then one for each key of `rates`, which has its members and perhaps a rate."""
    groups = []
    for key, (members, rate) in rates.items():
        if not (rate is None or (isinstance(rate, int | float) and rate > 0)):
            raise ValueError(f"{key} is {rate!r}, but must be a positive number")
        groups.append({"params": [param for param in params if param in members], **({"lr": rate} if rate else {})})
        params = [param for param in params if param not in members]
    return [{"params": params}, *groups]


_OF_A_NETWORK: dict[str, Callable[..., list[Optimizer]]] = {"SOAP": soap, "Muon": muon_and_adam}
OPTIMIZERS: dict[str, Callable[..., Any]] = {
    name: kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, Optimizer) and kind is not Optimizer
} | _OF_A_NETWORK


def build_optimizers(net: nn.Module, section: dict[str, Any]) -> list[Optimizer]:
    """What `train.optim_g` describes: one optimizer, or Muon's two."""
    options = dict(section)
    name = options.pop("type")
    if "betas" in options:  # torch refuses the 0 in [0, 0.99].
        options["betas"] = tuple(map(float, options["betas"]))
    if name in _OF_A_NETWORK:
        return _OF_A_NETWORK[name](net, **options)
    if name == "SparseAdam":
        raise ValueError("SparseAdam takes only sparse gradients, and these are dense. Use Adam.")
    if name in ("Adam", "AdamW") and "foreach" not in options:
        options.setdefault("fused", True)
    return [OPTIMIZERS[name](_trained(net), **options)]


def restore_optimizer(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Take up the saved moments. Rates and other settings stay as the options give them now."""
    optimizer.load_state_dict({"state": saved["state"], "param_groups": optimizer.state_dict()["param_groups"]})
    for param, state in optimizer.state.items():
        for key, value in state.items():
            # Fused kernels walk memory in order, and `channels_last` may have changed since the save.
            if isinstance(value, torch.Tensor) and value.shape == param.shape and value.stride() != param.stride():
                state[key] = torch.empty_like(param, dtype=value.dtype).copy_(value)
