"""MAT's layers as sequences of kernels, each with its backward pass.

A forward pass returns its output and, if `keep` is set, the feature maps that its backward pass needs.
A backward pass returns the gradient of `x`, followed by those of the parameters.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from mat_arch.kernels.numba import activation, dense, depthwise, regional
from mat_arch.kernels.numba.dense import Dense
from mat_arch.kernels.numba.memory import new_planes, new_planes_with_margin
from mat_arch.kernels.numba.precision import BF16, FP32, Precision

BAND = 246  # rows that `star_block` processes at once; with MSConv's margins, a multiple of the tile height


class Settings(NamedTuple):
    dilations: list[int]
    scale: float
    eps: float
    bf16: bool
    keep: bool

    @property
    def precision(self) -> Precision:
        return BF16 if self.bf16 else FP32


def _linear(parameters: list[Tensor], s: Settings) -> Dense:
    weight, bias = parameters
    return Dense(weight.reshape(1, len(weight), -1, 1, 1), bias, s.precision)


def _norm_linear(parameters: list[Tensor], s: Settings) -> Dense:
    """Return LayerNorm and a linear layer as one `Dense`, with the norm's weight and bias folded into the layer."""
    gain, shift, weight, bias = parameters
    weight = weight.flatten(1)
    return _linear([weight * gain, bias + (weight * shift).sum(1)], s)._replace(eps=s.eps)


def _norm_linear_backward(
    dy: Tensor, x: Tensor, dresidual: Tensor, parameters: list[Tensor], s: Settings
) -> list[Tensor]:
    """Return the gradient of `x` plus `dresidual`, then those of the norm's and the layer's weight and bias."""
    gain, shift, weight, _ = parameters
    dx, dfolded, dbias = dense.backward(dy, x, _norm_linear(parameters, s), dresidual)
    weight, dfolded, column = weight.flatten(1), dfolded.view(len(weight), -1), dbias[:, None]
    return [dx, (weight * dfolded).sum(0), (weight * column).sum(0), dfolded * gain + column * shift, dbias]


def conv(x: Tensor, parameters: list[Tensor], s: Settings, residual: Tensor = dense.NOTHING) -> list[Tensor]:
    weight, bias = parameters
    return [dense.forward(x, Dense(weight[None], bias, s.precision), residual)]


def conv_backward(dy: Tensor, x: Tensor, parameters: list[Tensor], kept: list[Tensor], s: Settings) -> list[Tensor]:
    weight, bias = parameters
    return list(dense.backward(dy, x, Dense(weight[None], bias, s.precision)))


def attention_precision(channels: int, tables: list[Tensor], s: Settings) -> Precision:
    """Return the precision in which q, k and v are packed."""
    return s.precision.or_fp32_if_odd(channels // sum(table.shape[0] for table in tables))


def _attend(qkv: Tensor, tables: list[Tensor], s: Settings, precision: Precision, y: Tensor) -> Tensor:
    """Write attention to `y`, for each group of heads with its position bias and dilation. `qkv` has a margin."""
    groups = zip(qkv.chunk(len(tables), 1), tables, s.dilations, y.chunk(len(tables), 1), strict=True)
    for inputs, table, dilation, out in groups:
        regional.forward(inputs, table, dilation, s.scale, precision, out)
    return y


def _attend_backward(dy: Tensor, qkv: Tensor, tables: list[Tensor], s: Settings, precision: Precision) -> list[Tensor]:
    dqkv = new_planes(dy, qkv.shape[1] * precision.per_word)
    groups = zip(*(tensor.chunk(len(tables), 1) for tensor in (dy, qkv, dqkv)), tables, s.dilations, strict=True)
    dtables = [
        regional.backward(dout, inputs, table, dilation, s.scale, precision, out)
        for dout, inputs, out, table, dilation in groups
    ]
    return [dqkv, *dtables]


def _copy_with_margin(qkv: Tensor) -> Tensor:
    planes = new_planes_with_margin(qkv, qkv.shape[1])
    planes[..., : qkv.shape[3]] = qkv
    return planes


def attention(qkv: Tensor, tables: list[Tensor], s: Settings) -> list[Tensor]:
    """Compute attention alone, in fp32."""
    return [_attend(_copy_with_margin(qkv), tables, s, FP32, new_planes(qkv, qkv.shape[1] // 3))]


def attention_backward(dy: Tensor, qkv: Tensor, tables: list[Tensor], kept: list[Tensor], s: Settings) -> list[Tensor]:
    return _attend_backward(dy, _copy_with_margin(qkv), tables, s, FP32)


def attention_block(x: Tensor, parameters: list[Tensor], s: Settings) -> list[Tensor]:
    """Compute x + attn(norm(x)).

    `parameters` holds the weight and bias of the norm, `qkv` and `proj`, and then the position biases.
    """
    to_qkv, proj, tables = _norm_linear(parameters[:4], s), _linear(parameters[4:6], s), parameters[6:]
    y, precision = new_planes(x, x.shape[1]), attention_precision(x.shape[1], tables, s)
    # Computing one group of heads at a time takes a third of the memory, and keeps data in the cache for longer.
    groups = 1 if s.keep else len(tables)
    qkv = new_planes_with_margin(x, len(to_qkv.bias) // (groups * precision.per_word))
    if s.keep:
        dense.forward(x, to_qkv, y=qkv[..., : x.shape[3]])
        return [dense.forward(_attend(qkv, tables, s, precision, y), proj, x), qkv.view(precision.saved_as), y]
    weights, biases, outs = to_qkv.weight.chunk(groups, 1), to_qkv.bias.chunk(groups), y.chunk(groups, 1)
    for weight, bias, table, dilation, out in zip(weights, biases, tables, s.dilations, outs, strict=True):
        dense.forward(x, to_qkv._replace(weight=weight, bias=bias), y=qkv[..., : x.shape[3]])
        regional.forward(qkv, table, dilation, s.scale, precision, out)
    return [dense.forward(y, proj, x, y)]


def attention_block_backward(
    dy: Tensor, x: Tensor, parameters: list[Tensor], kept: list[Tensor], s: Settings
) -> list[Tensor]:
    (qkv, attended), precision = kept, attention_precision(x.shape[1], parameters[6:], s)
    dattended = new_planes(x, x.shape[1] // precision.per_word)
    _, *dproj = dense.backward(dy, attended, _linear(parameters[4:6], s), dx=dattended)
    dqkv, *dtables = _attend_backward(dattended, qkv, parameters[6:], s, precision)
    return [*_norm_linear_backward(dqkv, x, dy, parameters[:4], s), *dproj, *dtables]


def hidden_precision(parameters: list[Tensor], s: Settings) -> Precision:
    """Return the precision in which the output of `star_block`'s `fc1` is packed."""
    return s.precision.or_fp32_if_odd(*(parameter.shape[0] for parameter in parameters[6:]))


def _ms_conv(parameters: list[Tensor], precision: Precision = FP32) -> depthwise.Filters:
    groups = len(parameters) // 2
    return depthwise.join(parameters[:groups], parameters[groups:], True, precision)


def _star(parameters: list[Tensor], s: Settings) -> Dense:
    """Return MSConv, the star operation and `fc2` as one `Dense`."""
    return _linear(parameters[:2], s)._replace(filters=_ms_conv(parameters[2:], s.precision))


def star_block(x: Tensor, parameters: list[Tensor], s: Settings) -> list[Tensor]:
    """Compute x + ffn(norm(x)).

    `parameters` holds the weight and bias of the norm, `fc1` and `fc2`, then MSConv's weights, then its biases.
    """
    fc1, star, precision = _norm_linear(parameters[:4], s), _star(parameters[4:], s), hidden_precision(parameters, s)
    words = len(fc1.bias) // precision.per_word
    if s.keep:
        hidden = dense.forward(x, fc1, y=new_planes(x, words))
        return [dense.forward(hidden, star, x), hidden.view(precision.saved_as)]
    # Process a large image in bands of rows, so that the wide hidden layer is never all in memory.
    y, reach = new_planes(x, x.shape[1]), max(star.filters.groups.sizes) // 2
    hidden = new_planes(x[:, :, : BAND + 2 * reach], words)
    for top in range(0, x.shape[2], BAND) if hidden.shape[2] < x.shape[2] else [0]:
        start = max(top - reach, 0)
        rows, out = x[:, :, start : start + hidden.shape[2]], y[:, :, start : start + hidden.shape[2]]
        above = out[:, :, : top - start].clone()  # finished rows, which this band's margin overwrites
        dense.forward(dense.forward(rows, fc1, y=hidden[:, :, : rows.shape[2]]), star, rows, out)
        out[:, :, : top - start] = above
    return [y]


def star_block_backward(
    dy: Tensor, x: Tensor, parameters: list[Tensor], kept: list[Tensor], s: Settings
) -> list[Tensor]:
    (hidden,), star = kept, _star(parameters[4:], s)
    dfiltered, *dfc2 = dense.backward(dy, hidden, star)
    dhidden, dfilters = depthwise.backward(dfiltered, hidden, star.filters)
    return [*_norm_linear_backward(dhidden, x, dy, parameters[:4], s), *dfc2, *dfilters]


def filter_block(x: Tensor, parameters: list[Tensor], s: Settings) -> list[Tensor]:
    """Compute dwconv(fc1(norm(x))). `parameters` are those of `star_block`, without `fc2`'s."""
    hidden = dense.forward(x, _norm_linear(parameters[:4], s))
    return [depthwise.forward(hidden, _ms_conv(parameters[4:])), *[hidden] * s.keep]


def filter_block_backward(
    dy: Tensor, x: Tensor, parameters: list[Tensor], kept: list[Tensor], s: Settings
) -> list[Tensor]:
    dhidden, dfilters = depthwise.backward(dy, kept[0], _ms_conv(parameters[4:]))
    return [*_norm_linear_backward(dhidden, x, dense.NOTHING, parameters[:4], s), *dfilters]


def _gated(means: Tensor, parameters: list[Tensor], s: Settings) -> tuple[Dense, Tensor, Tensor]:
    """Return LAB's last layer with each image's channel attention folded in, the gates, and the input of their SiLU."""
    squeeze, squeeze_bias, excite, excite_bias, weight, bias = parameters
    with torch.autocast("cpu", enabled=False):
        squeezed = F.linear(means, squeeze.flatten(1), squeeze_bias)
        gates = F.linear(F.silu(squeezed), excite.flatten(1), excite_bias).sigmoid()
    return Dense(weight * gates[:, None, :, None, None], bias, s.precision), gates, squeezed


def local_block(x: Tensor, parameters: list[Tensor], s: Settings) -> list[Tensor]:
    """Compute LAB. `parameters` holds the weight and bias of each of its layers, in order."""
    kept: list[Tensor] = []

    def keep(y: Tensor) -> Tensor:
        kept.extend([y] * s.keep)
        return y

    y = keep(dense.forward(x, _linear(parameters[:2], s)))
    y = keep(activation.forward(y, s.precision, in_place=not s.keep)[0])
    y = keep(depthwise.forward(y, depthwise.join(parameters[2:3], parameters[3:4], skip=False)))
    y, means = activation.forward(y, s.precision, in_place=not s.keep)
    return [dense.forward(y, _gated(means, parameters[4:], s)[0], x), *kept]


def local_block_backward(
    dy: Tensor, x: Tensor, parameters: list[Tensor], kept: list[Tensor], s: Settings
) -> list[Tensor]:
    widened, activated, filtered = kept
    features, means = activation.forward(filtered, s.precision)
    layer, gates, squeezed = _gated(means, parameters[4:], s)
    dfeatures, dgated, dbias = dense.backward(dy, features, layer)

    squeeze, excite, weight = (parameters[i].flatten(1) for i in (4, 6, 8))
    with torch.autocast("cpu", enabled=False):
        dexcited = (dgated.flatten(2) * weight).sum(1) * gates * (1 - gates)
        dsqueezed = torch.ops.aten.silu_backward(dexcited @ excite, squeezed)
        dgate = [dsqueezed.T @ means, dsqueezed.sum(0), dexcited.T @ F.silu(squeezed), dexcited.sum(0)]
        dmeans, dweight = dsqueezed @ squeeze, (dgated.flatten(2) * gates[:, None]).sum(0)

    filters = depthwise.join(parameters[2:3], parameters[3:4], skip=False)
    dfiltered = activation.backward(dfeatures, dmeans, filtered, s.precision)
    dactivated, dfilters = depthwise.backward(dfiltered, activated, filters)
    dwidened = activation.backward(dactivated, torch.zeros_like(dmeans), widened, s.precision)
    return [*dense.backward(dwidened, x, _linear(parameters[:2], s), dy), *dfilters, *dgate, dweight, dbias]
