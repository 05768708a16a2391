"""Rewrites of what is computed from positions alone, as exporters do to build masks and to spell strided views."""

from __future__ import annotations

import numpy as np

from tensorkiln.compiler.graph import constants, dtypes, indexing, ops
from tensorkiln.compiler.graph.functions import FUNCTIONS
from tensorkiln.compiler.graph.primitives import Concat, Constant, Elementwise, Index, Iota, View
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Size

_DEEPEST = 4  # levels of arithmetic


def settled_comparison(tensor: Tensor, function: str) -> Tensor | None:
    """A comparison that the ranges of its sides decide, such as arange(n) >= 0."""
    definition, everywhere = FUNCTIONS[function], indexing.axes(tensor.shape)
    if not definition.compares or definition.on_sizes is None:
        return None
    sides = [expression(x, everywhere) for x in tensor.inputs]
    if None in sides or (truth := definition.on_sizes(*sides)) is None:
        return None
    return ops.broadcast_to(ops.constant(truth, dtypes.BOOL), tensor.shape)


def gather_as_view(gather: Tensor) -> Tensor | None:
    """x[f(i), g(j)] is a view, if f and g are known and in range."""
    source, *chosen = gather.inputs
    index = []
    for x, extent in zip(chosen, source.shape, strict=True):
        position = expression(x, indexing.axes(gather.shape))
        if position is None or indexing.undecided([(position, extent)]):
            return None
        index.append(position)
    return ops.view(source, gather.shape, lambda *_: index)


def expression(x: Tensor, index: Index, depth: int = _DEEPEST) -> Size | None:
    """The integer x[index], with broadcasting, if it is known before run time."""
    if x.dtype != dtypes.INT64 or 0 in x.shape:
        return None
    index = indexing.broadcast_index(index, x.shape)
    match x.op:
        case Iota(value):
            return indexing.bind([value], indexing.axes(x.shape), index)[0]
        case Constant(value):
            return sizes.as_size(value.item()) if value.size == 1 else _affine(x, index)
        case View(bounds=()):
            return expression(x.inputs[0], indexing.through_view(x, index)[0], depth)
        case Concat(axis) if isinstance(place := index[axis], int) and all(part.shape[axis] == 1 for part in x.inputs):
            return expression(x.inputs[place], index, depth)
        case Elementwise("add" | "sub" | "mul" as function) if depth:
            a, b = (expression(operand, index, depth - 1) for operand in x.inputs)
            return None if a is None or b is None else FUNCTIONS[function].on_sizes(a, b)  # type: ignore[misc]
    return None


def _affine(constant: Tensor, index: Index) -> Size | None:
    """Of a constant that rises by a fixed step along each axis."""
    value = constant.value
    if value is None or value.size > constants.FOLDED_ELEMENTS:
        return None
    start = int(value.flat[0])
    steps = [int(value.take(min(1, extent - 1), axis).flat[0]) - start for axis, extent in enumerate(value.shape)]
    if max(map(abs, (start, *steps))) >= 2**31:
        return None
    rising = start + np.tensordot(steps, np.indices(value.shape), 1)
    return start + indexing.address(index, tuple(steps)) if (value == rising).all() else None
