"""Checks that the running code of the arch file, or of a fork's copy, computes what the kernels do.

A layer is judged on every call by the operations that its `forward` dispatches. Attention is judged by its results on
seeded inputs, and again whenever a name that it uses is rebound. If you change the network and its kernels, change the
definitions here too.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor

from mat_arch.kernels.symbolic import trace

Function = TypeVar("Function", bound=Callable[..., Any])
Binding = tuple[Any, str, Any]  # An object or a namespace, a name in it, and the value that the name had.

_WINDOW_PROBES = ((9, 3, 2), (64, 7, 9), (65, 9, 7), (70, 11, 5), (64, 11, 1), (67, 17, 3))  # length, size, dilation
_edited_forwards: dict[Any, list[Binding]] = {}
_operation_checks: dict[tuple[Any, ...], tuple[list[Binding], str | None]] = {}


def constant_under_compile(function: Function) -> Function:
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


@cache
def _published_trace(name: str, items: int) -> frozenset[str] | None:
    return trace(PUBLISHED_FORWARDS[name], items)


@constant_under_compile
def dispatches_as_published(name: str, forward: Any, items: int) -> bool:
    """Return whether `forward` dispatches the operations of the published layer `name`, whose lists have `items`."""
    # An edited `forward` may print or count, so it is not run on symbols again until something that it uses changes.
    if forward in _edited_forwards and _still_bound(_edited_forwards[forward]):
        return False
    if trace(forward, items) == _published_trace(name, items):
        return True
    _edited_forwards[forward] = list(_bindings(forward, set()))
    return False


# Attention


@constant_under_compile
def find_edited_operation(attention: Any, chain: Any, gradients: bool) -> str | None:
    """Return how the methods of an `Operations` class differ from the published ones, or None if they do not."""
    key = attention, chain, gradients
    if key not in _operation_checks or not _still_bound(_operation_checks[key][0]):
        with ThreadPoolExecutor(1) as thread:  # A new thread has none of the caller's modes, such as autocast.
            reason = thread.submit(_compare_operations, *key).result()
        _operation_checks[key] = [*_bindings(attention, set()), *_bindings(chain, set())], reason
    return _operation_checks[key][1]


def _compare_operations(attention: Any, chain: Any, gradients: bool) -> str | None:
    chained = trace(lambda self, x: chain(self, chain(self, x, self.a), self.b, self.c, residual=x), 0)
    if chained != trace(lambda self, x: x + self.c(self.b(self.a(x))), 0):
        return "Operations.chain in the arch file has been changed"
    try:
        window_starts = attention.__globals__.get("window_starts")
        if window_starts and any(window_starts(*probe).tolist() != _starts(*probe) for probe in _WINDOW_PROBES):
            return "window_starts in the arch file has been changed"
        pairs = zip(_probe(attention, gradients), _probe(_attention_by_gathering, gradients), strict=True)
        if all((found - expected).norm() < 1e-9 * expected.norm() for found, expected in pairs):
            return None
    except Exception as error:  # The user's code may fail in any way on the probe. It then simply runs unfused.
        return f"the attention in the arch file has been changed ({type(error).__name__}: {error})"
    return "the attention in the arch file has been changed"


def _probe(attention: Any, gradients: bool) -> list[Tensor]:
    """Return the result of `attention` on a seeded input, and perhaps its gradients."""
    generator = torch.Generator().manual_seed(0)
    qkv, *biases = inputs = [
        torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
        for shape in ((2, 7, 9, 36), (2, 5, 5), (2, 9, 9))
    ]
    qkv[1] *= 8  # Logits in the hundreds show a clamp.
    for tensor in inputs:
        tensor.requires_grad_(gradients)
    result = attention(None, qkv, biases, [3, 5], [2, 1], 4, 0.7)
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
    for part, bias, size, dilation in zip(qkv.chunk(len(sizes), 3), biases, sizes, dilations, strict=True):
        q, k, v = part.unflatten(3, (3, heads // len(sizes), -1)).unbind(3)
        rows, columns = (
            torch.tensor(_starts(length, size, dilation))[:, None] + dilation * torch.arange(size)
            for length in qkv.shape[1:3]
        )
        dy, dx = ((keys - torch.arange(len(keys))[:, None]) // dilation + size - 1 for keys in (rows, columns))
        k, v = (each[:, rows][:, :, :, columns] for each in (k, v))  # (B, H, size, W, size, heads, head_dim)
        logits = scale * (q[:, :, None, :, None] * k).sum(-1) + bias.permute(1, 2, 0)[dy][:, :, dx]
        weights = (logits - logits.logsumexp((2, 4), keepdim=True)).exp()
        results.append((weights[..., None] * v).sum((2, 4)).flatten(3))
    return torch.cat(results, 3)


# Noticing that a name was rebound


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
        if isinstance(value, ModuleType | SimpleNamespace):
            yield from ((vars(value), member, vars(value)[member]) for member in names & vars(value).keys())
        yield from _bindings(value, seen)


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _still_bound(bindings: list[Binding]) -> bool:
    return all(
        (owner.get(name) if type(owner) is dict else getattr(owner, name)) is value for owner, name, value in bindings
    )
