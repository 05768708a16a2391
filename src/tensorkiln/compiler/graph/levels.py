"""8-bit tensors: to and from real numbers, and their products, which tensor cores sum exactly.

Tensor cores get signed levels, padded with their zero point, which is taken off afterwards:
Σ (x - z) * w = Σ x * w - z * Σ w.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from tensorkiln.compiler.graph import dtypes, ops, views
from tensorkiln.compiler.graph.primitives import Conv, Elementwise, MatMul, View
from tensorkiln.compiler.graph.tensor import Tensor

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


def product(like: Tensor, x: Tensor, weights: Tensor, fill: float = 0) -> Tensor:
    """The convolution or matrix product `like`, of 8-bit operands."""
    op = replace(like.op, fill=int(fill)) if isinstance(like.op, Conv) else like.op
    return Tensor(op, (x, weights), like.shape, dtypes.INT32 if x.dtype == dtypes.INT8 else dtypes.FLOAT32)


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


def integer_conv(like: Tensor, x: Tensor, zero: Tensor | None, weights: Tensor) -> Tensor:
    """The convolution `like` of x - zero with constant int8 weights, in int32."""
    assert isinstance(like.op, Conv) and weights.value is not None
    x, zero = signed(x, zero)
    fill = ops.uniform_value(zero)
    if fill is None and _reads_padding(like, like.op):  # the zero point counts once for each tap inside the input
        ones = ops.broadcast_to(ops.constant(1, dtypes.INT8), (1, *x.shape[1:]))
        sums = product(replace(like, shape=(1, *like.shape[1:])), ones, weights)
    else:
        sums = ops.constant(weight_sums(like, weights.value), dtypes.INT32)
    return product(like, x, weights, fill or 0) - zero * sums


def weight_sums(like: Tensor, weights: np.ndarray) -> np.ndarray:
    """Σ w for each channel of a product, to broadcast against it."""
    if not isinstance(like.op, Conv):
        return weights.sum(-2, dtype=np.int64, keepdims=True)
    return weights.sum(tuple(range(1, weights.ndim)), dtype=np.int64, keepdims=True).swapaxes(0, 1)


def _reads_padding(conv: Tensor, op: Conv) -> bool:
    x, weights = conv.inputs
    windows = ops.windows(x, conv.shape[2:], weights.shape[2:], op.strides, op.dilations, op.pads, 0)
    return isinstance(windows.op, View) and bool(windows.op.bounds)
