"""Finds causal masks in the scores of attention, so that its kernel can skip the keys that no query sees."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.compiler.graph import dtypes, indexing, ops
from tensorkiln.compiler.graph.functions import FUNCTIONS
from tensorkiln.compiler.graph.primitives import Elementwise
from tensorkiln.compiler.graph.tensor import Graph, Tensor
from tensorkiln.compiler.passes.positions import expression
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Shape, Size

_SWAMPING = -1e30  # a term below this leaves no trace of a score


def as_comparison(mask: Tensor) -> Tensor | None:
    """A constant with one value up to a diagonal and another beyond it, computed from positions instead."""
    if mask.value is None or mask.rank < 2 or 1 in mask.shape[-2:] or sizes.product(mask.shape[:-2]) != 1:
        return None
    queries, keys = map(sizes.highest, mask.shape[-2:])
    matrix = mask.value.reshape(queries, keys)
    near, far = matrix[-1, 0], matrix[0, -1]
    horizon = int((matrix[0] == near).sum() - 1 - (matrix[:, 0] != near).sum() + (matrix[0, 0] != near))
    if near == far or not (matrix == np.where(np.tri(queries, keys, horizon, bool), near, far)).all():
        return None
    query, key = (ops.positions(mask.shape, axis) for axis in (-2, -1))
    last = ops.iota(query.shape, indexing.axes(query.shape)[-2] + horizon)
    # Made directly, since the builder would fold them into the same constant again.
    is_near = Tensor(Elementwise("less_equal"), (key, last), mask.shape, dtypes.BOOL)
    if mask.dtype == dtypes.BOOL and near:
        return is_near
    values = (ops.with_rank(ops.constant(value, mask.dtype), mask.rank) for value in (near, far))
    return Tensor(Elementwise("where"), (is_near, *values), mask.shape, mask.dtype)


def find_horizon(scores: Graph, operands: Sequence[Tensor], shape: Shape) -> tuple[Size | None, float]:
    """(h, s) such that the score is s, which masks it, wherever key > query + h. Without such a mask, h is None."""
    everywhere = indexing.axes(shape)
    given = dict(zip(scores.inputs[1:], operands, strict=True))
    for step in scores.tensors():
        if step.op not in (Elementwise("less"), Elementwise("less_equal")) or not set(step.inputs) <= set(given):
            continue
        left, right = (expression(given[x], everywhere) for x in step.inputs)
        if left is None or right is None:
            continue
        excess = left - right + (step.op == Elementwise("less")) * 1  # the step is true where this is at most 0
        distance = everywhere[-1] - everywhere[-2]
        for horizon, truth in ((distance - excess, False), (excess + distance - 1, True)):
            if all(atom.kind == "symbol" for atom in sizes.variables(horizon)):
                known = {x: ops.uniform_value(operand) for x, operand in given.items()} | {step: truth}
                if (score := _settled(scores, known)) is not None and score < _SWAMPING:
                    return horizon, float(score)
    return None, -math.inf


def _settled(scores: Graph, known: dict[Tensor, Any]) -> Any:
    """The result, if the `known` values decide it."""
    for step in scores.tensors():
        if step in known or not isinstance(step.op, Elementwise):
            continue
        values = [known.get(x) for x in step.inputs]
        present = [value for value in values if value is not None]
        match step.op.function:
            case "where" if values[0] is not None:
                known[step] = values[1] if values[0] else values[2]
            case "and" | "or" if step.dtype == dtypes.BOOL and (step.op.function == "or") in present:
                known[step] = step.op.function == "or"
            case "add" if len(present) == 1 and present[0] < _SWAMPING:
                known[step] = present[0]
            case function if len(present) == len(values):
                with np.errstate(all="ignore"):
                    operands = (
                        np.asarray(v, dtypes.computed_as(x.dtype)) for v, x in zip(values, step.inputs, strict=True)
                    )
                    result = np.asarray(FUNCTIONS[function].numpy(*operands))
                    known[step] = result.astype(step.dtype if function == "cast" else result.dtype).item()
    return known.get(scores.outputs[0])
