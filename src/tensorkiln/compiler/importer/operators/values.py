"""Operators that make tensors from attributes and sizes, or change their type."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorkiln.compiler.graph import dtypes, ops
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.importer.arguments import (
    axis_of,
    choice,
    dtype_of,
    full,
    known_values,
    replaced,
    require_at_least,
    size_list,
)
from tensorkiln.compiler.importer.launching import launch
from tensorkiln.compiler.importer.operators.activations import clip
from tensorkiln.compiler.importer.registry import operator
from tensorkiln.errors import ModelError
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Shape, Size

_LARGEST_FLOAT8 = 448
_BLOCK = 1024


@operator("Identity")
def identity(x: Any = None) -> list[Any]:
    return [x]


@operator("Constant")
def constant(
    *,
    value: np.ndarray | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Tensor:
    given = (
        (value, None),
        (value_float, dtypes.FLOAT32),
        (value_floats, dtypes.FLOAT32),
        (value_int, dtypes.INT64),
        (value_ints, dtypes.INT64),
    )
    for content, dtype in given:
        if content is not None:
            return ops.constant(content, dtype)
    raise ModelError("it has no value")


@operator("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: np.ndarray | None = None) -> Tensor:
    element = np.float32(0) if value is None else value.reshape(())
    return full(output_shape(shape), element, element.dtype)


def output_shape(shape: Tensor) -> list[Size]:
    return [require_at_least(extent, 0, "a size") for extent in size_list(shape, "the shape", least=0)]


@operator("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return ops.constant(x.shape[start:end], dtypes.INT64)


@operator("Size")
def size_of(x: Tensor) -> Tensor:
    return ops.scalar(x.size)


@operator("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """`round_mode` concerns only a type that is refused."""
    return converted(x, dtype_of(to), saturate)


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return converted(x, like.dtype, saturate)


def converted(x: Tensor, dtype: np.dtype, saturate: int = 1) -> Tensor:
    if dtype not in dtypes.TRITON_NAMES:
        raise ModelError(f"the type {dtype} is not supported")
    if dtype == dtypes.FLOAT8 and x.dtype != dtype:
        choice("saturate", saturate, [1])
        x = clip(ops.cast(x, dtypes.FLOAT32), -_LARGEST_FLOAT8, _LARGEST_FLOAT8)
    return ops.cast(x, dtype)


@operator("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = dtype_of(to)
    if not {x.dtype, dtype} <= dtypes.TRITON_NAMES.keys() or dtype.itemsize != x.dtype.itemsize:
        raise ModelError(f"the bits of {x.dtype} can't be read as {dtype}")
    if x.value is not None:
        return ops.constant(x.value.astype(x.dtype).view(dtype))
    if not dtypes.is_float(x.dtype) and not dtypes.is_float(dtype):
        return ops.cast(x, dtype)
    options = {"grid": [sizes.ceil_div(x.size, _BLOCK)], "arguments": (x.size, _BLOCK), "input_types": [x.dtype]}
    return launch("bits.reinterpret", [x], [(x.shape, dtype)], **options)[0]


@operator("Range")
def number_range(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    what = "the ends and the step of the range"
    choice("stash_type", stash_type, [1])
    if known_values(delta) == [0]:
        raise ModelError("the step is 0")
    if not dtypes.is_float(start.dtype) and any(known_values(x) is None for x in (start, limit, delta)):
        low, high, gap = (ops.cast(ops.reshape(x, ()), dtypes.INT64) for x in (start, limit, delta))
        # Subtracted as integers, since a double would round ends past 2**53, such as times in nanoseconds.
        count = _step_count(ops.cast(high - low, dtypes.FLOAT64), ops.cast(gap, dtypes.FLOAT64))
        return ops.cast(low + ops.cast(ops.positions([count], 0), dtypes.INT64) * gap, start.dtype)
    if not dtypes.is_float(start.dtype):
        (first,), (end,), (step,) = (size_list(x, what) for x in (start, limit, delta))
        if sizes.lowest(step) < 0 < sizes.highest(step):
            raise ModelError(f"the step, {step}, may have either sign")
        count = sizes.maximum(
            -((first - end) // step) if sizes.lowest(step) < 0 else sizes.ceil_div(end - first, step), 0
        )
        return ops.cast(ops.iota([count], first + ops.axes((count,))[0] * step), start.dtype)
    exact = dtypes.computed_as(start.dtype)
    low, high, gap = (ops.cast(ops.reshape(x, ()), exact) for x in (start, limit, delta))
    return ops.cast(low + ops.cast(ops.positions([_step_count(high - low, gap)], 0), exact) * gap, start.dtype)


def _step_count(span: Tensor, gap: Tensor) -> Size:
    return size_list(ops.apply("max", ops.apply("ceil", span / gap), 0), "the length of the range")[0]


def _diagonal_numbers(shape: Shape) -> Tensor:
    """Column minus row, for the last two axes."""
    row, column = ops.axes(shape[-2:])
    return ops.iota(shape[-2:], column - row)


@operator("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    return ops.cast(ops.apply("equal", _diagonal_numbers(x.shape), k), dtype_of(dtype) if dtype else x.dtype)


@operator("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    diagonals, edge = _diagonal_numbers(x.shape), 0 if k is None else ops.reshape(k, ())
    return ops.apply("where", diagonals >= edge if upper else diagonals <= edge, x, 0)


@operator("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    count = require_at_least(size_list(depth, "the depth", least=1)[0], 1, "the depth")
    axis = axis_of(axis, indices.rank + 1)
    places = ops.cast(ops.reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:])), dtypes.INT64)
    places = ops.apply("where", places < 0, places + count, places)
    is_hot = ops.apply("equal", places, ops.positions(replaced(places.shape, axis, count), axis))
    return ops.apply("where", is_hot, ops.narrow(values, 0, 1, 1), ops.narrow(values, 0, 0, 1))
