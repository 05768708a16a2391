"""Reductions and scans with a kernel's own combining function, a whole block at a time.

Triton's interpreter calls that function once for each element. Block sizes are powers of two.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np


def reduce(operation: Any, tensors: Sequence[Any]) -> list[Any]:
    axis = operation.axis
    blocks = [t.handle.data.ravel() if axis is None else np.moveaxis(t.handle.data, axis, 0) for t in tensors]
    while len(blocks[0]) > 1:
        blocks = _combine(operation, tensors, [block[0::2] for block in blocks], [block[1::2] for block in blocks])
    results = [block[0] for block in blocks]
    if operation.keep_dims:
        axes = tuple(range(tensors[0].handle.data.ndim)) if axis is None else axis
        results = [np.expand_dims(result, axes) for result in results]
    return [operation.to_tensor(result, tensor.dtype) for result, tensor in zip(results, tensors, strict=True)]


def scan(operation: Any, tensors: Sequence[Any]) -> list[Any]:
    blocks = [np.moveaxis(tensor.handle.data, operation.axis, 0) for tensor in tensors]
    reach = 1
    while reach < len(blocks[0]):
        combined = _combine(operation, tensors, [np.roll(block, reach, 0) for block in blocks], blocks)
        blocks = [np.concatenate([old[:reach], new[reach:]]) for old, new in zip(blocks, combined, strict=True)]
        reach *= 2
    return [
        operation.to_tensor(np.moveaxis(block, 0, operation.axis), tensor.dtype)
        for block, tensor in zip(blocks, tensors, strict=True)
    ]


def _combine(
    operation: Any, tensors: Sequence[Any], earlier: list[np.ndarray], later: list[np.ndarray]
) -> list[np.ndarray]:
    operands = [operation.to_tensor(block, t.dtype) for block, t in zip(earlier + later, [*tensors] * 2, strict=True)]
    results = operation.combine_fn(*operands)
    return [result.handle.data for result in (results if isinstance(results, tuple) else (results,))]
