"""Small questions that passes ask of a tensor."""

from __future__ import annotations

import itertools

import numpy as np

from tensorkiln.compiler.graph import dtypes, indexing, ops
from tensorkiln.compiler.graph.primitives import Elementwise, View
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.plan import sizes

VECTOR = 8  # 16-bit channels in a 16-byte load


def operands_of(tensor: Tensor, function: str) -> tuple[Tensor, ...]:
    """None of them, unless `tensor` is that elementwise function."""
    return tensor.inputs if tensor.op == Elementwise(function) else ()


def with_number(tensor: Tensor, function: str) -> tuple[Tensor, float] | None:
    """(x, c), if `tensor` is function(x, c) for a number c. Sums and products may be written either way round."""
    operands = operands_of(tensor, function)
    for x, other in (operands, operands[::-1])[: 2 if function in ("add", "mul") else 1] if operands else ():
        if x.shape == tensor.shape and (number := ops.uniform_value(other)) is not None:
            return x, number
    return None


def with_row(tensor: Tensor, function: str) -> tuple[Tensor, np.ndarray] | None:
    """(x, c), if `tensor` is function(x, c) or function(c, x), for a constant that is the same in all rows."""
    for x, other in itertools.permutations(operands_of(tensor, function), 2):
        if x.shape == tensor.shape and other.value is not None and set(other.shape[:-1]) <= {1}:
            return x, other.value.astype(np.float32).reshape(-1)
    return None


def scaled(tensor: Tensor) -> tuple[Tensor, float] | None:
    """(x, c), if `tensor` is the float x * c, or x / (1 / c)."""
    if not dtypes.is_float(tensor.dtype):
        return None
    quotient = with_number(tensor, "div")
    return (quotient[0], 1 / quotient[1]) if quotient and quotient[1] else with_number(tensor, "mul")


def is_reshape(x: Tensor) -> bool:
    if not isinstance(x.op, View) or x.op.bounds or x.inputs[0].size != x.size:
        return False
    return indexing.flatten(x.op.index, x.inputs[0].shape) == indexing.flatten(indexing.axes(x.shape), x.shape)


def is_reshape_of_rows(x: Tensor) -> bool:
    """A reshape that keeps the last axis."""
    return is_reshape(x) and x.inputs[0].shape[-1:] == x.shape[-1:]


def uncast(x: Tensor) -> Tensor:
    """Without the casts between floats that kernels compute in FP32 anyway."""
    while operands_of(x, "cast") and {x.dtype, x.inputs[0].dtype} <= {dtypes.FLOAT32, *dtypes.HALVES}:
        x = x.inputs[0]
    return x


def compact(x: Tensor) -> Tensor:
    """`x` at size 1 along the axes where it only repeats itself, so that it broadcasts back to `x`."""
    if 0 in x.shape:
        return x
    if (value := x.value) is not None:
        for axis in range(value.ndim):
            first, last = (value.take([at], axis) for at in (0, -1))
            if first.tobytes() == last.tobytes() and (value == first).all():
                value = first
        return x if value.shape == x.shape else ops.constant(value, x.dtype)
    if not isinstance(x.op, View):
        return x
    variables = indexing.axes(x.shape)
    source, index, bounds = indexing.through_views(x, variables)
    if bounds or isinstance(source.op, View):
        return x
    used = frozenset().union(*map(sizes.variables, index))
    shape = tuple(
        extent if sizes.as_atom(at) in used or sizes.lowest(extent) < 1 else 1
        for at, extent in zip(variables, x.shape, strict=True)
    )
    return x if shape == x.shape else ops.view(source, shape, lambda *at: indexing.bind(index, variables, at))
