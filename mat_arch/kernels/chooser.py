"""Picks the back end for each call, and falls back to the arch file's plain operations.

A back end is a module in this package that exports

- `device_refusal(device)` and `refusal(dtype, head_dim, biased)`: why it cannot run, or None;
- `attention`, with the arguments of `multi_range_attention` in the arch file;
- optionally, fused layers on (B, C, H, W) tensors of any strides: `attention_block(x, norm, attn)`,
  `star_block(x, norm, ffn)`, `local_block(x, lab)` and `conv(x, layer, residual)`. They are given only layers that
  `fusion.py` found to be as published.
"""

import warnings
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from mat_arch.errors import InputError
from mat_arch.kernels import fusion
from mat_arch.kernels.edits import edited_operations, published_forwards

BACKENDS = ("auto", "torch", "numba", "triton", "natten")
AUTO = {"cpu": "numba", "cuda": "triton"}

_refusals: dict[tuple[str, torch.device], str | None] = {}


def _device_refusal(name: str, device: torch.device, warn: bool) -> str | None:
    """Why a back end cannot run on a device. It is asked once, for asking may compile and run kernels."""
    if (name, device) not in _refusals:
        try:
            reason = import_module(f"mat_arch.kernels.{name}").device_refusal(device)
        except ImportError as error:
            reason = f"it cannot be imported ({error}): pip install {name}"
        _refusals[name, device] = reason
        if reason and warn:
            warnings.warn(f"MAT uses the slower torch back end on {device}, and not {name}: {reason}", stacklevel=1)
    return _refusals[name, device]


# What `torch.compiler.assume_constant_result` does, less the second that it takes to import the compiler.
_device_refusal._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _module(name: str) -> ModuleType:
    """Import statements, because `torch.compile` cannot trace `import_module`."""
    if name == "numba":
        import mat_arch.kernels.numba as numba

        return numba
    if name == "triton":
        import mat_arch.kernels.triton as triton

        return triton
    import mat_arch.kernels.natten as natten

    return natten


def _output_shape(x: Tensor, layer: nn.Conv2d) -> tuple[int, ...]:
    return x.shape[0], layer.out_channels, *x.shape[2:]


class Kernels:
    """The arch file's `Operations` on a fast back end. `namespace` holds the globals of that file, or of its copy."""

    def __init__(self, backend: str, plain: Any, namespace: dict[str, Any]) -> None:
        if backend not in BACKENDS:
            raise InputError(f"backend is {backend!r}, but must be one of {', '.join(BACKENDS)}")
        self.backend, self.plain = backend, plain
        self.published = published_forwards(namespace)
        self.edited = edited_operations(namespace)
        if self.edited:
            cause = f"{', '.join(self.edited)} in {namespace['__file__']} differs from what the kernels compute"
            if backend != "auto":
                raise InputError(f"backend is {backend!r}, but {cause}: use auto or torch")
            warnings.warn(f"MAT uses the slower torch back end: {cause}", stacklevel=1)

    def attention(
        self, qkv: Tensor, biases: list[Tensor], sizes: list[int], dilations: list[int], heads: int, scale: float
    ) -> Tensor:
        backend = self._choose(qkv, qkv.shape[-1] // (3 * heads), len(biases) > 0)
        return (backend or self.plain).attention(qkv, biases, sizes, dilations, heads, scale)

    def chain(self, x: Tensor, *layers: Any, residual: Tensor | None = None) -> Tensor:
        kinds = [fusion.kind(layer, self.published) for layer in layers]
        if kinds == ["LayerNorm", "MA"] and residual is x and isinstance(layers[1].ops, Kernels):
            attn = layers[1]
            if fused := self._fused("attention_block", x, attn.proj.in_features // attn.heads, len(attn.rpb) > 0):
                return fused(x.permute(0, 3, 1, 2), *layers).permute(0, 2, 3, 1)
        elif kinds == ["LayerNorm", "MSConvStar"] and residual is x:
            if fused := self._fused("star_block", x):
                return fused(x.permute(0, 3, 1, 2), *layers).permute(0, 2, 3, 1)
        elif kinds == ["LAB"] and residual is None:
            if fused := self._fused("local_block", x):
                return fused(x, *layers)
        elif kinds == ["Conv2d"] and (residual is None or residual.shape == _output_shape(x, layers[0])):
            if fused := self._fused("conv", x):
                return fused(x, *layers, residual)
        elif kinds == ["Sequential"] and residual is None:
            for layer in layers[0]:
                x = self.chain(x, layer)
            return x
        return self.plain.chain(x, *layers, residual=residual)

    def _fused(self, name: str, x: Tensor, head_dim: int = 1, biased: bool = False) -> Any:
        return getattr(self._choose(x, head_dim, biased), name, None)

    def _choose(self, x: Tensor, head_dim: int, biased: bool) -> ModuleType | None:
        auto = self.backend == "auto"
        name = AUTO.get(x.device.type) if auto else self.backend
        if name is None or (auto and (self.edited or torch.compiler.is_exporting() or torch.jit.is_tracing())):
            return None
        reason = _device_refusal(name, x.device, auto) or _module(name).refusal(x.dtype, head_dim, biased)
        if reason and not auto:
            raise InputError(f"backend {name!r} cannot run: {reason}")
        return None if reason else _module(name)
