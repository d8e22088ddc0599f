"""Exporting the network as one ONNX graph of standard operators, for any batch size, height and width.

Attention runs in a `Loop` over rows of tiles, which keeps its logits in the cache and bounds its memory. torch has no
public way to export a loop, so the network is traced with a placeholder for each, and the loop's body is traced apart.
"""

import json
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnx.inliner
import onnxscript  # noqa: F401 (torch's exporter needs it: fail early if it is missing)
import torch
from onnx import TensorProto
from onnx.helper import make_function, make_graph, make_node, make_tensor, make_tensor_value_info
from torch import Tensor, nn
from torch.onnx.ops import symbolic

from mat_arch.archs.mat_arch import MAT, TILE, Tiles, attend
from mat_arch.export.layers import rearrange
from mat_arch.utils.files import atomic_write
from mat_arch.weights.checkpoints import METADATA_KEY

OPSET = 18  # The oldest that torch's exporter writes.
DOMAIN = "mat_arch"  # The ONNX domain of the placeholders. None is left in the file.
# The arguments of `attend`: those that all rows of tiles share, and those that have an entry for each row.
SHARED, BY_ROW = ["q", "k", "v", "masks", "spans"], ["queries", "strips", "kinds"]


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
        indices = tiles.spans[0].flatten(), tiles.queries.flatten(1), tiles.strips.flatten(1, 2), tiles.kinds.flatten(1)
        inputs = [q, k, v, masks, *(index.int() for index in indices)]  # They live for the whole pass.
        return symbolic(f"{DOMAIN}::{name}", inputs, dtype=q.dtype, shape=shape, version=1)

    rearrange(net, placeholder)
    height, width = net.min_side + 19, net.min_side + 37  # Unequal, or the tracer would take them for one size.
    model = _trace(net, {"input": torch.zeros(2, net.config["num_in_ch"], height, width)}, (0, 2, 3))
    model.functions.extend(_loop_over_rows(name, *sizes) for name, sizes in loops.items())
    model = onnx.inliner.inline_local_functions(model)
    _set_metadata(model, net)
    onnx.checker.check_model(model)
    with atomic_write(path) as file:
        file.write(model.SerializeToString())


def _loop_over_rows(name: str, head_dim: int, span: int) -> onnx.FunctionProto:
    """Return the ONNX function `name`, which calls `attend` on each row of tiles and concatenates the results."""
    vectors = [torch.zeros(7, size) for size in (head_dim, head_dim, head_dim, span**2)]
    indices = [torch.zeros(shape, dtype=torch.int32) for shape in (3 * span, 3 * TILE**2, (5, span), 3 * TILE**2)]
    traced = _trace(Attend(), dict(zip(SHARED + BY_ROW, vectors + indices, strict=True)), (0,)).graph
    go_on, still_go_on = (make_tensor_value_info(each, TensorProto.BOOL, []) for each in ("go_on", "still_go_on"))
    body = make_graph(
        [
            *(make_node("Gather", [f"all_{each}", "row"], [each]) for each in BY_ROW),
            *traced.node,
            make_node("Identity", ["go_on"], ["still_go_on"]),
        ],
        "row_of_tiles",
        [make_tensor_value_info("row", TensorProto.INT64, []), go_on],
        [still_go_on, make_tensor_value_info("output", TensorProto.FLOAT, [None, head_dim])],
        traced.initializer,
    )
    nodes = [
        make_node("Shape", ["all_queries"], ["first_size"], end=1),
        make_node("Squeeze", ["first_size"], ["rows"]),
        make_node("Constant", [], ["true"], value=make_tensor("", TensorProto.BOOL, [], [True])),
        make_node("Loop", ["rows", "true"], ["stacked"], body=body),
        make_node("Constant", [], ["shape"], value_ints=[-1, head_dim]),
        make_node("Reshape", ["stacked", "shape"], ["result"]),
    ]
    inputs = SHARED + [f"all_{each}" for each in BY_ROW]
    return make_function(DOMAIN, name, inputs, ["result"], nodes, [onnx.helper.make_opsetid("", OPSET)])


def _trace(module: nn.Module, example: dict[str, Tensor], axes: Sequence[int]) -> onnx.ModelProto:
    """Export `module` to ONNX, with `axes` of every input dynamic. `example` has the inputs by name, in order."""
    dynamic = torch.export.ShapesCollection()
    for tensor in example.values():
        dynamic[tensor] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        traced = torch.export.export(module.eval(), tuple(example.values()), dynamic_shapes=dynamic, strict=False)
        program = torch.onnx.export(
            traced, dynamo=True, opset_version=OPSET, input_names=list(example), output_names=["output"], verbose=False
        )
    assert program is not None
    model = program.model_proto
    for part in (model.graph, *model.graph.node, *model.graph.input, *model.graph.output):
        part.ClearField("metadata_props")  # Stack traces, with the paths of this installation.
    model.graph.ClearField("value_info")
    return model


def _set_metadata(model: onnx.ModelProto, net: MAT) -> None:
    """Name the dynamic axes, store the configuration, and remove the placeholders' opset."""
    for value, factor in ((model.graph.input[0], ""), (model.graph.output[0], f"{net.upscale}*")):
        batch, _, height, width = value.type.tensor_type.shape.dim
        batch.dim_param, height.dim_param, width.dim_param = "batch", f"{factor}height", f"{factor}width"
    model.ClearField("opset_import")
    model.opset_import.append(onnx.helper.make_opsetid("", OPSET))
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import)  # So that older runtimes open it.
    onnx.helper.set_model_props(model, {METADATA_KEY: json.dumps(getattr(net, "network_g", net.config))})
