"""Picks the back end for each call, and falls back to the arch file's plain operations.

A back end is a module in this package that exports

- `check_device(device)` and `check_input(dtype, head_dim, biased)`, which return why it cannot run, or None;
- optionally, `run_self_check(device, dtypes, gradients, kernel, *config)`, which finds that out by running `kernel`. It
  is called once for each configuration of a layer, as `fusion.py` describes it;
- `attention`, with the arguments of `multi_range_attention` in the arch file;
- optionally, fused layers on (B, C, H, W) tensors of any strides: `attention_block(x, norm, attn)`,
  `star_block(x, norm, ffn)`, `local_block(x, lab)` and `conv(x, layer, residual)`. They are given only layers that
  `fusion.py` found to be as published;
- optionally, `filter_block(x, norm, ffn)`, which is MSConvStar up to its activation, for one with another activation.

A kernel's backward pass must accept None for its gradient, and then return None: see `second_order.py`.
"""

import sys
import warnings
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from mat_arch.errors import InputError
from mat_arch.kernels import fusion, gating, second_order
from mat_arch.kernels.published import constant_under_compile, find_edited_operation

BACKENDS = ("auto", "torch", "numba", "triton", "natten")
AUTO = {"cpu": "numba", "cuda": "triton"}
_CALLED_DIRECTLY = (["RMAG"], ["MAB"], ["PixelShuffle"], ["LeakyReLU"])  # No kernel, but any memory layout will do.
_ATTENTION_KERNELS = "attention", "attention_block"
_USUAL_LAYOUTS = ((0, 1, 2, 3), (0, 2, 3, 1), (0, 3, 1, 2))  # Contiguous as they are, or with the channels moved.
_PLAIN_DISPATCH = Tensor.__torch_dispatch__

_refusals: dict[tuple[Any, ...], str | None] = {}
_warned: set[str] = set()


@constant_under_compile
def _ask_once(name: str, warn: bool, question: str, device: torch.device, *details: Any) -> str | None:
    """Call a back end's `check_device` or `run_self_check`, and cache the answer: it may compile kernels."""
    key = (name, device, *details)
    if key not in _refusals:
        try:
            reason = getattr(import_module(f"mat_arch.kernels.{name}"), question)(device, *details)
        except ImportError as error:
            package = "triton-windows" if (name, sys.platform) == ("triton", "win32") else name
            reason = f"it cannot be imported ({error}): pip install {package}"
        _refusals[key] = reason
        if reason and warn:
            _warn_once(f"MAT uses the slower torch back end on {device}, and not {name}: {reason}")
    return _refusals[key]


@constant_under_compile
def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=1)


def _module(name: str) -> ModuleType:
    """Import a back end. This uses import statements, because `torch.compile` cannot trace `import_module`."""
    if name == "numba":
        import mat_arch.kernels.numba as numba

        return numba
    if name == "triton":
        import mat_arch.kernels.triton as triton

        return triton
    import mat_arch.kernels.natten as natten

    return natten


def _pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    """Compute `F.pixel_shuffle` with one copy. That takes two on a feature map of the CPU kernels."""
    if not torch.compiler.is_compiling():  # The result is torch's, so the kernels' spare memory cannot hold it.
        _module("numba").POOL.drop_large()
    batch, channels, height, width = x.shape
    cells = x.unflatten(1, (channels // factor**2, factor, factor)).permute(0, 1, 4, 2, 5, 3)
    return cells.reshape(batch, channels // factor**2, height * factor, width * factor)


def _unsupported_transform() -> str | None:
    """Return why no kernel can run under the transform of torch that is active, or None if there is none."""
    if forward_ad._current_level >= 0:
        return "it has no forward-mode derivatives"
    if torch._C._are_functorch_transforms_active():
        return "it does not support the transforms of torch.func"
    return "torch.jit.trace cannot record it" if torch.jit.is_tracing() else None


def _needs_plain_torch(x: Tensor) -> bool:
    """Return whether `auto` must step aside: for a transform, an export, or a tensor such as a fake one."""
    is_subclass = not torch.compiler.is_dynamo_compiling() and type(x).__torch_dispatch__ is not _PLAIN_DISPATCH
    return is_subclass or torch.compiler.is_exporting() or _unsupported_transform() is not None


def _refusal(name: str, warn: bool, x: Tensor, kernel: str, config: tuple[Any, ...], scale: Any) -> str | None:
    """Return why the back end `name` cannot take this call, or None if it can."""
    if isinstance(scale, Tensor):  # Torch would let it through to the kernels, and lose its derivative.
        return "it takes a number for attention's scale, and not a tensor"
    if reason := _unsupported_transform():
        return f"{reason}: use auto or torch"
    channels, heads, _, _, biased = config[:5] if kernel in _ATTENTION_KERNELS else (1, 1, (), (), False)
    reason = _ask_once(name, warn, "check_device", x.device)
    reason = reason or _module(name).check_input(x.dtype, channels // heads, biased)
    if reason or not (config and hasattr(_module(name), "run_self_check")):
        return reason
    dtype = torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype
    return _ask_once(name, warn, "run_self_check", x.device, (x.dtype, dtype), torch.is_grad_enabled(), kernel, *config)


def _has_own_attention(ops: Any) -> bool:
    return type(ops) is Kernels and "attention" not in ops.__dict__


def _output_shape(x: Tensor, layer: nn.Conv2d) -> tuple[int, ...]:
    return x.shape[0], layer.out_channels, *x.shape[2:]


def _is_padded(x: Tensor) -> bool:
    """Return whether `x` has the CPU kernels' own memory layout, on which `view` fails."""
    return x.dim() == 4 and not any(x.permute(order).is_contiguous() for order in _USUAL_LAYOUTS)


def _in_usual_layout(x: Tensor) -> Tensor:
    """Return `x` with the memory layout that it would have on the torch back end: channels last."""
    if not _is_padded(x):
        return x
    return x.contiguous(memory_format=torch.channels_last) if x.stride(3) == 1 else x.contiguous()


class Kernels:
    """The arch file's `Operations` on a fast back end. `plain` is the fallback, from that file or a copy of it."""

    def __init__(self, backend: str, plain: Any) -> None:
        if backend not in BACKENDS:
            raise InputError(f"backend is {backend!r}, but must be one of {', '.join(BACKENDS)}")
        self.backend, self.plain = backend, plain
        if backend != "auto" and (reason := self.describe_edit()):
            raise InputError(f"backend is {backend!r}, but {reason}: use auto or torch")

    def describe_edit(self, gradients: bool = False, windows: Any = None) -> str | None:
        """Return why the kernels do not compute the arch file's attention as it is now, or None if they do."""
        return find_edited_operation(type(self.plain).attention, type(self.plain).chain, gradients, windows)

    def attention(
        self, qkv: Tensor, biases: list[Tensor], sizes: list[int], dilations: list[int], heads: int, scale: float
    ) -> Tensor:
        settings = sizes, dilations, heads, scale
        if self._steps_aside(qkv):
            return self.plain.attention(qkv, biases, *settings)
        config = fusion.attention_config(qkv.shape[-1] // 3, heads, sizes, dilations, biases)
        if not (kernel := self._find_kernel("attention", qkv, config, scale)):
            return self.plain.attention(qkv, biases, *settings)
        y = kernel(qkv, biases, *settings)
        if self.backend == "auto" and second_order.is_wanted(y):
            y = second_order.for_function(
                y, lambda x, *tables: self.plain.attention(x, tables, *settings), qkv, *biases
            )
        return y

    def fuses_attention(self, x: Tensor, attn: Any) -> bool:
        """Return whether the layer `attn` runs on a fused kernel, for inputs with the dtype and device of `x`."""
        is_published = fusion.kind(attn) == "MA" and _has_own_attention(attn.ops)
        return is_published and bool(self._find_kernel("attention_block", x, fusion.ma_config(attn), attn.scale))

    def chain(self, x: Tensor, *layers: Any, residual: Tensor | None = None) -> Tensor:
        """Run `layers` fused if possible.

        Only unedited blocks are given padded tensors, and only they get padded results. So `view` works in edited ones.
        """
        if self._steps_aside(x):
            return self.plain.chain(x, *layers, residual=residual)
        y = self._run(x, layers, residual)
        is_first_conv = residual is None and len(layers) == 1 and isinstance(layers[0], nn.Conv2d)
        return y if is_first_conv or _is_padded(x if residual is None else residual) else _in_usual_layout(y)

    def _steps_aside(self, x: Tensor) -> bool:
        return self.backend == "auto" and (x.device.type not in AUTO or _needs_plain_torch(x))

    def _run(self, x: Tensor, layers: tuple[Any, ...], residual: Tensor | None) -> Tensor:
        kinds = [fusion.kind(layer) for layer in layers]
        if kinds == ["Sequential"] and residual is None:
            for layer in layers[0]:
                x = self._run(x, (layer,), None)
            return x
        if kinds == ["PixelShuffle"] and residual is None and _is_padded(x):
            return _pixel_shuffle(x, layers[0].upscale_factor)
        if kinds in _CALLED_DIRECTLY and residual is None:
            return layers[0](x)
        if (y := self._run_fused(x, layers, kinds, residual)) is not None:
            twice = self.backend == "auto" and second_order.is_wanted(y)
            return second_order.for_layers(y, x, layers, residual) if twice else y
        plain_x = _in_usual_layout(x)
        residual = plain_x if residual is x else residual if residual is None else _in_usual_layout(residual)
        return self.plain.chain(plain_x, *layers, residual=residual)

    def _run_fused(
        self, x: Tensor, layers: tuple[Any, ...], kinds: list[Any], residual: Tensor | None
    ) -> Tensor | None:
        """Return the result of `layers` from a kernel, or None if there is none for them."""
        if kinds == ["LayerNorm", "MA"] and residual is x and _has_own_attention(layers[1].ops):
            if fused := self._find_kernel("attention_block", x, fusion.ma_config(layers[1]), layers[1].scale):
                return fused(x.permute(0, 3, 1, 2), *layers).permute(0, 2, 3, 1)
        elif kinds == ["LayerNorm", "MSConvStar"] and residual is x:
            if fused := self._find_kernel("star_block", x, fusion.star_config(layers[1])):
                return fused(x.permute(0, 3, 1, 2), *layers).permute(0, 2, 3, 1)
        elif kinds == ["LayerNorm", None] and residual is x and (fused := self._find_filter_block(x, layers[1])):
            _warn_once(f"MAT runs the activation of {type(layers[1]).__name__} in plain torch, between fused kernels")
            planes = x.permute(0, 3, 1, 2)
            gated = gating.apply_gate(layers[1], fused(planes, *layers))
            return self._find_kernel("conv", x)(gated, layers[1].fc2, planes).permute(0, 2, 3, 1)
        elif kinds == ["LAB"] and residual is None:
            if fused := self._find_kernel("local_block", x, fusion.lab_config(layers[0])):
                return fused(x, *layers)
        elif kinds == ["Conv2d"] and (residual is None or residual.shape == _output_shape(x, layers[0])):
            if fused := self._find_kernel("conv", x):
                return fused(x, *layers, residual)
        elif self._find_kernel("conv", x):
            names = " + ".join([type(layer).__name__ for layer in layers])
            if names != "Identity":
                _warn_once(f"MAT runs {names} without its fused kernels: {fusion.why_not_fused(layers)}")
        return None

    def _find_filter_block(self, x: Tensor, ffn: Any) -> Any:
        return gating.has_other_activation(ffn) and self._find_kernel("filter_block", x)

    def _find_kernel(self, kernel: str, x: Tensor, config: tuple[Any, ...] = (), scale: Any = 1) -> Any:
        """Return the back end's function `kernel` for `x` and a layer of this `config`, or None for plain torch."""
        auto = self.backend == "auto"
        name = AUTO.get(x.device.type) if auto else self.backend
        if name is None:
            return None
        windows = config[2:5] if kernel in _ATTENTION_KERNELS else None
        if (reason := self.describe_edit(torch.is_grad_enabled(), windows)) and auto:
            _warn_once(f"MAT uses the slower torch back end: {reason}")
        reason = reason or _refusal(name, auto, x, kernel, config, scale)
        if reason and not auto:
            raise InputError(f"backend {name!r} cannot run: {reason}")
        return None if reason else getattr(_module(name), kernel, None)
