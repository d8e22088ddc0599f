"""Exporting the network as one ONNX graph of standard operators, for any batch size, height and width.

Attention runs in a `Loop` over chunks of tiles, which keeps its logits in the cache and bounds its memory. torch has no
public way to export a loop, so the network is traced with a placeholder for each, and the loop's body is traced apart.
"""

import json
import logging
import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
import onnx.parser
import onnxscript.optimizer
import torch
from onnx_ir.passes import common as passes
from onnxscript import opset18 as op
from torch import Tensor, nn
from torch.onnx.ops import symbolic

from mat_arch.archs.mat_arch import CPU_CHUNK, MAT, TILE, Tiles, attend
from mat_arch.export.layers import rearrange
from mat_arch.utils.files import atomic_write
from mat_arch.weights.checkpoints import METADATA_KEY

OPSET = 18  # The oldest that torch's exporter writes.
DOMAIN = "mat_arch"  # The ONNX domain of the placeholders. None is left in the file.
# `attend_in_chunks` in ONNX. All chunks must have one size, so the last repeats a row, whose result is not used.
LOOP = """
<domain: "{domain}", opset_import: ["": {opset}]>
{name} (q, k, v, masks, all_spans, all_queries, all_strips, all_kinds) => (result) {{
    zero = Constant <value_int = 0> ()
    one = Constant <value_int = 1> ()
    most_queries = Constant <value_int = {most_queries}> ()
    sizes = Shape (all_queries)
    rows = Gather (sizes, zero)
    row_length = Gather (sizes, one)
    last_row = Sub (rows, one)
    rows_that_fit = Div (most_queries, row_length)
    most_rows = Max (rows_that_fit, one)
    last_chunk = Div (last_row, most_rows)
    chunks = Add (last_chunk, one)
    last_step = Div (last_row, chunks)
    step = Add (last_step, one)
    steps = Range (zero, step, one)
    spans = Gather (all_spans, steps)
    always = Constant <value = bool {{1}}> ()
    stacked = Loop (chunks, always) <body = attend (int64 chunk, bool go_on) => (bool again, float[?, ?] output) {{
        again = Identity (go_on)
        first_row = Mul (chunk, step)
        next_rows = Add (first_row, steps)
        chunk_rows = Min (next_rows, last_row)
        queries = Gather (all_queries, chunk_rows)
        strips = Gather (all_strips, chunk_rows)
        kinds = Gather (all_kinds, chunk_rows)
    }}>
    result = Flatten <axis = 2> (stacked)
}}
"""


class Attend(nn.Module):
    """The arch file's `attend` as a module, which the exporter needs."""

    def forward(self, *arguments: Tensor) -> Tensor:
        return attend(*arguments)


def write_onnx(net: MAT, path: Path) -> None:
    """Write `net`, which must use the torch back end, to `path`. This replaces its layers, so do not reuse it."""
    loops: dict[str, tuple[int, int]] = {}

    def placeholder(q: Tensor, k: Tensor, v: Tensor, masks: Tensor, tiles: Tiles) -> Tensor:
        head_dim, span = q.shape[1], tiles.strips.shape[-1]
        name, shape = f"loop_{head_dim}_{span}", (tiles.queries.numel(), head_dim)
        loops[name] = head_dim, span
        indices = tiles.spans.flatten(1), tiles.queries.flatten(1), tiles.strips.flatten(1, 2), tiles.kinds.flatten(1)
        inputs = [q, k, v, masks, *(index.int() for index in indices)]  # They live for the whole pass.
        return symbolic(f"{DOMAIN}::{name}", inputs, dtype=q.dtype, shape=shape, version=1)

    rearrange(net, placeholder)
    height, width = net.min_side + 19, net.min_side + 37  # Unequal, or the tracer would take them for one size.
    model = _trace(net, {"input": torch.zeros(2, net.config["num_in_ch"], height, width)}, {"input": (0, 2, 3)})
    model.functions.extend(_loop(name, *sizes) for name, sizes in loops.items())
    model = onnx.inliner.inline_local_functions(model)
    _set_metadata(model, net)
    onnx.checker.check_model(model)
    with atomic_write(path) as file:
        file.write(model.SerializeToString())


def _loop(name: str, head_dim: int, span: int) -> onnx.FunctionProto:
    """Return `LOOP` as the ONNX function `name`, with `attend` at the end of its body."""
    example = {each: torch.zeros(7, head_dim) for each in "qkv"} | {"masks": torch.zeros(7, span**2)}
    shapes = {"spans": (2, 3 * span), "queries": (2, 3 * TILE**2), "strips": (2, 5, span), "kinds": (2, 3 * TILE**2)}
    example |= {each: torch.zeros(shape, dtype=torch.int32) for each, shape in shapes.items()}
    traced = _trace(Attend(), example, {each: (0, 1) if each in shapes else (0,) for each in example}).graph
    text = LOOP.format(domain=DOMAIN, opset=OPSET, name=name, most_queries=CPU_CHUNK // span**2)
    function = onnx.parser.parse_function(text)
    body = next(node for node in function.node if node.op_type == "Loop").attribute[0].g
    body.node.extend(traced.node)
    body.initializer.extend(traced.initializer)
    return function


def _trace(module: nn.Module, example: dict[str, Tensor], axes: Mapping[str, Sequence[int]]) -> onnx.ModelProto:
    """Export `module` to ONNX, given its inputs by name and in order, and the dynamic `axes` of each."""
    dynamic = torch.export.ShapesCollection()
    for name, tensor in example.items():
        dynamic[tensor] = dict.fromkeys(axes[name], torch.export.Dim.DYNAMIC)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        traced = torch.export.export(module.eval(), tuple(example.values()), dynamic_shapes=dynamic, strict=False)
        program = torch.onnx.export(
            traced,
            dynamo=True,
            opset_version=OPSET,
            input_names=list(example),
            output_names=["output"],
            custom_translation_table={torch.ops.aten.gelu.default: _gelu, torch.ops.aten.index_select.default: _gather},
            optimize=False,
            verbose=False,
        )
    assert program is not None
    # The exporter's own optimizer also rewrites patterns, in a time that grows with the square of the graph's size.
    onnxscript.optimizer.fold_constants(program.model, onnx_shape_inference=True)
    passes.RemoveUnusedNodesPass()(program.model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(program.model)
    passes.DeduplicateInitializersPass()(program.model)
    passes.CommonSubexpressionEliminationPass()(program.model)
    passes.NameFixPass()(program.model)
    model = program.model_proto
    for part in (model.graph, *model.graph.node, *model.graph.input, *model.graph.output):
        part.ClearField("metadata_props")  # Stack traces, with the paths of this installation.
    model.graph.ClearField("value_info")
    return model


def _gelu(x: Any, approximate: str = "none") -> Any:
    """Write GELU in the order that ONNX Runtime recognises and fuses."""

    def number(value: Any) -> Any:
        return op.CastLike(value, x)

    if approximate == "tanh":
        cubic = op.Add(x, op.Mul(op.Pow(x, number(3.0)), number(0.044715)))
        sigmoid = op.Tanh(op.Mul(cubic, number(math.sqrt(2 / math.pi))))
    else:
        sigmoid = op.Erf(op.Div(x, number(math.sqrt(2))))
    return op.Mul(op.Mul(x, op.Add(sigmoid, number(1.0))), number(0.5))


def _gather(x: Any, dim: int, index: Any) -> Any:
    """Write `index_select` without widening its indices to 64 bits."""
    first_axis: Any = op.Constant(value_ints=[0])
    return op.Gather(x, index if len(index.shape) else op.Unsqueeze(index, first_axis), axis=dim)


def _set_metadata(model: onnx.ModelProto, net: MAT) -> None:
    """Name the dynamic axes, store the configuration, and remove the placeholders' opset."""
    for value, factor in ((model.graph.input[0], ""), (model.graph.output[0], f"{net.upscale}*")):
        batch, _, height, width = value.type.tensor_type.shape.dim
        batch.dim_param, height.dim_param, width.dim_param = "batch", f"{factor}height", f"{factor}width"
    model.ClearField("opset_import")
    model.opset_import.append(onnx.helper.make_opsetid("", OPSET))
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import)  # So that older runtimes open it.
    onnx.helper.set_model_props(model, {METADATA_KEY: json.dumps(getattr(net, "network_g", net.config))})
