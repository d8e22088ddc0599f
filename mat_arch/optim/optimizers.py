"""Build the optimizer that an option file names: any in `torch.optim`, SOAP, or Muon together with Adam."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from mat_arch.optim.muon import Muon
from mat_arch.optim.soap import SOAP


def build_soap(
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
    """Return SOAP for all parameters. The first layer and the upsampler get their own `lr` and no weight decay."""
    first = next(layer for layer in net.modules() if isinstance(layer, nn.Linear | nn.Conv2d))
    special = {"first_lr": (set(first.parameters()), first_lr), "upsampler_lr": (_upsampler_params(net), upsampler_lr)}
    body, *ends = _param_groups(_trainable_params(net), special)
    groups = [body, *(group | {"weight_decay": 0.0, "lr_factors": {}} for group in ends)]
    return [SOAP(groups, lr, betas, eps, weight_decay, frequency, normalize, lr_factors)]


def build_muon_and_adam(
    net: nn.Module,
    lr: float,
    adam_lr: float = 1e-3,
    momentum: float = 0.95,
    nesterov: bool = True,
    betas: Sequence[float] = (0.9, 0.99),
    weight_decay: float = 0.0,
    upsampler_lr: float | None = None,
) -> list[Optimizer]:
    """Return Muon for the body's linear layers and ungrouped convolutions, and Adam for all other parameters."""
    dense = [
        (name, layer.weight)
        for name, layer in net.named_modules()
        if isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and layer.groups == 1)
    ]
    inner = {weight for name, weight in dense[1:-1] if "upsampl" not in name}
    rest = [param for param in _trainable_params(net) if param not in inner]
    special: dict[str, Any] = {} if upsampler_lr is None else {"upsampler_lr": (_upsampler_params(net), upsampler_lr)}
    beta1, beta2 = betas
    return [
        Muon([param for param in _trainable_params(net) if param in inner], lr, momentum, nesterov, weight_decay),
        torch.optim.Adam(_param_groups(rest, special), adam_lr, (beta1, beta2), fused=True),
    ]


def _trainable_params(net: nn.Module) -> list[nn.Parameter]:
    return [param for param in net.parameters() if param.requires_grad]


def _upsampler_params(net: nn.Module) -> set[nn.Parameter]:
    return {param for name, param in net.named_parameters() if "upsampl" in name}


def _param_groups(params: list[nn.Parameter], special: dict[str, tuple[set[nn.Parameter], float | None]]) -> list[Any]:
    """Return the default parameter group, then one for each entry of `special`: {option key: (members, lr or None)}."""
    groups = []
    for key, (members, lr) in special.items():
        if not (lr is None or (isinstance(lr, int | float) and lr > 0)):
            raise ValueError(f"{key} is {lr!r}, but must be a positive number")
        groups.append({"params": [param for param in params if param in members], **({"lr": lr} if lr else {})})
        params = [param for param in params if param not in members]
    return [{"params": params}, *groups]


_BUILDERS: dict[str, Callable[..., list[Optimizer]]] = {"SOAP": build_soap, "Muon": build_muon_and_adam}
OPTIMIZERS: dict[str, Callable[..., Any]] = {
    name: cls
    for name, cls in vars(torch.optim).items()
    if isinstance(cls, type) and issubclass(cls, Optimizer) and cls is not Optimizer
} | _BUILDERS


def build_optimizers(net: nn.Module, section: dict[str, Any]) -> list[Optimizer]:
    """Return the optimizers that `train.optim_g` describes: two for Muon, and otherwise one."""
    options = dict(section)
    name = options.pop("type")
    if "betas" in options:  # torch rejects an integer, such as the 0 in [0, 0.99].
        options["betas"] = tuple(map(float, options["betas"]))
    if name in _BUILDERS:
        return _BUILDERS[name](net, **options)
    if name == "SparseAdam":
        raise ValueError("SparseAdam takes only sparse gradients, and these are dense. Use Adam.")
    if name in ("Adam", "AdamW") and "foreach" not in options:
        options.setdefault("fused", True)
    return [OPTIMIZERS[name](_trainable_params(net), **options)]


def restore_optimizer(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Load the saved optimizer state. Hyperparameters, such as the learning rate, come from the current options."""
    optimizer.load_state_dict({"state": saved["state"], "param_groups": optimizer.state_dict()["param_groups"]})
    for param, state in optimizer.state.items():
        for key, value in state.items():
            # Fused kernels need the parameter's strides, and `channels_last` may have changed since the save.
            if isinstance(value, torch.Tensor) and value.shape == param.shape and value.stride() != param.stride():
                state[key] = torch.empty_like(param, dtype=value.dtype).copy_(value)
