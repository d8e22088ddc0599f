"""Second derivatives for layers that ran on kernels, which have only first ones.

Whether a backward pass will itself be differentiated is not known until it starts. If it is, the layer runs again in
plain torch, and the kernel's own backward pass is given no gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn


def is_wanted(y: Tensor) -> bool:
    """Return whether `y` may be differentiated twice. A compiled graph never is."""
    return y.requires_grad and not torch.compiler.is_compiling()


def for_function(y: Tensor, plain: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Return `y`, which a kernel computed, with the second derivatives of the equal `plain(*inputs)`."""
    return _PlainIfNeeded.apply(y, plain, *inputs)


def for_layers(y: Tensor, x: Tensor, layers: Sequence[nn.Module], residual: Tensor | None) -> Tensor:
    """Return `y` with the second derivatives of `x` passed through `layers`, plus `residual`."""
    states = [_tensors_of(layer) for layer in layers]
    names = [list(state) for state in states]

    def plain(x: Tensor, *tensors: Tensor) -> Tensor:
        rest = iter(tensors)
        for layer, keys in zip(layers, names, strict=True):
            x = torch.func.functional_call(layer, {key: next(rest) for key in keys}, x, tie_weights=False)
        return sum(rest, x)

    tensors = [tensor for state in states for tensor in state.values()]
    return for_function(y, plain, x, *tensors, *([] if residual is None else [residual]))


def _tensors_of(layer: nn.Module) -> dict[str, Tensor]:
    """Return the weights of `layer` by name. In a replica of `DataParallel`, they are plain attributes."""
    return {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, part in layer.named_modules()
        for name, value in (part._parameters or vars(part)).items()
        if isinstance(value, Tensor)
    }


class _PlainIfNeeded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, plain: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        device = y.device.type
        ctx.plain, ctx.autocast = plain, (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        ctx.save_for_backward(*inputs)
        return y.detach()  # `y` itself would come back as a view that cannot be changed in place.

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        is_batched = torch._C._are_functorch_transforms_active() or torch._C._functorch.is_legacy_batchedtensor(dy)
        if not (torch.is_grad_enabled() or is_batched):
            return dy, *[None] * (len(ctx.needs_input_grad) - 1)
        with torch.autocast(*ctx.autocast):  # Inside `vjp`, as in any transform, `auto` runs no kernel.
            y, pull_back = torch.func.vjp(ctx.plain, *ctx.saved_tensors)[:2]
        return None, None, *pull_back(dy.to(y.dtype))
