"""Made-up inputs that a model is likely to accept, and that exercise it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

# These pass their first input's values on.
_CARRIERS = frozenset(
    ["Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"]
)
_IMAGE_LEVELS = 256


def random_input(
    value: ir.Value, shape: tuple[int, ...], dtype: np.dtype, generator: np.random.Generator, is_tame: bool
) -> np.ndarray:
    """Tame values suit models that refuse the others: floats from 0 to 1, and integers that are 1."""
    is_single = np.prod(shape) == 1
    if dtype.kind not in "biu":  # a single float is usually a threshold
        return np.asarray(generator.random(shape) if is_tame or is_single else generator.standard_normal(shape), dtype)
    uses = list(_uses(value))
    if is_single and (expected := _compared_with(uses)) is not None:
        return np.full(shape, expected, dtype)
    if is_tame:
        return np.ones(shape, dtype)
    if rows := _table_rows(uses):
        return generator.integers(0, min(rows, np.iinfo(dtype).max), shape, dtype)
    if dtype.itemsize == 1 and dtype.kind != "b":
        return generator.integers(0, _IMAGE_LEVELS, shape).astype(dtype)
    # Most likely a mask, and one that hides a whole row has no right answer.
    mask = np.asarray(generator.random(shape) < 0.75)
    np.atleast_1d(mask)[..., :1] = True
    return mask.astype(dtype)


def _uses(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    pending = [value]
    while pending:
        for node, place in pending.pop().uses():
            if node.op_type in _CARRIERS and place == 0:
                pending.append(node.outputs[0])
            else:
                yield node, place


def _constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    return None if value is None else ir.convenience.get_const_tensor(value)


def _compared_with(uses: list[tuple[ir.Node, int]]) -> int | None:
    others = (_constant(node.inputs[1 - place]) for node, place in uses if node.op_type == "Equal")
    return next((int(other.numpy().item()) for other in others if other is not None and other.size == 1), None)


def _table_rows(uses: list[tuple[ir.Node, int]]) -> int | None:
    """The size of the smallest table that the values index, such as a vocabulary."""
    found = []
    for node, place in uses:
        if node.op_type in ("Gather", "GatherElements") and place == 1 and (table := node.inputs[0]) is not None:
            shape = table.shape if (weights := _constant(table)) is None else weights.shape
            found.append(shape[node.attributes.get_int("axis", 0)] if shape else None)
    return min((rows for rows in found if isinstance(rows, int)), default=None)
