"""SIMD for Numba: small matrices whose elements are vector registers.

A `Block` has a shape known at compile time, and each of its elements holds `LANES` floats, which the kernels fill with
neighbouring pixels of a row. Arithmetic broadcasts as NumPy's does. Steps (strides) and offsets are in floats.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce
from itertools import product
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

CHOSEN_FEATURES = config.CPU_FEATURES  # type: ignore[attr-defined]
FEATURES = (codegen.get_host_cpu_features() if CHOSEN_FEATURES is None else CHOSEN_FEATURES).split(",")
LANES = 16 if "+avx512dq" in FEATURES else 8 if "+avx" in FEATURES or "+avx2" in FEATURES else 4
HAS_FAST_MASKS = LANES == 16  # NEON and SSE cannot mask a load or a store, and AMD's AVX2 does so slowly
REGISTERS = 16 if LANES < 16 and binding.get_process_triple().startswith("x86") else 32
HAS_BF16 = LANES == 16 and "+avx512bf16" in FEATURES

FLOAT, INT, BYTE, BIT = ir.FloatType(), ir.IntType(32), ir.IntType(8), ir.IntType(1)
FLOATS, INTS, BITS = (ir.VectorType(element, LANES) for element in (FLOAT, INT, BIT))
HALVES = ir.VectorType(ir.IntType(16), 2 * LANES)
FUSABLE = ("contract",)  # a * b + c may become one instruction; nothing is reordered
EVERY_LANE = (ir.IntType(16)(-1), INT(4))  # the arguments of an AVX-512 intrinsic for no mask and default rounding

Grid = list[list[ir.Value]]
EVERY = [[BITS([1] * LANES)]]


class Block(types.Type):
    """The Numba type of `rows` × `columns` vectors of floats, or of bits for a mask."""

    def __init__(self, rows: int, columns: int, vector: ir.VectorType = FLOATS) -> None:
        self.rows, self.columns, self.vector = rows, columns, vector
        super().__init__(f"Block({rows}, {columns}, {vector})")


class Pointer(types.CPointer):
    """The Numba type of a float's address. It supports indexing and adding an offset."""


POINTER = Pointer(types.float32)
register_model(Pointer)(models.PointerModel)


@register_model(Block)
class BlockModel(models.PrimitiveModel):
    def __init__(self, manager: Any, block: Block) -> None:
        super().__init__(manager, block, ir.ArrayType(block.vector, block.rows * block.columns))


class Emitter:
    """Writes the LLVM instructions of one call. Here a block is a grid: nested lists of LLVM vectors."""

    def __init__(self, context: Any, builder: ir.IRBuilder) -> None:
        self.context, self.builder = context, builder

    def unpack(self, value: ir.Value, kind: types.Type) -> Any:
        """Convert an argument for the emitting code: a block or a float becomes a grid, and an integer an `intp`."""
        if isinstance(kind, Block):
            cells = [self.builder.extract_value(value, i) for i in range(kind.rows * kind.columns)]
            return [cells[i : i + kind.columns] for i in range(0, len(cells), kind.columns)]
        if isinstance(kind, types.Float):
            return [[self.splat(self.context.cast(self.builder, value, kind, types.float32))]]
        if isinstance(kind, types.IntegerLiteral):
            return self.context.get_constant(types.intp, kind.literal_value)
        if isinstance(kind, types.Integer):
            return self.context.cast(self.builder, value, kind, types.intp)
        return None if kind == types.none else value

    def splat(self, scalar: ir.Value) -> ir.Value:
        """Return a vector with `scalar` in every lane."""
        vector = self.builder.insert_element(ir.Constant(FLOATS, None), scalar, INT(0))
        return self.builder.shuffle_vector(vector, vector, ir.Constant(INTS, None))

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), arguments)

    def fma(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        return self.call(f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)

    def addresses(self, pointer: ir.Value, shape: Block, row_step: ir.Value, column_step: ir.Value) -> Grid:
        """Return the address of each vector of a block."""

        def walk(start: ir.Value, step: ir.Value, count: int) -> list[ir.Value]:
            return [self.builder.gep(start, [self.builder.mul(step, step.type(i))]) for i in range(count)]

        return [walk(row, column_step, shape.columns) for row in walk(pointer, row_step, shape.rows)]

    def strided(self, pointer: ir.Value, shape: Block, row_step: ir.Value, column_step: ir.Value) -> Grid:
        """Return the same as `addresses`, using few registers when the steps are not constants.

        x86 addresses base + step × (1, 2 or 4) for free, so a new base starts every five elements. Empty assembly
        hides the bases from the loop optimiser, which would give each address a register or compute each from the last.
        """
        b = self.builder

        def opaque(value: ir.Value) -> ir.Value:
            return b.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], False)

        def walk(base: ir.Value, step: ir.Value, count: int) -> list[ir.Value]:
            if count == 1 or isinstance(step, ir.Constant):
                return [b.gep(base, [b.mul(step, step.type(i))]) for i in range(count)]
            base, stride = opaque(base), opaque(b.mul(step, step.type(4)))
            run = [b.gep(base, [b.mul(stride, step.type(i))], source_etype=BYTE) for i in range(min(count, 6))]
            return run[:5] + (walk(run[5], step, count - 5) if count > 5 else [])

        return [walk(row, column_step, shape.columns) for row in walk(pointer, row_step, shape.rows)]

    def vector_at(self, pointer: ir.Value) -> ir.Value:
        return self.builder.bitcast(pointer, FLOATS.as_pointer())

    def all_lanes(self, masks: Grid) -> ir.Value:
        """Return whether every lane of every mask is set."""
        common = reduce(self.builder.and_, (bits for row in masks for bits in row))
        return self.call(f"llvm.vector.reduce.and.v{LANES}i1", BIT, common)

    def masked(self, access: Callable[[Grid], Grid], masks: Grid | None) -> Grid:
        """Emit `access(masks)`, which loads or stores a block. None stands for all lanes.

        Where masks are slow, or missing so that LLVM branches on every lane, one branch skips them if all are set.
        """
        if HAS_FAST_MASKS or masks is None:
            return access(masks or EVERY)
        b = self.builder
        with b.if_else(self.all_lanes(masks), likely=True) as (all_set, some_set):
            with all_set:
                plain, plain_end = access(EVERY), b.block
            with some_set:
                by_lane, by_lane_end = access(masks), b.block

        def merge(u: ir.Value, v: ir.Value) -> ir.Value:
            phi = b.phi(FLOATS)
            phi.add_incoming(u, plain_end)
            phi.add_incoming(v, by_lane_end)
            return phi

        return _each(merge, plain, by_lane)


def _each(function: Callable[..., ir.Value], *grids: Grid) -> Grid:
    """Apply `function` to the corresponding elements of the grids, with broadcasting."""
    rows, columns = max(len(grid) for grid in grids), max(len(grid[0]) for grid in grids)
    return [[function(*(g[i % len(g)][j % len(g[0])] for g in grids)) for j in range(columns)] for i in range(rows)]


def _lowering(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `emit`, which works on grids, as a Numba lowering function."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        builder.function.attributes.add("optsize")  # blocks are unrolled already, and unrolling more spills registers
        e = Emitter(context, builder)
        result = emit(e, *map(e.unpack, arguments, signature.args))
        if isinstance(signature.return_type, Block):
            return cgutils.pack_array(builder, [cell for row in result for cell in row])
        return context.get_dummy_value() if signature.return_type == types.void else result

    return lower


def _returning(result: types.Type, arguments: tuple[Any, ...], emit: Callable[..., Any]) -> tuple[Any, Any]:
    """Return the (signature, lowering) pair that defines a Numba intrinsic."""
    return result(*arguments), _lowering(emit)


def _broadcast(*kinds: types.Type, vector: ir.VectorType = FLOATS) -> Block:
    blocks = [kind for kind in kinds if isinstance(kind, Block)]
    return Block(max(block.rows for block in blocks), max(block.columns for block in blocks), vector)


def _shape(rows: types.IntegerLiteral, columns: types.IntegerLiteral) -> Block:
    return Block(rows.literal_value, columns.literal_value)


def _elementwise(function: Any, emit: Callable[..., ir.Value], vector: ir.VectorType = FLOATS) -> Any:
    """Define `function` for two blocks, or a block and a float, given `emit`, which computes it for two vectors."""

    @type_callable(function)
    def _(context: Any) -> Any:
        def typer(a: Any, b: Any) -> Block | None:
            kinds = {type(a), type(b)}
            return _broadcast(a, b, vector=vector) if Block in kinds and kinds <= {Block, types.Float} else None

        return typer

    lower = _lowering(lambda e, a, b: _each(lambda u, v: emit(e.builder, u, v), a, b))
    for pair in ((Block, Block), (Block, types.Float), (types.Float, Block)):
        lower_builtin(function, *pair)(lower)


def at_least(a: Any, b: Any) -> Any:
    """Return the larger of `a` and `b`, or `a` if either is NaN."""


_elementwise(at_least, lambda ir, a, b: ir.select(ir.fcmp_ordered("<", a, b), b, a))
_elementwise(operator.truediv, lambda ir, a, b: ir.fdiv(a, b))
_elementwise(operator.mul, lambda ir, a, b: ir.fmul(a, b, flags=FUSABLE))
_elementwise(operator.add, lambda ir, a, b: ir.fadd(a, b, flags=FUSABLE))
_elementwise(operator.sub, lambda ir, a, b: ir.fsub(a, b, flags=FUSABLE))
_elementwise(operator.lt, lambda ir, a, b: ir.fcmp_ordered("<", a, b), BITS)
_elementwise(operator.ge, lambda ir, a, b: ir.fcmp_ordered(">=", a, b), BITS)
_elementwise(operator.and_, lambda ir, a, b: ir.and_(a, b), BITS)

type_callable(operator.add)(lambda _: lambda a, b: POINTER if a == POINTER and isinstance(b, types.Integer) else None)
lower_builtin(operator.add, Pointer, types.Integer)(_lowering(lambda e, pointer, n: e.builder.gep(pointer, [n])))

operation: Callable[[Callable[..., Any]], Any] = intrinsic(prefer_literal=True)


# Memory


@operation
def at(_: Any, view: Any, index: Any) -> Any:
    """Return the address of `view[index]`, which may lie outside the tensor. Missing indices are 0."""

    def emit(e: Emitter, fields: ir.Value, indices: ir.Value) -> ir.Value:
        b = e.builder
        data, _, steps = cgutils.unpack_tuple(b, fields)
        return b.gep(
            data, [reduce(b.add, map(b.mul, cgutils.unpack_tuple(b, indices), cgutils.unpack_tuple(b, steps)))]
        )

    return _returning(POINTER, (view, types.UniTuple(types.intp, len(index))), emit)


@operation
def load(_: Any, pointer: Any, rows: Any, columns: Any, row_step: Any, column_step: Any, mask: Any) -> Any:
    """Load a block from memory. Lanes outside `mask`, unless that is None, are not read and are 0."""
    shape = _shape(rows, columns)

    def emit(e: Emitter, start: ir.Value, _r: Any, _c: Any, down: ir.Value, across: ir.Value, masks: Grid) -> Grid:
        def one(address: ir.Value, bits: ir.Value) -> ir.Value:
            return e.call(f"llvm.masked.load.v{LANES}f32.p0", FLOATS, e.vector_at(address), INT(4), bits, FLOATS(None))

        return e.masked(partial(_each, one, e.strided(start, shape, down, across)), masks)

    return _returning(shape, (pointer, rows, columns, row_step, column_step, mask), emit)


@operation
def store(_: Any, pointer: Any, block: Any, row_step: Any, column_step: Any, mask: Any) -> Any:
    """Store a block in memory. Lanes outside `mask`, unless that is None, are not written."""

    def emit(e: Emitter, start: ir.Value, grid: Grid, down: ir.Value, across: ir.Value, masks: Grid) -> None:
        def one(address: ir.Value, vector: ir.Value, bits: ir.Value) -> ir.Value:
            e.call(f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), vector, e.vector_at(address), INT(4), bits)
            return vector

        e.masked(partial(_each, one, e.strided(start, block, down, across), grid), masks)

    return _returning(types.void, (pointer, block, row_step, column_step, mask), emit)


@operation
def get(_: Any, pointer: Any, index: Any, rows: Any, columns: Any) -> Any:
    """Load block number `index` of a contiguous array of blocks."""
    shape = _shape(rows, columns)

    def emit(e: Emitter, start: ir.Value, number: ir.Value, *_: Any) -> Grid:
        return _each(lambda address: e.builder.load(address, align=4), _dense(e, start, number, shape))

    return _returning(shape, (pointer, index, rows, columns), emit)


@operation
def put(_: Any, pointer: Any, index: Any, block: Any) -> Any:
    """Store block number `index` of a contiguous array of blocks."""

    def emit(e: Emitter, start: ir.Value, number: ir.Value, grid: Grid) -> None:
        _each(lambda vector, address: e.builder.store(vector, address, align=4), grid, _dense(e, start, number, block))

    return _returning(types.void, (pointer, index, block), emit)


def _dense(e: Emitter, start: ir.Value, number: ir.Value, shape: Block) -> Grid:
    """Return the vector addresses of block `number` in a contiguous array of blocks."""
    count = number.type
    first = e.builder.gep(start, [e.builder.mul(number, count(shape.rows * shape.columns * LANES))])
    return _each(e.vector_at, e.addresses(first, shape, count(shape.columns * LANES), count(LANES)))


@operation
def scalars(_: Any, pointer: Any, rows: Any, step: Any, present: Any) -> Any:
    """Load a column of floats that are `step` apart, each broadcast to all lanes.

    Only the first `present` rows exist in memory, and later rows repeat the last of them.
    """

    def emit(e: Emitter, start: ir.Value, _: Any, down: ir.Value, count: ir.Value) -> Grid:
        b, last = e.builder, e.builder.sub(count, count.type(1))
        indices = [e.call("llvm.smin.i64", last.type, last, last.type(i)) for i in range(rows.literal_value)]
        return [[e.splat(b.load(b.gep(start, [b.mul(index, down)])))] for index in indices]

    return _returning(Block(rows.literal_value, 1), (pointer, rows, step, present), emit)


@operation
def scalar_grid(_: Any, pointer: Any, rows: Any, columns: Any, row_step: Any, column_step: Any) -> Any:
    """Load a block of floats, each broadcast to all lanes."""
    shape = _shape(rows, columns)

    def emit(e: Emitter, start: ir.Value, _r: Any, _c: Any, down: ir.Value, across: ir.Value) -> Grid:
        return _each(lambda address: e.splat(e.builder.load(address)), e.addresses(start, shape, down, across))

    return _returning(shape, (pointer, rows, columns, row_step, column_step), emit)


@operation
def prefetch(_: Any, pointer: Any) -> Any:
    """Start loading a cache line. Any address is safe."""

    def emit(e: Emitter, address: ir.Value) -> None:
        e.call("llvm.prefetch.p0", ir.VoidType(), address, INT(0), INT(3), INT(1))  # to read, into L1, data

    return _returning(types.void, (pointer,), emit)


# Making and rearranging blocks


@operation
def full(_: Any, rows: Any, columns: Any, value: Any) -> Any:
    """Broadcast a float or a smaller block to `rows` × `columns`."""
    shape = _shape(rows, columns)
    blank = [[None] * shape.columns] * shape.rows
    return _returning(shape, (rows, columns, value), lambda e, _r, _c, grid: _each(lambda v, _: v, grid, blank))


@operation
def lane_numbers(_: Any) -> Any:
    """Return one vector that holds 0, 1, ..., `LANES` − 1."""
    return _returning(Block(1, 1), (), lambda e: [[FLOATS([float(lane) for lane in range(LANES)])]])


@operation
def column_numbers(_: Any, columns: Any) -> Any:
    """Return a row of `columns` vectors, each with its column's index in every lane."""
    grid = [[FLOATS([float(column)] * LANES) for column in range(columns.literal_value)]]
    return _returning(Block(1, columns.literal_value), (columns,), lambda e, _: grid)


@operation
def transpose(_: Any, block: Any) -> Any:
    """Swap a block's rows and columns. The lanes stay as they are."""
    shape = Block(block.columns, block.rows, block.vector)
    return _returning(shape, (block,), lambda e, grid: list(zip(*grid, strict=True)))


@operation
def column(_: Any, block: Any, index: Any) -> Any:
    shape, j = Block(block.rows, 1), index.literal_value
    return _returning(shape, (block, index), lambda e, grid, _: [[row[j]] for row in grid])


@operation
def side_by_side(_: Any, left: Any, right: Any) -> Any:
    """Join the columns of two blocks."""
    shape = Block(left.rows, left.columns + right.columns)
    return _returning(shape, (left, right), lambda e, a, b: [u + v for u, v in zip(a, b, strict=True)])


@operation
def transpose_lanes(_: Any, block: Any) -> Any:
    """Swap the rows and lanes of a column of `LANES` vectors, with log₂ `LANES` perfect shuffles."""
    half = LANES // 2
    zips = [INTS([start + lane // 2 + lane % 2 * LANES for lane in range(LANES)]) for start in (0, half)]

    def emit(e: Emitter, grid: Grid) -> Grid:
        for _ in range(half.bit_length()):
            grid = [[e.builder.shuffle_vector(grid[i][0], grid[i + half][0], z)] for i in range(half) for z in zips]
        return grid

    return _returning(block, (block,), emit)


@operation
def correlate(_: Any, values: Any, taps: Any, total: Any) -> Any:
    """Return `total` plus the 1-D cross-correlation, without padding, of each row of `values` with that of `taps`."""

    def emit(e: Emitter, rows: Grid, weights: Grid, sums: Grid) -> Grid:
        for i, j, k in product(range(total.rows), range(values.columns), range(taps.columns)):
            if 0 <= j - k < total.columns:
                sums[i][j - k] = e.fma(rows[i][j], weights[i][k], sums[i][j - k])
        return sums

    return _returning(total, (values, taps, total), emit)


# Arithmetic


def _matrix_product(multiply_add: Callable[..., ir.Value]) -> Any:
    """Define a @ b + c, computed separately in each lane, given `multiply_add` for three vectors."""

    def emit(e: Emitter, left: Grid, right: Grid, total: Grid) -> Grid:
        for k in range(len(right)):
            total = _each(partial(multiply_add, e), [[row[k]] for row in left], [right[k]], total)
        return total

    return operation(lambda _, a, b, c: _returning(Block(a.rows, b.columns), (a, b, c), emit))


def _add_paired_products(e: Emitter, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return e.call("llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, c, *(e.builder.bitcast(x, INTS) for x in (a, b)))


matmul = _matrix_product(Emitter.fma)
matmul_pairs = _matrix_product(_add_paired_products)  # of what `pair_columns` returns, with sums in fp32


def _shuffle_halves(e: Emitter, a: ir.Value, b: ir.Value, low: range, high: range) -> ir.Value:
    """Return lanes whose halves are the 16-bit elements `low` and `high` of `a` followed by `b`."""
    order = ir.VectorType(INT, 2 * LANES)([index for two in zip(low, high, strict=True) for index in two])
    return e.builder.bitcast(e.builder.shuffle_vector(*(e.builder.bitcast(v, HALVES) for v in (a, b)), order), FLOATS)


@operation
def pair_columns(_: Any, block: Any) -> Any:
    """Round a block to bf16, and pack each two of its columns into the low and high halves of one."""

    def one(e: Emitter, low: ir.Value, high: ir.Value) -> ir.Value:
        both = e.call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", HALVES, high, low)
        return _shuffle_halves(e, both, both, range(LANES), range(LANES, 2 * LANES))

    def emit(e: Emitter, grid: Grid) -> Grid:
        return [[one(e, *two) for two in zip(row[::2], row[1::2], strict=True)] for row in grid]

    return _returning(Block(block.rows, block.columns // 2), (block,), emit)


@operation
def pair_rows(_: Any, block: Any) -> Any:
    """Convert two rows of paired columns to one row, in which each column pairs the two rows."""
    halves = [(range(half, 2 * LANES, 2), range(2 * LANES + half, 4 * LANES, 2)) for half in (0, 1)]

    def emit(e: Emitter, grid: Grid) -> Grid:
        return [[_shuffle_halves(e, a, b, *half) for a, b in zip(*grid, strict=True) for half in halves]]

    return _returning(Block(1, 2 * block.columns), (block,), emit)


@operation
def unpair_columns(_: Any, block: Any) -> Any:
    """Undo `pair_columns`."""

    def emit(e: Emitter, grid: Grid) -> Grid:
        def halves(vector: ir.Value) -> list[ir.Value]:
            b, bits = e.builder, e.builder.bitcast(vector, INTS)
            low, high = b.shl(bits, INTS([16] * LANES)), b.and_(bits, INTS([-0x10000] * LANES))
            return [b.bitcast(half, FLOATS) for half in (low, high)]

        return [[half for vector in row for half in halves(vector)] for row in grid]

    return _returning(Block(block.rows, 2 * block.columns), (block,), emit)


@operation
def where(_: Any, mask: Any, a: Any, b: Any) -> Any:
    return _returning(_broadcast(mask, a, b), (mask, a, b), lambda e, *grids: _each(e.builder.select, *grids))


def _unary(emit: Callable[[Emitter, ir.Value], ir.Value]) -> Any:
    """Define an element-wise operation on a block, given `emit`, which computes it for one vector."""

    def typer(_: Any, block: Any) -> Any:
        return _returning(block, (block,), lambda e, grid: _each(lambda vector: emit(e, vector), grid))

    return operation(typer)


absolute = _unary(lambda e, x: e.call(f"llvm.fabs.v{LANES}f32", FLOATS, x))
sqrt = _unary(lambda e, x: e.call(f"llvm.sqrt.v{LANES}f32", FLOATS, x))


def _floor(e: Emitter, x: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Return `x` clamped to at least −127, and the floor of that. As an exponent, −127 gives the float 0."""
    least = FLOATS([-127.0] * LANES)
    x = e.builder.select(e.builder.fcmp_ordered("<", x, least), least, x)
    return x, e.call(f"llvm.floor.v{LANES}f32", FLOATS, x)


@_unary
def fraction(e: Emitter, x: ir.Value) -> ir.Value:
    """Return x − ⌊x⌋, or 0 for −∞."""
    if LANES == 16:
        return e.call("llvm.x86.avx512.mask.reduce.ps.512", FLOATS, x, INT(9), x, *EVERY_LANE)  # 9: floor, no exception
    return e.builder.fsub(*_floor(e, x))


@operation
def times_power_of_two(_: Any, a: Any, x: Any) -> Any:
    """Return a × 2^⌊x⌋, for x < 128."""

    def one(e: Emitter, u: ir.Value, v: ir.Value) -> ir.Value:
        if LANES == 16:
            return e.call("llvm.x86.avx512.mask.scalef.ps.512", FLOATS, u, v, u, *EVERY_LANE)
        b = e.builder
        field = b.add(b.fptosi(_floor(e, v)[1], INTS), INTS([127] * LANES))
        return b.fmul(u, b.bitcast(b.shl(field, INTS([23] * LANES)), FLOATS))

    return _returning(a, (a, x), lambda e, *grids: _each(partial(one, e), *grids))
