"""SOAP (Vyas et al., 2024): Adam, along the eigenvectors of each weight's gradient covariances.

Neighbouring pixels are nearly alike, so a few directions hold most of every gradient. Detail is learned in the others.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

_COLOURS = 3  # A convolution with no more inputs than this has them turned together with its taps.
_KINDS = "conv", "channel", "position"


def _axes(shape: torch.Size) -> tuple[list[int], list[int]]:
    """The shape that a weight is seen in, and the axes to turn, counted from 1."""
    if len(shape) == 4:  # A convolution. Its taps are an axis of their own, which keeps every basis small.
        outputs, inputs, taps = shape[0], shape[1], shape[2] * shape[3]
        sizes = [outputs, inputs, taps] if inputs > _COLOURS else [outputs, inputs * taps]
    else:
        sizes = list(shape)
    sizes = [size for size in sizes if size > 1]
    # Depth-wise filters and the heads' position biases have nothing to do with each other.
    apart = len(shape) == 3 or (len(shape) == 4 and shape[1] == 1)
    return sizes, list(range(1 + apart, len(sizes) + 1)) if len(sizes) > 1 else []


def _factor(shape: torch.Size, factors: dict[str, float]) -> float:
    """Of the rate, for the kind of weight that has this shape."""
    if len(shape) == 3:
        return factors.get("position", 1)
    if len(shape) == 1 or (len(shape) == 4 and shape[1] == 1):
        return factors.get("channel", 1)
    return factors.get("conv", 1) if shape[2:].numel() > 1 else 1


def _turned(x: Tensor, bases: dict[int, Tensor], back: bool = False) -> Tensor:
    for axis, basis in bases.items():
        x = x.movedim(axis, -1)
        x = (x.reshape(len(x), -1, x.shape[-1]) @ (basis.mT if back else basis)).view(x.shape).movedim(-1, axis)
    return x


class SOAP(torch.optim.Optimizer):
    """The bases follow the covariances every `frequency` steps. The first step only finds them.

    All weights of a shape are treated at once, and the first of them holds the state of all. That is why kinds of
    weight have `lr_factors` and not groups: a saved state fits whatever the factors are.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        betas: Sequence[float],
        eps: float,
        weight_decay: float,
        frequency: int,
        normalize: bool = False,
        lr_factors: dict[str, float] | None = None,
    ) -> None:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas is {list(betas)}, but must be two numbers, at least 0 and below 1")
        if not (frequency >= 1 and eps > 0 and weight_decay >= 0):
            raise ValueError("frequency must be at least 1, eps positive and weight_decay not negative")
        if not isinstance(normalize, bool):
            raise ValueError(f"normalize is {normalize!r}, but must be true or false")
        factors = {} if lr_factors is None else lr_factors
        if not isinstance(factors, dict) or not all(
            kind in _KINDS and isinstance(factor, int | float) and factor > 0 for kind, factor in factors.items()
        ):
            raise ValueError(f"lr_factors is {factors!r}, but must give positive numbers to any of {', '.join(_KINDS)}")
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "frequency": frequency}
        super().__init__(params, settings | {"normalize": normalize, "lr_factors": dict(factors)})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for params, stacked in _gradients(group):
                shape = params[0].shape
                sizes, axes = _axes(shape)
                grad, state = stacked.reshape(len(params), *sizes), self.state[params[0]]
                if not state:
                    state |= _first_state(grad, axes, group["betas"][1])
                    continue
                state["step"] += 1
                if group["weight_decay"] and axes:
                    torch._foreach_mul_(params, 1 - group["lr"] * group["weight_decay"])
                update = _adam_in_bases(grad, state, group).reshape(len(params), *shape)
                torch._foreach_add_(params, update.unbind(), alpha=-group["lr"] * _factor(shape, group["lr_factors"]))
                for axis in axes:
                    state["covariances"][axis].lerp_(_covariance(grad, axis), 1 - group["betas"][1])
                    if state["step"] < group["frequency"] or state["step"] % group["frequency"] == 0:
                        _follow(state, axis)


def _gradients(group: dict[str, Any]) -> list[tuple[list[Tensor], Tensor]]:
    """The weights of each shape, with their gradients stacked."""
    by_shape = defaultdict(list)
    for param in group["params"]:
        by_shape[param.shape].append(param)
    stacks = [
        torch.stack([torch.zeros_like(param) if param.grad is None else param.grad for param in params])
        for params in by_shape.values()
    ]
    if group["normalize"] and stacks:
        torch._foreach_div_(stacks, torch.nn.utils.get_total_norm(stacks) + group["eps"])
    return list(zip(by_shape.values(), stacks, strict=True))


def _covariance(grad: Tensor, axis: int) -> Tensor:
    rows = grad.movedim(axis, 1).flatten(2)
    return rows @ rows.mT


def _first_state(grad: Tensor, axes: list[int], beta: float) -> dict[str, Any]:
    covariances = {axis: _covariance(grad, axis) * (1 - beta) for axis in axes}
    # A NaN is for the check of the loss to report.
    vectors = {axis: torch.linalg.eigh(each.nan_to_num().double())[1] for axis, each in covariances.items()}
    return {
        "step": 0,
        "mean": torch.zeros_like(grad),
        "square": torch.zeros_like(grad),  # Of the gradient in the bases.
        "covariances": covariances,
        "bases": {axis: each.flip(2).to(grad.dtype) for axis, each in vectors.items()},
    }


def _adam_in_bases(grad: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
    (first, second), step, bases = group["betas"], state["step"], state["bases"]
    mean = state["mean"].lerp_(grad, 1 - first) / (1 - first**step)
    square = state["square"].lerp_(_turned(grad, bases).square(), 1 - second) / (1 - second**step)
    return _turned(_turned(mean, bases) / (square.sqrt_() + group["eps"]), bases, back=True)


def _follow(state: dict[str, Any], axis: int) -> None:
    """One step of orthogonal iteration, with the vectors and their second moments sorted by eigenvalue."""
    basis = state["bases"][axis]
    image = state["covariances"][axis] @ basis
    order = (basis * image).sum(1).argsort(descending=True)
    image /= image.abs().amax((1, 2), keepdim=True).clamp(min=torch.finfo(image.dtype).tiny)
    state["bases"][axis] = torch.linalg.qr(image.take_along_dim(order[:, None], 2)).Q
    square = state["square"].movedim(axis, 1)
    square.copy_(square.take_along_dim(order.view(*order.shape, *[1] * (square.dim() - 2)), 1))
