"""Finds out which parts of the arch file, or of a fork's copy, are still what the kernels compute.

After a change to one of these functions, make the kernels follow it, then record the digest that
`tests/network/test_fusion.py` prints.
"""

import ast
import inspect
import textwrap
import zlib
from collections.abc import Callable
from functools import cache
from typing import Any

OPERATIONS = {
    "window_starts": 0xFD490235,
    "axis_tiles": 0x6A413F0E,
    "regional_attention": 0x3F8C6592,
    "multi_range_attention": 0xD51D7438,
    "Operations.attention": 0x50E36FE5,
    "Operations.chain": 0x7CE2CE33,
}
FORWARDS = {
    "ChannelAttention": 0x3BFDA5E1,
    "LAB": 0x82CC2CE9,
    "MA": 0x9E407064,
    "MSConv": 0x4E8F5FE2,
    "MSConvStar": 0xDE774CBC,
}
RELEASED = {("MA", 0xFB08AFA2)}  # Other spellings of the same, in copies that forks took from earlier releases.


@cache
def digest(function: Callable[..., Any] | None) -> int | None:
    """A checksum of what a function does, whatever its comments, docstring and layout. None without its source."""
    try:
        source = inspect.getsource(function.__code__)  # type: ignore[union-attr]
        definition = ast.parse(f"if True:\n{textwrap.indent(source, ' ')}").body[0].body[0]  # type: ignore[attr-defined]
    except (AttributeError, OSError, SyntaxError):
        return None
    if isinstance(definition, ast.FunctionDef) and ast.get_docstring(definition):
        del definition.body[0]
    return zlib.crc32(ast.unparse(definition).encode())


def find(namespace: dict[str, Any], name: str) -> Any:
    owner, _, method = name.partition(".")
    return getattr(namespace.get(owner), method, None) if method else namespace.get(owner)


def published_operations(namespace: dict[str, Any]) -> list[tuple[str, Callable[..., Any] | None]]:
    """The name of each function of the plain attention, with the function if it is unedited."""
    functions = [(name, find(namespace, name)) for name in OPERATIONS]
    return [(name, function if digest(function) == OPERATIONS[name] else None) for name, function in functions]


def published_forwards(namespace: dict[str, Any]) -> list[tuple[str, Callable[..., Any]]]:
    """The name and `forward` of each layer class that is unedited."""
    forwards = [(name, find(namespace, f"{name}.forward")) for name in FORWARDS]
    known = FORWARDS.items() | RELEASED
    return [(name, forward) for name, forward in forwards if (name, digest(forward)) in known]
