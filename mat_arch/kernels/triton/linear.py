"""A linear layer over the last axis, fused with LayerNorm before it or a residual after it into one kernel.

Inputs, weights and gradients are read as they are stored and rounded in the kernel, so autocast launches no casts.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from mat_arch.kernels.triton.runtime import (
    ceil_div,
    differentiable,
    dot,
    has_tensor_cores,
    inline,
    launch,
    next_power_of_2,
    operator,
    saturate,
)

BLOCK = tl.constexpr(64)  # rows, and outputs, that a program computes at a time
NORM_BLOCK = 4096  # values per program in LayerNorm's backward pass
SUMMING_PROGRAMS = 512  # share the rows of a weight gradient: enough to fill a GPU, and their parts are quick to sum


@inline
def _load(matrix, first, exist, COLUMNS: tl.constexpr, STEP: tl.constexpr):
    """Load `STEP` columns, starting at `first`, from the rows that `matrix` points to, padded with zeros."""
    column = first + tl.arange(0, STEP)[None, :]
    return tl.load(matrix + column, exist & (column < COLUMNS), 0.0)


@inline
def _statistics(x, exist, eps, INPUTS: tl.constexpr, STEP: tl.constexpr):
    """Return each row's mean and 1 / standard deviation. If one step covers the inputs, they are loaded only once."""
    mean = tl.zeros([BLOCK], tl.float32)
    for first in range(0, INPUTS, STEP):
        mean += tl.sum(_load(x, first, exist, INPUTS, STEP).to(tl.float32), 1) * (1 / INPUTS)
    variance = tl.zeros([BLOCK], tl.float32)
    for first in range(0, INPUTS, STEP):
        centred = _load(x, first, exist, INPUTS, STEP).to(tl.float32) - mean[:, None]
        centred = tl.where(first + tl.arange(0, STEP)[None, :] < INPUTS, centred, 0.0)
        variance += tl.sum(centred * centred, 1) * (1 / INPUTS)
    return mean[:, None], tl.rsqrt(variance + eps)[:, None]


@inline
def _operand(x, first, exist, gain, shift, statistics, INPUTS: tl.constexpr, STEP: tl.constexpr, DTYPE: tl.constexpr):
    """Load a block of inputs as `DTYPE`, and apply LayerNorm to it if there is a `gain`."""
    values = _load(x, first, exist, INPUTS, STEP)
    if gain is not None:
        mean, inverse = statistics
        values = (values.to(tl.float32) - mean) * inverse * _load(gain, first, True, INPUTS, STEP).to(tl.float32)
        values += _load(shift, first, True, INPUTS, STEP).to(tl.float32)
    return saturate(values, DTYPE)


@triton.jit(do_not_specialize=["rows"])
def linear_forward(
    x, weight, bias, gain, shift, residual, out, eps, rows,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr, DTYPE: tl.constexpr, TENSOR_CORES: tl.constexpr,
):  # fmt: skip
    """Compute residual + linear(norm(x)). Each program takes a block of rows, and loops over blocks of outputs."""
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    exist = row < rows
    x += row * INPUTS
    statistics = ()
    if gain is not None:
        statistics = _statistics(x, exist, eps, INPUTS, STEP)
    if INPUTS <= STEP:
        values = _operand(x, 0, exist, gain, shift, statistics, INPUTS, STEP, DTYPE)
    for first_output in range(0, OUTPUTS, BLOCK):
        output = first_output + tl.arange(0, BLOCK)
        total = tl.zeros([BLOCK, BLOCK], tl.float32)
        for first in range(0, INPUTS, STEP):
            if INPUTS > STEP:
                values = _operand(x, first, exist, gain, shift, statistics, INPUTS, STEP, DTYPE)
            weights = _load(weight + output[:, None] * INPUTS, first, output[:, None] < OUTPUTS, INPUTS, STEP)
            total = dot(values, tl.trans(weights.to(DTYPE)), total, TENSOR_CORES)
        if bias is not None:
            total += _load(bias, first_output, True, OUTPUTS, BLOCK).to(tl.float32)
        if residual is not None:
            total += _load(residual + row * OUTPUTS, first_output, exist, OUTPUTS, BLOCK).to(tl.float32)
        inside = exist & (output[None, :] < OUTPUTS)
        tl.store(out + row * OUTPUTS + output[None, :], saturate(total, out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows"])
def backward_inputs(
    d_out, weight, d_x, rows,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr, DTYPE: tl.constexpr, TENSOR_CORES: tl.constexpr,
):  # fmt: skip
    """Write the gradient of the layer's inputs, d_out @ weight. Grid: (blocks of rows, blocks of inputs)."""
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    exist, first_input = row < rows, tl.program_id(1) * BLOCK
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for first in range(0, OUTPUTS, STEP):
        output = first + tl.arange(0, STEP)[:, None]
        weights = _load(weight + output * INPUTS, first_input, output < OUTPUTS, INPUTS, BLOCK)
        gradients = _load(d_out + row * OUTPUTS, first, exist, OUTPUTS, STEP)
        total = dot(gradients.to(DTYPE), weights.to(DTYPE), total, TENSOR_CORES)
    column = first_input + tl.arange(0, BLOCK)[None, :]
    tl.store(d_x + row * INPUTS + column, total.to(d_x.dtype.element_ty), exist & (column < INPUTS))


@triton.jit(do_not_specialize=["rows"])
def backward_weights(
    d_out, x, parts, rows,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr, DTYPE: tl.constexpr, TENSOR_CORES: tl.constexpr,
):  # fmt: skip
    """Write one part of the gradients of the weights and then the biases, summed over a share of the rows.

    The biases are the weights of one more input, which is always 1. Grid: (blocks of outputs, blocks of inputs, parts).
    """
    first_output, first_input, part = tl.program_id(0) * BLOCK, tl.program_id(1) * BLOCK, tl.program_id(2)
    output, column = first_output + tl.arange(0, BLOCK)[:, None], first_input + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for first in range(part * STEP, rows, tl.num_programs(2) * STEP):
        row = (first + tl.arange(0, STEP)[:, None]).to(tl.int64)
        gradients = _load(d_out + row * OUTPUTS, first_output, row < rows, OUTPUTS, BLOCK)
        values = _load(x + row * INPUTS, first_input, row < rows, INPUTS, BLOCK).to(tl.float32)
        values = saturate(tl.where(column == INPUTS, 1.0, values), DTYPE)
        total = dot(tl.trans(gradients.to(DTYPE)), values, total, TENSOR_CORES)
    place = tl.where(column < INPUTS, output * INPUTS + column, OUTPUTS * INPUTS + output)
    tl.store(parts + part * OUTPUTS * (INPUTS + 1) + place, total, (output < OUTPUTS) & (column <= INPUTS))


@triton.jit(do_not_specialize=["rows"])
def norm_backward(
    d_normed, x, gain, shift, normed, d_x, parts, eps, rows,
    INPUTS: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Write LayerNorm's recomputed output, the gradient of x, and this program's sums for those of gain and shift."""
    program, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    row = program * ROWS + tl.arange(0, ROWS)[:, None]
    place, inside = row * INPUTS + column, (row < rows) & (column < INPUTS)
    values = tl.load(x + place, inside, 0.0).to(tl.float32)
    gradient = tl.load(d_normed + place, inside, 0.0).to(tl.float32)
    gains = tl.load(gain + column, column < INPUTS, 0.0).to(tl.float32)
    shifts = tl.load(shift + column, column < INPUTS, 0.0).to(tl.float32)

    centred = tl.where(inside, values - tl.sum(values, 1, keep_dims=True) * (1 / INPUTS), 0.0)
    inverse = tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) * (1 / INPUTS) + eps)
    unit = centred * inverse
    tl.store(normed + place, saturate(unit * gains + shifts, normed.dtype.element_ty), inside)
    parts += program * 2 * INPUTS + column
    tl.store(parts, tl.sum(gradient * unit, 0, keep_dims=True), column < INPUTS)
    tl.store(parts + INPUTS, tl.sum(gradient, 0, keep_dims=True), column < INPUTS)
    d_unit = gradient * gains
    along = tl.sum(d_unit, 1, keep_dims=True) + unit * tl.sum(d_unit * unit, 1, keep_dims=True)
    tl.store(d_x + place, ((d_unit - along * (1 / INPUTS)) * inverse).to(d_x.dtype.element_ty), inside)


def linear(
    x: Tensor, layer: Any, dtype: torch.dtype, norm: nn.LayerNorm | None = None, residual: Tensor | None = None
) -> Tensor:
    """Return residual + layer(norm(x)) for a linear layer or a 1 × 1 convolution, multiplying in `dtype`.

    The result has the residual's dtype if there is one, else `dtype`.
    """
    gain, shift, eps = (None, None, 0.0) if norm is None else (norm.weight, norm.bias, norm.eps)
    return _linear(x, layer.weight.flatten(1), layer.bias, gain, shift, residual, eps, dtype)


def _empty_output(
    x: Tensor, weight: Tensor, bias: Any, gain: Any, shift: Any, residual: Any, eps: Any, dtype: Any
) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0], dtype=dtype if residual is None else residual.dtype)


def _forward(*arguments: Any) -> Tensor:
    *tensors, eps, dtype = arguments
    out = _empty_output(*arguments)
    outputs, inputs = tensors[1].shape
    shapes = [(*out.shape[:-1], inputs), (outputs, inputs), (outputs,), (inputs,), (inputs,), out.shape]
    if any(tensor is not None and tensor.shape != shapes[i] for i, tensor in enumerate(tensors)):
        raise ValueError(f"a layer of {inputs} to {outputs} channels does not fit its input, norm, bias or residual")
    rows = out.numel() // outputs
    tensors = [None if tensor is None else tensor.contiguous() for tensor in tensors]
    _launch(linear_forward, (_blocks(rows),), *tensors, out, eps, rows, shape=(outputs, inputs), dtype=dtype)
    return out


def _blocks(length: int) -> int:
    return ceil_div(length, BLOCK.value)


def _launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, shape: Sequence[int], dtype: torch.dtype) -> None:
    """Launch one of the three matrix products of a layer whose weight has this `shape`."""
    outputs, inputs = shape
    kind = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}[dtype]
    tensor_cores = has_tensor_cores(arguments[0].device)
    step = 64 if tensor_cores and dtype != torch.float32 else 32  # the most terms at a time that stay in registers
    launch(kernel, grid, *arguments, inputs, outputs, step, kind, tensor_cores, num_warps=4, num_stages=1)


def _empty_input_gradient(d_out: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    return d_out.new_empty(d_out.shape[0], weight.shape[1], dtype=dtype)


@operator("input_gradient(Tensor d_out, Tensor weight, ScalarType dtype) -> Tensor", _empty_input_gradient)
def _input_gradient(d_out: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    d_x = _empty_input_gradient(d_out, weight, dtype)
    grid = (_blocks(len(d_x)), _blocks(weight.shape[1]))
    _launch(
        backward_inputs, grid, d_out.contiguous(), weight.contiguous(), d_x, len(d_x), shape=weight.shape, dtype=dtype
    )
    return d_x


def _empty_weight_gradients(d_out: Tensor, x: Tensor, dtype: Any) -> Tensor:
    return d_out.new_empty(d_out.shape[1] * (x.shape[1] + 1), dtype=torch.float32)


@operator("weight_gradients(Tensor d_out, Tensor x, ScalarType dtype) -> Tensor", _empty_weight_gradients)
def _weight_gradients(d_out: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the gradients of the weights and then of the biases, flattened."""
    total, shape = _empty_weight_gradients(d_out, x, dtype), (d_out.shape[1], x.shape[1])
    down, across = _blocks(shape[0]), _blocks(shape[1] + 1)
    parts = total.new_empty(min(ceil_div(SUMMING_PROGRAMS, down * across), _blocks(len(x))), len(total))
    grid = (down, across, len(parts))
    _launch(backward_weights, grid, d_out.contiguous(), x.contiguous(), parts, len(x), shape=shape, dtype=dtype)
    return torch.sum(parts, 0, out=total)


def _empty_norm_outputs(d_normed: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    return d_normed.new_empty(x.shape), x.new_empty(x.shape), x.new_empty(2, x.shape[1], dtype=torch.float32)


@operator(
    "norm_backward(Tensor d_normed, Tensor x, Tensor gain, Tensor shift, float eps) -> (Tensor, Tensor, Tensor)",
    _empty_norm_outputs,
)
def _norm_backward(d_normed: Tensor, x: Tensor, gain: Tensor, shift: Tensor, eps: float) -> tuple[Tensor, ...]:
    normed, d_x, d_affine = _empty_norm_outputs(d_normed, x)
    rows, inputs = x.shape
    padded = next_power_of_2(inputs)
    block = max(1, NORM_BLOCK // padded)
    parts = d_affine.new_empty(ceil_div(rows, block), 2, inputs)
    tensors = [tensor.contiguous() for tensor in (d_normed, x, gain, shift)]
    launch(norm_backward, (len(parts),), *tensors, normed, d_x, parts, eps, rows, inputs, padded, block)
    return normed, d_x, torch.sum(parts, 0, out=d_affine)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, gain, shift, _, ctx.eps, ctx.dtype = inputs
    ctx.save_for_backward(x, weight, gain, shift)


def _backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    """Return the gradients of `_linear`'s inputs. Autograd casts each to the dtype of its input."""
    x, weight, gain, shift = ctx.saved_tensors
    inputs, d_product = x.flatten(0, -2), d_out.flatten(0, -2)
    d_x, d_weight, d_bias, d_gain, d_shift = _input_gradient(d_product, weight, ctx.dtype), None, None, None, None
    if gain is not None:
        inputs, d_x, (d_gain, d_shift) = _norm_backward(d_x, inputs, gain, shift, ctx.eps)
    if any(ctx.needs_input_grad[1:3]):
        d_weight, d_bias = _weight_gradients(d_product, inputs, ctx.dtype).split([weight.numel(), len(weight)])
        d_weight = d_weight.view(weight.shape)
    gradients = d_x.view(x.shape), d_weight, d_bias, d_gain, d_shift, d_out, None, None
    return tuple(each if needed else None for each, needed in zip(gradients, ctx.needs_input_grad, strict=False))


_SCHEMA = (
    "linear(Tensor x, Tensor weight, Tensor? bias, Tensor? gain, Tensor? shift, Tensor? residual, float eps, "
    "ScalarType dtype) -> Tensor"
)
_linear = differentiable(_SCHEMA, _forward, _empty_output, _save, _backward)
