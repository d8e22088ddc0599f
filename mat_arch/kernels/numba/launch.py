"""Compiles kernels, caches them on disk, and runs them on as many threads as torch uses."""

import ctypes
import os
import struct
import sys
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from numba import types
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.extending import register_jitable
from torch import Tensor

from mat_arch.kernels.numba.simd import FEATURES, POINTER, operation

# Kernels allocate nothing, so they need no reference counting, and nothing in them raises.
OPTIONS = {"_nrt": False, "error_model": "numpy"}
# Numba notices a change only in a kernel's own file, and not in those of the steps that it calls.
SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
BUILD = f"{zlib.crc32(SOURCES + str(FEATURES).encode()):08x}"

# Torch's OpenMP threads spin for milliseconds after each operation, so a separate pool would compete with them for the
# cores. Kernels run on them, except on Windows, which lacks this call, and in a forked process, which has lost them.
OPENMP = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
OPENMP_OWNER = os.getpid()

# Decorates a "step": a helper function that is compiled and inlined into the kernels that call it.
step: Callable[[Callable[..., Any]], Any] = register_jitable(forceinline=True, no_cfunc_wrapper=True, **OPTIONS)


Argument = Tensor | int | float | tuple[Any, ...]


class View(NamedTuple):
    """An fp32 tensor inside a kernel. `steps` holds its strides, in floats."""

    data: Any
    shape: tuple[int, ...]
    steps: tuple[int, ...]


@step
def task_range(total: int, part: int, parts: int) -> range:
    """Return the tasks of thread `part` out of `parts`. The split is fixed, so sums are reproducible bit for bit."""
    return range(total * part // parts, total * (part + 1) // parts)


class Kernel:
    """A compiled function, called as `function(part, parts, *arguments)` once for each of `parts` threads.

    `variant` lists the constants in its closure, and becomes part of the cache file's name. Arguments are fp32 tensors,
    ints, floats and named tuples of those, with the same types and numbers of dimensions in every call.
    """

    def __init__(self, function: Callable[..., None], *variant: object) -> None:
        self.function = function
        self.name = "_".join(map(str, (function.__name__, *variant, BUILD)))
        self.compiled: CFunc | None = None

    def __call__(self, *arguments: Argument) -> None:
        if self.compiled is None:
            self.compiled = self.compile(arguments)
        parts = torch.get_num_threads()
        fields = [0, parts, *_fields(arguments)]
        message = (ctypes.c_int64 * len(fields))(*fields)
        if OPENMP and os.getpid() == OPENMP_OWNER:
            OPENMP(self.compiled.ctypes, message, parts, 0)
        else:
            with ThreadPoolExecutor(parts) as pool:
                list(pool.map(self.compiled.ctypes, [message] * parts))

    def compile(self, arguments: tuple[Argument, ...]) -> CFunc:
        """Compile a C function whose one argument is a message: (parts claimed so far, parts, *arguments)."""
        function, layout = step(self.function), types.Tuple([types.int64, types.int64, *map(_numba_type, arguments)])

        @operation
        def claim(_: Any, message: Any) -> Any:
            """Atomically claim the next part, and return the message as a tuple that starts with its number."""
            _announce_compiling()  # Numba comes here only if its cache lacks the kernel

            def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
                # Every step is inlined here. Blocks are unrolled already, and more unrolling only spills registers.
                builder.function.attributes.add("optsize")
                part = builder.atomic_rmw("add", values[0], context.get_constant(types.int64, 1), "monotonic")
                loaded = builder.load(builder.bitcast(values[0], context.get_value_type(layout).as_pointer()))
                return builder.insert_value(loaded, part, 0)

            return layout(message), emit

        def entry(message: Any) -> None:
            while True:
                call = claim(message)
                if call[0] >= call[1]:
                    return
                function(*call)

        # A cache file for each variant: processes that add different variants to one file at once corrupt it.
        entry.__qualname__ = self.name
        compiled: Any = CFunc(entry, ((types.CPointer(types.int64),), types.void), {}, OPTIONS)
        with suppress(RuntimeError):  # no folder is writable
            compiled._cache = _Cache(entry)
        compiled.compile()
        return compiled


@cache
def _announce_compiling() -> None:
    print(
        "MAT is compiling its CPU kernels. This takes some seconds, once for each network and precision.",
        file=sys.stderr,
    )


def _fields(arguments: tuple[Argument, ...]) -> list[int]:
    """Return the arguments as the 64-bit fields of their Numba types."""
    fields: list[int] = []
    for value in arguments:
        if isinstance(value, Tensor):
            fields += (value.data_ptr(), *value.shape, *value.stride())
        elif isinstance(value, tuple):
            fields += _fields(value)
        else:
            fields += struct.unpack("q", struct.pack("d", value)) if isinstance(value, float) else (value,)
    return fields


def _numba_type(value: Argument) -> types.Type:
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([_numba_type(field) for field in value], type(value))
    if isinstance(value, Tensor):
        numbers = types.UniTuple(types.int64, value.dim())
        return types.NamedTuple([POINTER, numbers, numbers], View)
    return types.float64 if isinstance(value, float) else types.int64


class _Cache(FunctionCache):
    """Numba's cache, changed to load without Numba's library of compilable functions, which takes 0.3 s to import."""

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        return codegen.magic_tuple()  # the file name identifies the kernel, its variant and its sources

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return self._load_overload(sig, target_context)
        except Exception:  # A damaged file may raise anything. Emptying the index has the kernel compiled again.
            with suppress(OSError):
                self.flush()

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):  # A cache that cannot be written only costs time.
            super().save_overload(sig, data)
