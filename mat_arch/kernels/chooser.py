"""Picks the back end for each call, and falls back to the arch file's plain operations.

A back end is a module in this package that exports

- `device_refusal(device)` and `refusal(dtype, head_dim, biased)`: why it cannot run, or None;
- optionally, `trial(device, dtype, head_dim, biased)`: the same, found by running its kernels with products in `dtype`.
  It is asked once with a `head_dim` of None, for the dtype, and then once for each kind of head;
- `attention`, with the arguments of `multi_range_attention` in the arch file;
- optionally, fused layers on (B, C, H, W) tensors of any strides: `attention_block(x, norm, attn)`,
  `star_block(x, norm, ffn)`, `local_block(x, lab)` and `conv(x, layer, residual)`. They are given only layers that
  `fusion.py` found to be as published.
"""

import warnings
from importlib import import_module
from operator import index
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from mat_arch.errors import InputError
from mat_arch.kernels import fusion
from mat_arch.kernels.edits import find, published_forwards, published_operations

BACKENDS = ("auto", "torch", "numba", "triton", "natten")
AUTO = {"cpu": "numba", "cuda": "triton"}

_refusals: dict[tuple[Any, ...], str | None] = {}


def _ask_once(name: str, warn: bool, question: str, device: torch.device, *details: Any) -> str | None:
    """A back end's answer to `device_refusal` or `trial`. It is kept, for asking may compile and run kernels."""
    key = (name, device, *details)
    if key not in _refusals:
        try:
            reason = getattr(import_module(f"mat_arch.kernels.{name}"), question)(device, *details)
        except ImportError as error:
            reason = f"it cannot be imported ({error}): pip install {name}"
        _refusals[key] = reason
        if reason and warn:
            warnings.warn(f"MAT uses the slower torch back end on {device}, and not {name}: {reason}", stacklevel=1)
    return _refusals[key]


# What `torch.compiler.assume_constant_result` does, less the second that it takes to import the compiler.
_ask_once._dynamo_marked_constant = True  # type: ignore[attr-defined]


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


def _refusal(name: str, warn: bool, x: Tensor, head_dim: int | None, biased: bool, scale: Any) -> str | None:
    # Torch would let both of these through to the kernels, and lose their derivatives.
    if isinstance(scale, Tensor):
        return "it takes a number for attention's scale, and not a tensor"
    if forward_ad._current_level >= 0:
        return "it has no forward-mode derivatives"
    reason = _ask_once(name, warn, "device_refusal", x.device) or _module(name).refusal(x.dtype, head_dim or 1, biased)
    if reason or not hasattr(_module(name), "trial"):
        return reason
    dtype = torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype
    reason = _ask_once(name, warn, "trial", x.device, dtype, None, False)
    if reason or head_dim is None:
        return reason
    return _ask_once(name, warn, "trial", x.device, dtype, index(head_dim), biased)  # not symbolic, under a compiler


def _has_own_attention(ops: Any) -> bool:
    return type(ops) is Kernels and "attention" not in ops.__dict__


def _output_shape(x: Tensor, layer: nn.Conv2d) -> tuple[int, ...]:
    return x.shape[0], layer.out_channels, *x.shape[2:]


class Kernels:
    """The arch file's `Operations` on a fast back end. `plain` is from that file, or from a fork's copy."""

    def __init__(self, backend: str, plain: Any) -> None:
        if backend not in BACKENDS:
            raise InputError(f"backend is {backend!r}, but must be one of {', '.join(BACKENDS)}")
        self.backend, self.plain = backend, plain
        self.published, self.operations = published_forwards(self._arch()), published_operations(self._arch())
        if cause := self.edited:
            if backend != "auto":
                raise InputError(f"backend is {backend!r}, but {cause}: use auto or torch")
            warnings.warn(f"MAT uses the slower torch back end: {cause}", stacklevel=1)

    def _arch(self) -> dict[str, Any]:
        return type(self.plain).chain.__globals__

    @property
    def edited(self) -> str | None:
        """Why the kernels do not compute the arch file's attention. A program may patch it at any time."""
        for name, function in self.operations:
            if function is None or find(self._arch(), name) is not function:
                return f"{name} in the arch file has been changed"
        return None

    def attention(
        self, qkv: Tensor, biases: list[Tensor], sizes: list[int], dilations: list[int], heads: int, scale: float
    ) -> Tensor:
        backend = self._choose(qkv, qkv.shape[-1] // (3 * heads), len(biases) > 0, scale)
        return (backend or self.plain).attention(qkv, biases, sizes, dilations, heads, scale)

    def chain(self, x: Tensor, *layers: Any, residual: Tensor | None = None) -> Tensor:
        kinds = [fusion.kind(layer, self.published) for layer in layers]
        if kinds == ["LayerNorm", "MA"] and residual is x and _has_own_attention(layers[1].ops):
            attn = layers[1]
            head_dim = attn.proj.in_features // attn.heads
            if fused := self._fused("attention_block", x, head_dim, len(attn.rpb) > 0, attn.scale):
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

    def _fused(self, name: str, x: Tensor, *attention: Any) -> Any:
        return getattr(self._choose(x, *attention), name, None)

    def _choose(self, x: Tensor, head_dim: int | None = None, biased: bool = False, scale: Any = 1) -> Any:
        auto = self.backend == "auto"
        name = AUTO.get(x.device.type) if auto else self.backend
        if name is None or (auto and (torch.compiler.is_exporting() or torch.jit.is_tracing())):
            return None
        reason = self.edited or _refusal(name, auto, x, head_dim, biased, scale)
        if reason and not auto:
            raise InputError(f"backend {name!r} cannot run: {reason}")
        return None if reason else _module(name)
