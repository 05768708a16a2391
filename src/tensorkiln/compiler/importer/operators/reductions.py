"""Reductions, and the softmax family."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from tensorkiln.compiler.graph import dtypes, ops
from tensorkiln.compiler.graph.primitives import Elementwise, Reduce
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.importer.arguments import (
    Listed,
    axis_of,
    divided,
    numbers,
    require_at_least,
)
from tensorkiln.compiler.importer.operators.arithmetic import absolute, is_nan, of_reals
from tensorkiln.compiler.importer.operators.shapes import without_axes
from tensorkiln.compiler.importer.registry import Site, operator
from tensorkiln.plan import sizes

Reducer = Callable[[Tensor, Sequence[int]], Tensor]


def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Reduced axes stay, at size 1."""
    return divided(ops.reduce("add", x, axes), sizes.product(x.shape[axis] for axis in axes))


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    if not dtypes.is_float(x.dtype):
        return ops.cast(_log_sum_exp(ops.cast(x, dtypes.FLOAT64), axes), x.dtype)
    peak = ops.reduce("max", x, axes)
    shift = ops.apply("where", absolute(peak) < math.inf, peak, 0)
    return ops.apply("log", ops.reduce("add", ops.apply("exp", x - shift), axes)) + shift


_REDUCERS: dict[str, Reducer] = {
    "ReduceSum": partial(ops.reduce, "add"),
    "ReduceProd": partial(ops.reduce, "mul"),
    "ReduceMax": partial(ops.reduce, "max"),
    "ReduceMin": partial(ops.reduce, "min"),
    "ReduceMean": mean,
    "ReduceSumSquare": lambda x, axes: ops.reduce("add", x * x, axes),
    "ReduceL1": lambda x, axes: ops.reduce("add", absolute(x), axes),
    "ReduceL2": lambda x, axes: of_reals("sqrt", ops.reduce("add", x * x, axes)),
    "ReduceLogSum": lambda x, axes: of_reals("log", ops.reduce("add", x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


@operator(*_REDUCERS)
def reduce(
    x: Tensor, axes: Listed | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0, node: Site
) -> Tensor:
    given = [] if axes is None else numbers(axes, "the axes")
    places = sorted({axis_of(axis, x.rank) for axis in given}) if given or noop_with_empty_axes else range(x.rank)
    result = _REDUCERS[node.op_type](x, places)
    return result if keepdims else without_axes(result, places)


def is_among(x: Tensor, best: Tensor) -> Tensor:
    """Where `x` is the extreme that a reduction found in it. An equality keeps both out of 16-bit storage."""
    found = ops.apply("equal", x, best)
    return found | is_nan(x) if dtypes.is_float(x.dtype) else found


def place_of(function: str, x: Tensor, axis: int, last: bool = False) -> Tensor:
    """Where along `axis` the "max" or the "min" is. The axis stays, at size 1."""
    extent = require_at_least(x.shape[axis], 1, "the size of the searched axis")
    best = ops.reduce(function, x, [axis])
    places = ops.apply("where", is_among(x, best), ops.positions(x.shape, axis), 0 if last else extent - 1)
    return ops.reduce("max" if last else "min", places, [axis])


@operator("ArgMax", "ArgMin")
def arg_best(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0, node: Site) -> Tensor:
    axis = axis_of(axis, x.rank)
    result = place_of("max" if node.op_type == "ArgMax" else "min", x, axis, bool(select_last_index))
    return result if keepdims else without_axes(result, [axis])


def _softmax_axes(x: Tensor, axis: int | None, opset: int) -> list[int]:
    """Before opset 13, all the axes from `axis` on count as one."""
    if opset < 13:
        return list(range(axis_of(1 if axis is None else axis, x.rank), x.rank))
    return [axis_of(-1 if axis is None else axis, x.rank)]


def log_softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    shifted = x - ops.reduce("max", x, axes)
    return shifted - _log_of_powers(shifted, axes)


def _log_of_powers(shifted: Tensor, axes: Sequence[int]) -> Tensor:
    """log(sum(exp(shifted))), where the peak is 0."""
    # The peak's own 1 is kept out of the sum, where it would round away a near-certain class's small loss.
    is_peak = shifted >= 0
    others = ops.reduce("add", ops.apply("where", is_peak, 0, ops.apply("exp", shifted)), axes)
    ties = ops.reduce("add", ops.cast(is_peak, shifted.dtype), axes) - 1
    return ops.apply("log1p", others + ties)


@operator("Log")
def log(x: Tensor) -> Tensor:
    """A LogSoftmax that is spelled out is as exact as the operator."""
    match x:
        case Tensor(
            Reduce("add", axes, window),
            [Tensor(Elementwise("exp"), [Tensor(Elementwise("sub"), [scores, peak]) as shifted])],
        ) if peak.op == Reduce("max", axes, window) and peak.inputs == (scores,):
            return _log_of_powers(shifted, axes)
    return of_reals("log", x)


@operator("Softmax", "LogSoftmax")
def softmax(x: Tensor, *, axis: int | None = None, node: Site) -> Tensor:
    function = ops.softmax if node.op_type == "Softmax" else log_softmax
    return function(x, _softmax_axes(x, axis, node.opset))


@operator("Hardmax")
def hardmax(x: Tensor, *, axis: int | None = None, node: Site) -> Tensor:
    axes = _softmax_axes(x, axis, node.opset)
    first = axes[0]
    rows = ops.reshape(x, (*x.shape[:first], sizes.product(x.shape[at] for at in axes), *x.shape[axes[-1] + 1 :]))
    is_first = ops.apply("equal", ops.positions(rows.shape, first), place_of("max", rows, first))
    return ops.reshape(ops.cast(is_first, x.dtype), x.shape)
