"""Finds LayerNorm and RMSNorm, however they are spelt, behind the operands of lowered products."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from tensorkiln.compiler.graph import indexing, ops
from tensorkiln.compiler.graph.primitives import Arrange, Elementwise, Index, MatMul, Reduce
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.passes.patterns import is_reshape, operands_of, scaled, uncast, with_number, with_row
from tensorkiln.compiler.ranges import QUOTIENTS, function_of
from tensorkiln.plan import sizes

_MOST_AFFINE_STEPS = 6


@dataclass(frozen=True)
class Norm:
    """result = (x - mean) / sqrt(variance + epsilon) along the last axis. Unless it `centres`, the mean counts as 0."""

    x: Tensor
    result: Tensor
    centres: bool
    epsilon: float
    first_sum: Tensor


@dataclass(frozen=True, eq=False)
class Reader:
    """product = (norm.result[rows] * gain + shift) @ weights, where `rows` is written in the left operand's axes."""

    product: Tensor
    norm: Norm
    rows: Index
    gain: np.ndarray
    shift: np.ndarray
    weights: np.ndarray


def as_reader(product: Tensor) -> Reader | None:
    if not isinstance(product.op, MatMul) or len(product.inputs) != 2 or product.shape[0] != 1:
        return None
    left, right = product.inputs
    while is_reshape(right):
        right = right.inputs[0]
    weights = right.inputs[0].value if isinstance(right.op, Arrange) else None
    everywhere, depth = indexing.axes(left.shape), left.shape[2]
    y, index, bounds = indexing.through_views(left, everywhere)
    if weights is None or bounds or not isinstance(y.op, Arrange):
        return None
    y, index, bounds = indexing.through_views(y.inputs[0], index)
    if bounds or y.shape[-1:] != (depth,) or not indexing.are_whole_rows(index, everywhere[2]):
        return None
    gain, shift = np.ones(sizes.highest(depth), np.float32), np.zeros(sizes.highest(depth), np.float32)
    for _ in range(_MOST_AFFINE_STEPS):
        y = uncast(y)
        if norm := _as_norm(y):
            return Reader(product, norm, index[:-1], gain, shift, weights.reshape(gain.size, -1))
        if step := with_row(y, "mul"):
            gain = gain * step[1]
        elif step := with_row(y, "add"):
            shift = shift + gain * step[1]
        else:
            break
        y = step[0]
    return None


def _as_norm(result: Tensor) -> Norm | None:
    quotient = [uncast(x) for x in _quotient(result)]
    if not quotient or quotient[1].op != Elementwise("sqrt"):
        return None
    centred, (radicand,) = quotient[0], quotient[1].inputs
    variance, epsilon = with_number(radicand, "add") or (radicand, 0.0)
    squares = _summed_for_mean(variance)
    factors = operands_of(uncast(squares.inputs[0]), "mul") if squares else ()
    if not squares or [uncast(x) for x in factors] != [centred, centred] or not 0 <= epsilon < np.inf:
        return None
    match operands_of(centred, "sub"):
        case (x, mean) if (total := _summed_for_mean(mean)) and uncast(total.inputs[0]) is uncast(x):
            return Norm(uncast(x), result, True, epsilon, total)
    return Norm(centred, result, False, epsilon, squares)


def _quotient(tensor: Tensor) -> tuple[Tensor, ...]:
    """(x, y), if `tensor` is x / y or x * (1 / y)."""
    for x, factor in itertools.permutations(operands_of(tensor, "mul"), 2):
        if function_of(inverse := uncast(factor)) in QUOTIENTS and ops.uniform_value(inverse.inputs[0]) == 1:
            return x, inverse.inputs[1]
    return tensor.inputs if function_of(tensor) in QUOTIENTS else ()


def _summed_for_mean(mean: Tensor) -> Tensor | None:
    """The sum, if `mean` is a mean along the last axis."""
    total, factor = scaled(uncast(mean)) or (mean, 1.0)
    total = uncast(total)
    if total.op != Reduce("add", (total.rank - 1,)):
        return None
    length = total.inputs[0].shape[-1]
    return total if isinstance(length, int) and abs(factor * length - 1) < 1e-6 else None
