"""Muon (Jordan et al., 2024): momentum whose update is made nearly orthogonal before it is applied."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

_COEFFICIENTS = 3.4445, -4.7750, 2.0315  # Jordan's: five steps bring singular values to between 0.7 and 1.2.
_STEPS = 5
_ADAM_RMS = 0.2  # Updates are scaled to the RMS of Adam's, so that learning rates carry over (Liu et al., 2025).


def orthogonalize(matrices: Tensor) -> Tensor:
    """Approximately orthogonalize (batch, rows, columns) matrices, rows ≤ columns, by Newton–Schulz iteration."""
    a, b, c = _COEFFICIENTS
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    for _ in range(_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """Unlike torch's Muon, this flattens convolutions to (out_channels, -1) and batches weights of the same shape."""

    def __init__(self, params: Iterable[Tensor], lr: float, momentum: float, nesterov: bool, weight_decay: float):
        if not 0 <= momentum < 1:
            raise ValueError(f"momentum is {momentum}, but must be at least 0 and below 1")
        super().__init__(params, {"lr": lr, "momentum": momentum, "nesterov": nesterov, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for param in group["params"]:
                if param.grad is not None:
                    by_shape[param.shape].append(param)
                    if not self.state[param]:
                        self.state[param]["momentum_buffer"] = torch.zeros_like(param)
            for shape, params in by_shape.items():
                grads = [param.grad for param in params]
                buffers = [self.state[param]["momentum_buffer"] for param in params]
                torch._foreach_lerp_(buffers, grads, 1 - group["momentum"])
                updates = torch.stack(buffers)
                if group["nesterov"]:
                    updates = torch.stack(grads).lerp_(updates, group["momentum"])
                updates = updates.flatten(2)
                rows, columns = updates.shape[1:]
                updates = orthogonalize(updates.mT).mT if rows > columns else orthogonalize(updates)
                if group["weight_decay"]:
                    torch._foreach_mul_(params, 1 - group["lr"] * group["weight_decay"])
                step_size = group["lr"] * _ADAM_RMS * max(rows, columns) ** 0.5
                torch._foreach_add_(params, updates.reshape(-1, *shape).unbind(), alpha=-step_size)
