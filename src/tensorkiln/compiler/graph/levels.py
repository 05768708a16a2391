"""8-bit tensors: to and from real numbers, and their products, which tensor cores sum exactly.

Tensor cores get signed levels and pad with 0, so zero points are taken off afterwards:
Σ (x - z) * w = Σ x * w - z * Σ w.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorkiln.compiler.graph import dtypes, ops, views
from tensorkiln.compiler.graph.primitives import Arrange, Conv, Elementwise, MatMul
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Size

UNSIGNED_OFFSET = 128


def _function(name: str, operands: tuple[Any, ...], dtype: np.dtype) -> Tensor:
    inputs, shape = views.aligned([x if isinstance(x, Tensor) else ops.constant(x, dtypes.FLOAT32) for x in operands])
    return Tensor(Elementwise(name), inputs, shape, dtype)


def quantize(x: Tensor, factor: Any, zero: Any) -> Tensor:
    """x * factor + zero, rounded to the nearest int8."""
    return _function("quantize", (x, factor, zero), dtypes.INT8)


def dequantize(levels: Tensor, zero: Any, scale: Any, dtype: np.dtype) -> Tensor:
    """(levels - zero) * scale"""
    return _function("dequantize", (levels, zero, scale), dtype)


def rebased(levels: Tensor) -> Tensor:
    """uint8 less 128 as int8, or the reverse."""
    dtype = dtypes.INT8 if levels.dtype == dtypes.UINT8 else dtypes.UINT8
    if levels.value is not None:
        return ops.constant((levels.value.view(np.uint8) ^ UNSIGNED_OFFSET).view(dtype))
    return levels.inputs[0] if levels.op == Elementwise("rebase") else _function("rebase", (levels,), dtype)


def signed(levels: Tensor, zero: Tensor | None) -> tuple[Tensor, Tensor]:
    """The same numbers, as int8 levels and an int32 zero point."""
    zero = ops.cast(zero or ops.constant(0), dtypes.INT32)
    return (rebased(levels), zero - UNSIGNED_OFFSET) if levels.dtype == dtypes.UINT8 else (levels, zero)


def product(like: Tensor, x: Tensor, weights: Tensor) -> Tensor:
    """The convolution or matrix product `like`, of 8-bit operands."""
    return Tensor(like.op, (x, weights), like.shape, dtypes.INT32 if x.dtype == dtypes.INT8 else dtypes.FLOAT32)


def integer_matmul(a: Tensor, a_zero: Tensor | None, b: Tensor, b_zero: Tensor | None) -> Tensor | None:
    """(a - a_zero) @ (b - b_zero) in int32, if that is work for tensor cores."""
    (a, a_zero), (b, b_zero) = signed(a, a_zero), signed(b, b_zero)
    like = ops.matmul(ops.placeholder(a.shape, dtypes.FLOAT32), ops.placeholder(b.shape, dtypes.FLOAT32))
    if not isinstance(like.op, MatMul):
        return None
    a, b = (views.assume_shape(ops.with_rank(x, like.rank), y.shape) for x, y in zip((a, b), like.inputs, strict=True))
    result = product(like, a, b) - a_zero * ops.reduce("add", ops.cast(b, dtypes.INT32), [-2])
    if ops.uniform_value(b_zero) == 0:
        return result
    return result - b_zero * ops.reduce("add", ops.cast(a, dtypes.INT32) - a_zero, [-1])


def weight_sums(like: Tensor, weights: np.ndarray) -> np.ndarray:
    """Σ w for each channel of a product, as a table for `look_up`.

    A conv's table is [filters, taps that hang over the start, and over the end, for each axis].
    """
    if not isinstance(like.op, Conv):
        return weights.sum(-2, dtype=np.int64, keepdims=True)
    table = weights.sum(1, dtype=np.int64)
    for taps, cuts in zip(weights.shape[2:], _overhangs(like, ops.axes(like.shape)[2:]), strict=True):
        first, last, tap = np.ogrid[: sizes.highest(cuts[0]) + 1, : sizes.highest(cuts[1]) + 1, :taps]
        table = np.tensordot(table, (tap >= first) & (tap < taps - last), (1, 2))
    return table


def look_up(table: Tensor, like: Tensor) -> Tensor:
    """A table shaped as `weight_sums` gives it, to broadcast against the product."""
    if not isinstance(like.op, Conv):
        return table
    filters, space = like.shape[1], like.shape[2:]
    if table.size == filters:
        return ops.reshape(table, (1, filters, *[1] * len(space)))
    table = Tensor(Arrange((*range(1, table.rank), 0), table.dtype), (table,), table.shape, table.dtype)
    return ops.view(
        table, (1, filters, *space), lambda _, k, *at: [k, *(cut for cuts in _overhangs(like, at) for cut in cuts)]
    )


def _overhangs(conv: Tensor, position: tuple[Size, ...]) -> list[tuple[Size, Size]]:
    """For each axis, how many taps of the window at `position` lie before the input, and how many after."""
    assert isinstance(conv.op, Conv)
    x, weights = conv.inputs
    result = []
    for at, extent, taps, stride, dilation, pad in zip(
        position, x.shape[2:], weights.shape[2:], conv.op.strides, conv.op.dilations, conv.op.pads, strict=True
    ):
        start = at * stride - pad
        excesses = (-start, start + (taps - 1) * dilation + 1 - extent)
        first, last = (
            0 if sizes.known_le(n, 0) else sizes.minimum(sizes.ceil_div(sizes.maximum(n, 0), dilation), taps)
            for n in excesses
        )
        result.append((first, last))
    return result
