"""Quantized operators, in exact integer and float arithmetic."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorkiln.compiler.graph import dtypes, levels, ops
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.importer.arguments import (
    along,
    axis_of,
    dtype_of,
    replaced,
)
from tensorkiln.compiler.importer.operators.activations import clip
from tensorkiln.compiler.importer.operators.convolutions import conv
from tensorkiln.compiler.importer.operators.products import matmul
from tensorkiln.compiler.importer.operators.values import converted
from tensorkiln.compiler.importer.registry import operator
from tensorkiln.errors import ModelError
from tensorkiln.plan import sizes


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point, to broadcast against `x`: one for all, one per place on `axis`, or one per block."""
    if parameter.size == 1:
        return ops.reshape(parameter, ())
    axis = axis_of(axis, x.rank)
    if not block_size:
        ops.require_equal(parameter.size, x.shape[axis], f"the number of scales and the size of axis {axis}")
        return along(parameter, axis, x.rank)
    blocks = replaced(x.shape, axis, sizes.ceil_div(x.shape[axis], block_size))
    for given, needed in zip(parameter.shape, blocks, strict=True):
        ops.require_equal(given, needed, "the number of scales and that of blocks")
    if parameter.value is not None and x.value is not None:  # a view so much larger than its source would not fold
        return ops.narrow(
            ops.constant(parameter.value.repeat(block_size, axis), parameter.dtype), axis, 0, x.shape[axis]
        )
    return ops.view(parameter, x.shape, lambda *index: replaced(index, axis, index[axis] // block_size))


def _quantized(steps: Tensor, zero_point: Tensor | None, dtype: np.dtype, saturate: int = 1) -> Tensor:
    """From a real number of steps."""
    if dtype not in dtypes.TRITON_NAMES:
        raise ModelError(f"quantizing to {dtype} is not supported")
    steps = ops.cast(steps if dtypes.is_float(dtype) else ops.apply("round", steps), dtypes.FLOAT32)
    if zero_point is not None and not _is_zero(zero_point):
        steps = steps + ops.cast(zero_point, steps.dtype)
    return converted(steps if dtypes.is_float(dtype) else clip(steps, *dtypes.limits(dtype)), dtype, saturate)


def _is_zero(x: Tensor) -> bool:
    return x.value is not None and not x.value.astype(np.float32).any()


def _centred(x: Tensor, zero_point: Tensor | None, dtype: np.dtype = dtypes.INT32) -> Tensor:
    x = ops.cast(x, dtype)
    return x if zero_point is None or _is_zero(zero_point) else x - ops.cast(zero_point, dtype)


@operator("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = zero_point.dtype if zero_point else dtype_of(output_dtype) if output_dtype else dtypes.UINT8
    exact = dtypes.computed_as(dtype_of(precision)) if precision else dtypes.FLOAT32
    steps = ops.cast(x, exact) / _spread(ops.cast(scale, exact), x, axis, block_size)
    return _quantized(steps, zero_point and _spread(zero_point, x, axis, block_size), dtype, saturate)


@operator("DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    zero_point = zero_point and _spread(ops.cast(zero_point, dtypes.FLOAT32), x, axis, block_size)
    real = _centred(x, zero_point, dtypes.FLOAT32) * _spread(ops.cast(scale, dtypes.FLOAT32), x, axis, block_size)
    return converted(real, dtype_of(output_dtype) if output_dtype else scale.dtype)


@operator("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = (
        ops.apply(function, ops.reshape(ops.reduce(function, x, range(x.rank)), ()), 0) for function in ("min", "max")
    )
    scale = ops.apply("where", high > low, (high - low) / 255, 1)
    zero_point = _quantized(-low / scale, None, dtypes.UINT8)
    return _quantized(x / scale, zero_point, dtypes.UINT8), scale, zero_point


def _per_row(parameter: Tensor) -> Tensor:
    return (
        ops.reshape(parameter, (parameter.size, 1))
        if parameter.rank == 1 and parameter.size != 1
        else _plain(parameter)
    )


def _plain(parameter: Tensor) -> Tensor:
    return ops.reshape(parameter, ()) if parameter.size == 1 else parameter


@operator("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    exact = dtypes.FLOAT32 if dtypes.is_float(a.dtype) or dtypes.is_float(b.dtype) else dtypes.INT32
    a_zero, b_zero = a_zero and _per_row(a_zero), b_zero and _plain(b_zero)
    if _are_bytes(a, b) and min(a.rank, b.rank) >= 2 and (sums := levels.integer_matmul(a, a_zero, b, b_zero)):
        return sums
    return matmul(_centred(a, a_zero, exact), _centred(b, b_zero, exact))


def _are_bytes(*tensors: Tensor) -> bool:
    return all(x.dtype in (dtypes.INT8, dtypes.UINT8) for x in tensors)


@operator("ConvInteger")
def conv_integer(
    x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **attributes: Any
) -> Tensor:
    for name in attributes.keys() - (conv.__kwdefaults__ or {}).keys():
        raise ModelError(f"the attribute '{name}' is not supported")
    x_zero, w = x_zero and _plain(x_zero), _centred(w, w_zero and _spread(w_zero, w, 0))
    is_deep = w.shape[1:2] != (1,) or attributes.get("group", 1) == 1
    if _are_bytes(x) and is_deep and w.value is not None and np.array_equal(w.value, w.value.astype(np.int8)):
        like = conv(ops.placeholder(x.shape, dtypes.FLOAT32), ops.cast(w, dtypes.FLOAT32), **attributes)
        return levels.integer_conv(like, ops.assume_shape(x, like.inputs[0].shape), x_zero, ops.cast(w, dtypes.INT8))
    return conv(_centred(x, x_zero), w, **attributes)


def _requantized(sums: Tensor, a_scale: Tensor, b_scale: Tensor, y_scale: Tensor, y_zero: Tensor) -> Tensor:
    sums, a_scale, b_scale, y_scale = (ops.cast(x, dtypes.FLOAT32) for x in (sums, a_scale, b_scale, y_scale))
    return _quantized(sums * (a_scale * b_scale / _plain(y_scale)), _plain(y_zero), y_zero.dtype)


@operator("QLinearMatMul")
def quantized_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    sums = matmul_integer(a, b, a_zero, b_zero)
    return _requantized(sums, _per_row(a_scale), _plain(b_scale), _per_row(y_scale), _per_row(y_zero))


@operator("QLinearConv")
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    sums = conv_integer(x, w, x_zero, w_zero, **attributes)
    if bias is not None:
        sums = sums + along(bias, 1, sums.rank)
    return _requantized(sums, _plain(x_scale), _spread(w_scale, sums, 1), y_scale, y_zero)
