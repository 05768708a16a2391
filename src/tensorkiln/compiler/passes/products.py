"""Brings convolutions and matrix products to the one form that the tensor-core kernel computes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tensorkiln.compiler import precision, ranges
from tensorkiln.compiler.graph import dtypes, indexing, ops
from tensorkiln.compiler.graph.primitives import Arrange, Conv, Custom, Lines, MatMul
from tensorkiln.compiler.graph.tensor import Graph, Tensor
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.passes.stems import aligned
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Shape

_NARROWEST_GROUP = 32  # channels that keep tensor cores busy


def lower_products(graph: Graph, options: Options) -> Graph:
    precisions = precision.product_precisions(graph, options)

    def rule(tensor: Tensor, original: Tensor) -> Tensor | None:
        if isinstance(tensor.op, Custom):
            return _with_narrow_factors(tensor, tensor.op, precision.precision_of(tensor, options))
        if not isinstance(tensor.op, Conv | MatMul):
            return None
        if 0 in tensor.shape or 0 in tensor.inputs[-1].shape:
            return ops.broadcast_to(ops.constant(0, tensor.dtype), tensor.shape)
        if isinstance(tensor.op, Conv):
            return _conv(tensor, tensor.op, precisions[original])
        return _matmul(tensor, precisions[original])

    return graph.rewritten(rule)


def _with_narrow_factors(node: Tensor, op: Custom, mode: str) -> Tensor:
    inputs = list(node.inputs)
    for place in op.factors:
        weights = inputs[place].inputs[0].value
        if weights is not None and weights.dtype != dtypes.FLOAT64 and ranges.fits_fp16(weights):
            inputs[place] = _operand(inputs[place].inputs[0], tuple(range(weights.ndim)), (), mode)
    return replace(node, inputs=tuple(inputs))


def _operand(x: Tensor, order: tuple[int, ...], vector_axes: tuple[int, ...], mode: str) -> Tensor:
    return Tensor(Arrange(order, precision.STORED_AS.get(mode, x.dtype), vector_axes), (x,), x.shape, x.dtype)


def _matrices(x: Tensor, mode: str) -> Tensor:
    return _operand(x, tuple(range(x.rank)), (x.rank - 1, x.rank - 2), mode)


def _right_operand(x: Tensor, mode: str) -> Tensor:
    """Weights are packed with k innermost, which tensor cores of every type read directly."""
    if x.value is None:
        return _matrices(x, mode)
    return _operand(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2), (x.rank - 2,), mode)


def _product(lefts: list[Tensor], right: Tensor, mode: str, kind: str, lines: Lines | None = None) -> Tensor:
    dtype = {"int8": dtypes.INT32, "fp8": dtypes.FLOAT32}.get(mode, right.dtype)
    return Tensor(MatMul(mode, kind, lines), (*lefts, right), (*lefts[0].shape[:2], right.shape[2]), dtype)


def _matmul(tensor: Tensor, mode: str) -> Tensor:
    a, b = _matrices(tensor.inputs[0], mode), _right_operand(tensor.inputs[1], mode)
    batch = tensor.shape[:-2]
    if sizes.product(b.shape[:-2]) == 1:  # all rows share the right operand
        a, b = ops.reshape(a, (1, sizes.product(a.shape[:-1]), a.shape[-1])), ops.reshape(b, (1, *b.shape[-2:]))
    else:
        a, b = (
            ops.reshape(ops.broadcast_to(x, (*batch, *x.shape[-2:])), (sizes.product(batch), *x.shape[-2:]))
            for x in (a, b)
        )
    return ops.reshape(_product([a], b, mode, "matmul"), tensor.shape)


def _conv(tensor: Tensor, op: Conv, mode: str) -> Tensor:
    *inputs, weights = tensor.inputs
    batch, filters, space = *tensor.shape[:2], tensor.shape[2:]
    if (weights.shape[1] == 1 and op.groups > 1) or weights.dtype == dtypes.FLOAT64:
        return _by_windows(tensor, op)
    if op.groups > 1:
        weights, op = _merge_groups(weights, op)
    elif len(inputs) == 1:
        inputs[0], weights, op, space = aligned(inputs[0], weights, op, space)
    rank, groups = len(space), op.groups
    lefts = [_unfolded(x, space, weights.shape[2:], op, mode) for x in inputs]
    columns, depth = weights.shape[0] // groups, sizes.product(weights.shape[1:])
    rows = ops.reshape(ops.move_axis(weights, 1, -1), (groups, columns, depth))
    taps = sizes.highest(weights.shape[2])
    overlaps = taps > op.strides[0] and op.dilations[0] == 1
    lines = Lines(space[0], sizes.product(space[1:]), taps, op.strides[0]) if overlaps else None
    product = _product(lefts, _right_operand(ops.transpose(rows, (0, 2, 1)), mode), mode, "conv", lines)
    product = ops.reshape(product, (groups, batch, *tensor.shape[2:], filters // groups))
    return ops.reshape(ops.transpose(product, (1, 0, rank + 2, *range(2, rank + 2))), tensor.shape)


def _unfolded(x: Tensor, space: Shape, taps: Shape, op: Conv, mode: str) -> Tensor:
    """[groups, pixels, taps * channels of a group], as a view of a channels-last x."""
    batch, channels = x.shape[0], x.shape[1] // op.groups
    # A kernel pads with one value only, so zeros around x itself must then be in memory.
    must_be_whole = op.fill and indexing.through_views(x, indexing.axes(x.shape))[2]
    x = _operand(x, (0, *range(2, x.rank), 1), () if must_be_whole else (1,), mode)
    windows = ops.windows(x, space, taps, op.strides, op.dilations, op.pads, op.fill)
    windows = ops.reshape(windows, (batch, op.groups, channels, *space, *taps))
    windows = ops.transpose(windows, (1, 0, *range(3, windows.rank), 2))
    return ops.reshape(windows, (op.groups, batch * sizes.product(space), sizes.product(taps) * channels))


def _by_windows(tensor: Tensor, op: Conv) -> Tensor:
    """Without tensor cores: depthwise filters have no depth to feed them, and they lack doubles."""
    x, weights = tensor.inputs
    (batch, filters, *space), (_, depth, *taps) = tensor.shape, weights.shape
    windows = ops.windows(x, tuple(space), tuple(taps), op.strides, op.dilations, op.pads, op.fill)
    per_group = filters // op.groups
    windows = ops.view(
        windows, (batch, filters, depth, *space, *taps), lambda n, k, c, *rest: (n, k // per_group * depth + c, *rest)
    )
    if weights.value is not None:
        weights = Tensor(
            Arrange((*range(1, weights.rank), 0), dtypes.computed_as(weights.dtype)),
            (weights,),
            weights.shape,
            weights.dtype,
        )
    products = windows * ops.reshape(weights, (1, filters, depth, *[1] * len(space), *taps))
    return ops.reshape(ops.reduce("add", products, (2, *range(-len(taps), 0)), window=True), tensor.shape)


def _merge_groups(weights: Tensor, op: Conv) -> tuple[Tensor, Conv]:
    """Narrow groups become fewer, wider ones with block-diagonal weights."""
    filters, depth, *taps = map(sizes.highest, weights.shape)
    merged = max(
        count
        for count in range(1, op.groups + 1)
        if op.groups % count == 0 and (count == 1 or count * depth <= _NARROWEST_GROUP)
    )
    if merged == 1 or weights.value is None:
        return weights, op
    blocks = np.zeros((filters, merged, depth, *taps), weights.value.dtype)
    blocks[np.arange(filters), np.arange(filters) // (filters // op.groups) % merged] = weights.value
    return ops.constant(blocks.reshape(filters, merged * depth, *taps), weights.dtype), replace(
        op, groups=op.groups // merged
    )
