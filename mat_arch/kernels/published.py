"""Checks that the running code of the arch file, or of a fork's copy, computes what the kernels do.

A layer is judged by the operations that its `forward` dispatches, and attention by its results on seeded inputs. Each
verdict holds until a name that the code uses is rebound. If you change the network and its kernels, change the
definitions here too.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from mat_arch.kernels.symbolic import trace

Binding = tuple[Any, str, Any]  # An object or a namespace, a name in it, and the value that the name had.

_WINDOW_PROBES = ((9, 3, 2), (64, 7, 9), (65, 9, 7), (70, 11, 5), (64, 11, 1), (67, 17, 3))  # length, size, dilation
_SMALL_WINDOWS = (3, 5), (2, 1), True  # Window sizes, dilations, and whether there are position biases.
_CONSTANTS = (ModuleType, FunctionType, int, float, str, tuple, type(None))
_verdicts: dict[tuple[Any, ...], tuple[list[Binding], Any]] = {}


def constant_under_compile[Function: Callable[..., Any]](function: Function) -> Function:
    """Do what `torch.compiler.assume_constant_result` does, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# Layers. These run on symbols only, and call no torch function that a program could rebind.


def _ma(self: Any, x: Any) -> Any:
    return self.proj(self.ops.attention(self.qkv(x), [*self.rpb], self.sizes, self.dilations, self.heads, self.scale))


def _ms_conv(self: Any, x: Any) -> Any:
    return x + x.apply("cat", [self.proj[i](group) for i, group in enumerate(x.split(self.widths, dim=1))], dim=1)


def _ms_conv_star(self: Any, x: Any) -> Any:
    gate, value = self.dwconv(self.fc1(x.permute(0, 3, 1, 2))).chunk(2, dim=1)
    return self.fc2(gate.gelu() * value).permute(0, 2, 3, 1)


def _mab(self: Any, x: Any) -> Any:
    x = self.ops.chain(x, self.norm1, self.attn, residual=x)
    return self.ops.chain(x, self.norm2, self.ffn, residual=x)


def _rmag(self: Any, x: Any) -> Any:
    y = self.ops.chain(x, self.lab).permute(0, 2, 3, 1)
    for mab in self.mabs:
        y = self.ops.chain(y, mab)
    return self.ops.chain(y.permute(0, 3, 1, 2), self.conv, residual=x)


PUBLISHED_FORWARDS: dict[str, Callable[[Any, Any], Any]] = {
    "ChannelAttention": lambda self, x: x * self.attention(x),
    "LAB": lambda self, x: x + self.net(x),
    "MA": _ma,
    "MSConv": _ms_conv,
    "MSConvStar": _ms_conv_star,
    "MAB": _mab,
    "RMAG": _rmag,
}


@constant_under_compile
def dispatches_as_published(name: str, forward: Any, list_length: int) -> bool:
    """Return whether `forward` dispatches the operations of the published layer `name`, for lists of `list_length`."""
    return cached_verdict(_compare_forward, (forward,), name, list_length)


def _compare_forward(forward: Any, name: str, list_length: int) -> bool:
    published = PUBLISHED_FORWARDS[name]
    return uses_only(forward, _names(published.__code__)) and trace(forward, list_length) == trace(
        published, list_length
    )


def uses_only(function: Any, names: set[str]) -> bool:
    """Return whether `function` refers only to `names` and to torch.

    Symbols show neither side effects, such as `print` or `torch.no_grad`, nor branches on a global setting.
    """
    allowed = names | {"torch", "F", "cat", "list", "tuple"}
    return isinstance(function, FunctionType) and not function.__closure__ and _names(function.__code__) <= allowed


# Attention


@constant_under_compile
def find_edited_operation(attention: Any, chain: Any, gradients: bool, windows: Any = None) -> str | None:
    """Return how the methods of an `Operations` class differ from the published ones, or None if they do not.

    `windows` are the sizes, the dilations and whether there are position biases, for a call of attention.
    """
    reason = cached_verdict(_compare_operations, (attention, chain), gradients)
    return reason or (windows and cached_verdict(_compare_attention, (attention,), False, *windows))


def _compare_operations(attention: Any, chain: Any, gradients: bool) -> str | None:
    chained = trace(lambda self, x: chain(self, chain(self, x, self.a), self.b, self.c, residual=x), 0)
    if not uses_only(chain, set()) or chained != trace(lambda self, x: x + self.c(self.b(self.a(x))), 0):
        return "Operations.chain in the arch file has been changed"
    for owner, name, value in _bindings(attention, set()):
        if owner is attention.__globals__ and not _is_constant(name, value):
            return f"the attention in the arch file reads {name}, which may change at any time"
    return _compare_attention(attention, gradients, *_SMALL_WINDOWS)


def _is_constant(name: str, value: Any) -> bool:
    """Return whether a global of the arch file can change attention's result only by being rebound."""
    is_plain_class = value is nullcontext or (isinstance(value, type) and issubclass(value, tuple))
    return isinstance(value, _CONSTANTS) or is_plain_class or (name == "PASS" and type(value) is threading.local)


def _compare_attention(attention: Any, gradients: bool, *windows: Any) -> str | None:
    def compare() -> str | None:
        window_starts = attention.__globals__.get("window_starts")
        if window_starts and any(window_starts(*probe).tolist() != _starts(*probe) for probe in _WINDOW_PROBES):
            return "window_starts in the arch file has been changed"
        found, expected = (_probe(each, gradients, *windows) for each in (attention, _attention_by_gathering))
        same = all((ours - theirs).norm() < 1e-9 * theirs.norm() for ours, theirs in zip(found, expected, strict=True))
        return None if same else "the attention in the arch file has been changed"

    try:
        with ThreadPoolExecutor(1) as thread:  # A new thread has none of the caller's modes, such as autocast.
            return thread.submit(compare).result()
    except Exception as error:  # The user's code may fail in any way on the probe. It then simply runs unfused.
        return f"the attention in the arch file has been changed ({type(error).__name__}: {error})"


def _probe(attention: Any, gradients: bool, sizes: Any, dilations: Any, biased: bool) -> list[Tensor]:
    """Return the result of `attention` on the smallest seeded input that the windows fit, and perhaps its gradients."""
    side = max(size * dilation for size, dilation in zip(sizes, dilations, strict=True))
    heads, head_dim = (2, 3) if side < 10 else (1, 1)  # For each window size. Large inputs must stay cheap.
    shapes: list[tuple[int, ...]] = [(1, side, side + 2, 3 * len(sizes) * heads * head_dim)]
    shapes += [(heads, 2 * size - 1, 2 * size - 1) for size in sizes if biased]
    generator = torch.Generator().manual_seed(0)
    qkv, *biases = inputs = [
        torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu") for shape in shapes
    ]
    qkv[:, : side // 2] *= 8  # Logits in the hundreds show a clamp.
    for tensor in inputs:
        tensor.requires_grad_(gradients)
    result = attention(None, qkv, biases, list(sizes), list(dilations), heads * len(sizes), 0.7)
    return [result, *torch.autograd.grad(result.square().sum(), inputs)] if gradients else [result]


def _starts(length: int, size: int, dilation: int) -> list[int]:
    """Return the first key of each position's window: centred within its sub-grid, and shifted to stay whole."""
    grids = [range(position % dilation, length, dilation) for position in range(length)]
    return [grid[min(max(grid.index(p) - size // 2, 0), len(grid) - size)] for p, grid in enumerate(grids)]


def _attention_by_gathering(
    _: None, qkv: Tensor, biases: list[Tensor], sizes: list[int], dilations: list[int], heads: int, scale: float
) -> Tensor:
    """Compute multi-range attention by gathering every query's window."""
    results = []
    for i, (part, size, dilation) in enumerate(zip(qkv.chunk(len(sizes), 3), sizes, dilations, strict=True)):
        q, k, v = part.unflatten(3, (3, heads // len(sizes), -1)).unbind(3)
        rows, columns = (
            torch.tensor(_starts(length, size, dilation))[:, None] + dilation * torch.arange(size)
            for length in qkv.shape[1:3]
        )
        dy, dx = ((keys - torch.arange(len(keys))[:, None]) // dilation + size - 1 for keys in (rows, columns))
        k, v = (each[:, rows][:, :, :, columns] for each in (k, v))  # (B, H, size, W, size, heads, head_dim)
        logits = scale * (q[:, :, None, :, None] * k).sum(-1)
        logits = logits + biases[i].permute(1, 2, 0)[dy][:, :, dx] if biases else logits
        weights = (logits - logits.logsumexp((2, 4), keepdim=True)).exp()
        results.append((weights[..., None] * v).sum((2, 4)).flatten(3))
    return torch.cat(results, 3)


# Noticing that a name was rebound


def cached_verdict(check: Callable[..., Any], functions: tuple[Any, ...], *arguments: Any) -> Any:
    """Return `check(*functions, *arguments)`, computed again only if a name that `functions` use has been rebound."""
    key = check, functions, arguments
    if key not in _verdicts or not _still_bound(_verdicts[key][0]):
        bindings = [binding for function in functions for binding in _bindings(function, set())]
        _verdicts[key] = bindings, check(*functions, *arguments)
    return _verdicts[key][1]


def _bindings(function: Any, seen: set[Any]) -> Iterator[Binding]:
    """Yield the code of `function`, and every global and module attribute that it or its helpers refer to."""
    if not isinstance(function, FunctionType) or function in seen:
        return
    seen.add(function)
    yield function, "__code__", function.__code__
    names = _names(function.__code__)
    for name in names & function.__globals__.keys():
        value = function.__globals__[name]
        yield function.__globals__, name, value
        if isinstance(value, ModuleType):
            yield from ((vars(value), member, vars(value)[member]) for member in names & vars(value).keys())
        yield from _bindings(value, seen)


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _still_bound(bindings: list[Binding]) -> bool:
    return all(
        (owner.get(name) if type(owner) is dict else getattr(owner, name)) is value for owner, name, value in bindings
    )
