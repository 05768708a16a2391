"""The least and the greatest value that a tensor's elements can have, whatever the data.

They bound the sizes that a model takes from its data. Each run checks its sizes against them, so what they leave out
of account, such as NaN, gives an error and no wrong result.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from tensorkiln.compiler.graph import constants, dtypes
from tensorkiln.compiler.graph.functions import FUNCTIONS
from tensorkiln.compiler.graph.primitives import Arrange, Concat, Constant, Elementwise, Gather, Iota, Reduce, View
from tensorkiln.compiler.graph.tensor import Tensor, ancestors
from tensorkiln.compiler.importer.host import is_small
from tensorkiln.plan import sizes

# Doubles that broadcast to the tensor's shape: one for each element of a small tensor, and else one for all.
Interval = tuple[np.ndarray, np.ndarray]

# These have their extremes where each operand is at one of its own.
_MONOTONIC = {"add", "sub", "mul", "max", "min", "floor", "ceil", "round", "exp", "sigmoid", "tanh", "erf", "cast"}
_EXACT = {"max", "min", "floor", "ceil", "round", "abs", "where"}
_ROUNDING_SLACK = 2.0**-9  # a float that is stored in 16 bits may move outwards


def interval_of(x: Tensor) -> Interval:
    known: dict[Tensor, Interval] = {}
    with np.errstate(all="ignore"):
        for tensor in ancestors([x], stop=lambda tensor: not _is_followed(tensor)):
            operands = [known[operand] for operand in tensor.inputs] if _is_followed(tensor) else []
            found = _derived(tensor, operands) if tensor.size != 0 else None
            known[tensor] = _within_type(found, tensor)
    return known[x]


def _is_followed(x: Tensor) -> bool:
    return isinstance(x.op, Elementwise | View | Concat | Gather | Reduce | Arrange)


def _within_type(found: Interval | None, x: Tensor) -> Interval:
    """An integer that may overflow may be anything."""
    least, greatest = map(float, dtypes.limits(x.dtype))
    low, high = found or (np.array(least), np.array(greatest))
    fits = (low >= least) & (high <= greatest)
    interval = np.where(fits, low, least), np.where(fits, high, greatest)
    return interval if is_small(x) else _hull([interval])


def _hull(intervals: Sequence[Interval]) -> Interval:
    return np.array(min(low.min() for low, _ in intervals)), np.array(max(high.max() for _, high in intervals))


def _spread(interval: Interval, x: Tensor) -> list[np.ndarray]:
    return [np.broadcast_to(end, constants.static(x.shape) or ()) for end in interval]


def _derived(x: Tensor, operands: Sequence[Interval]) -> Interval | None:
    by_element = all(map(is_small, (x, *x.inputs)))
    match x.op:
        case Constant(value) if value.dtype == object:
            low, high = (np.vectorize(end, otypes=[float])(value) for end in (sizes.lowest, sizes.highest))
            return low, high
        case Constant(value):
            return (
                (value.astype(float),) * 2
                if by_element
                else (np.array(value.min(), float), np.array(value.max(), float))
            )
        case Iota(value):
            return np.array(sizes.lowest(value), float), np.array(sizes.highest(value), float)
        case View(index, bounds=()) if by_element and (grids := constants.on_grid(index, x.shape)) is not None:
            low, high = (end[tuple(grids)] for end in _spread(operands[0], x.inputs[0]))
            return low, high
        case View(bounds=bounds, fill=fill) if bounds:
            return _hull([operands[0], (np.array(fill, float),) * 2])
        case View() | Gather() | Arrange() | Reduce("max" | "min"):
            return _hull(operands[:1])
        case Concat(axis) if by_element:
            low, high = (np.concatenate(ends, axis) for ends in zip(*map(_spread, operands, x.inputs), strict=True))
            return low, high
        case Concat():
            return _hull(operands)
        case Reduce("add", axes):
            count = sizes.product(x.inputs[0].shape[axis] for axis in axes)
            counts = np.array(sizes.lowest(count), float), np.array(sizes.highest(count), float)
            return _elementwise("mul", [_hull(operands), counts], x)
        case Elementwise(function):
            return _elementwise(function, operands, x)
    return None


def _elementwise(function: str, operands: Sequence[Interval], x: Tensor) -> Interval | None:
    if x.dtype == dtypes.BOOL or (found := _of_reals(function, operands)) is None:
        return None
    low, high = found
    if not dtypes.is_float(x.dtype):
        return np.trunc(low), np.trunc(high)
    slack = 0 if function in _EXACT or (function == "cast" and x.dtype not in dtypes.HALVES) else _ROUNDING_SLACK
    return low * (1 - np.sign(low) * slack), high * (1 + np.sign(high) * slack)


def _of_reals(function: str, operands: Sequence[Interval]) -> Interval | None:
    if function == "where":
        return np.minimum(operands[1][0], operands[2][0]), np.maximum(operands[1][1], operands[2][1])
    if function == "div":
        low, high = _at_corners(np.divide, operands)
        has_pole = (operands[1][0] <= 0) & (operands[1][1] >= 0)
        return np.where(has_pole, -np.inf, low), np.where(has_pole, np.inf, high)
    low, high = operands[-1]
    if function == "rem":
        reach = np.maximum(-low, high)
        return np.where(operands[0][0] < 0, -reach, 0), reach
    if function == "abs":
        return np.maximum(np.maximum(low, -high), 0), np.maximum(-low, high)
    if function == "sqrt":
        return np.sqrt(np.maximum(low, 0)), np.sqrt(high)
    return _at_corners(FUNCTIONS[function].numpy, operands) if function in _MONOTONIC else None


def _at_corners(function: Callable[..., np.ndarray], operands: Sequence[Interval]) -> Interval:
    """A corner such as 0 * inf has no value, and the others decide."""
    corners = [function(*corner) for corner in itertools.product(*operands)]
    return reduce(np.fmin, corners), reduce(np.fmax, corners)
