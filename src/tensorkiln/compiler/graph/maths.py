"""Operations that compute. Each folds on the host where its operands are constant."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.compiler.graph import constants, dtypes, views
from tensorkiln.compiler.graph.constants import constant, host_value
from tensorkiln.compiler.graph.functions import FUNCTIONS
from tensorkiln.compiler.graph.primitives import Conv, Elementwise, Gather, MatMul, Reduce, Scatter
from tensorkiln.compiler.graph.tensor import Tensor, current_scope
from tensorkiln.errors import ModelError
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Shape, Size

# Reductions of at most this many elements are unrolled: any, and those over sliding windows.
UNROLLED, UNROLLED_WINDOW = 4, 81
MOST_SIZES = 64  # in one constant, since kernels spell out each


def apply(function: str, *operands: Any) -> Tensor:
    """An elementwise function of tensors of one type. Numbers, arrays and Sizes take on that type."""
    if gives := FUNCTIONS[function].gives:
        return _elementwise(function, operands, np.dtype(gives))
    typed = operands[1:] if function == "where" else operands
    types = list(dict.fromkeys(operand.dtype for operand in typed if isinstance(operand, Tensor)))
    if len(types) != 1:
        raise ModelError(f"{function} needs operands of one type, but got {' and '.join(map(str, types))}")
    tensors = [x if isinstance(x, Tensor) else cast(constant(x), types[0], rounding=False) for x in operands]
    return _elementwise(function, tensors, dtypes.BOOL if FUNCTIONS[function].compares else types[0])


def cast(x: Tensor, dtype: Any, rounding: bool = True) -> Tensor:
    """Floats become integers toward zero. Without `rounding`, a constant keeps FP32 precision in a narrower type."""
    dtype = np.dtype(dtype)
    if dtype == x.dtype:
        return x
    if dtype not in dtypes.TRITON_NAMES and x.value is None:
        raise ModelError(f"the type {dtype} is not supported")
    if (value := constants.computed(x).value) is not None:
        with np.errstate(all="ignore"):
            return constant(value.astype(dtype) if rounding else value, dtype)
    return _elementwise("cast", [x], dtype)


def _elementwise(function: str, operands: Sequence[Tensor], dtype: np.dtype) -> Tensor:
    inputs, shape = views.aligned(operands)
    known = [constants.computed(x) for x in inputs]
    if constants.foldable(known, shape) and (value := _fold(function, known, dtype)) is not None:
        return constant(value, dtype)
    return Tensor(Elementwise(function), inputs, shape, dtype)


def _fold(function: str, operands: Sequence[Tensor], dtype: np.dtype) -> Any:
    definition = FUNCTIONS[function]
    if all(x.value is not None for x in operands):
        with np.errstate(all="ignore"):
            return definition.numpy(*map(_numbers, operands))
    if definition.on_sizes is None or (function == "cast" and dtype not in (dtypes.INT32, dtypes.INT64)):
        return None
    elements = np.broadcast(*(np.asarray(host_value(x), dtype=object) for x in operands))
    if elements.size > MOST_SIZES:
        return None
    results = [definition.on_sizes(*map(sizes.as_size, element)) for element in elements]
    return None if None in results else np.array(results, dtype=object).reshape(elements.shape)


def _numbers(x: Tensor) -> np.ndarray:
    return np.asarray(x.value, dtype=dtypes.computed_as(x.dtype))


def identity(function: str, dtype: np.dtype) -> float:
    """What a reduction gives for no elements."""
    least, greatest = dtypes.limits(dtype)
    return {"add": 0, "mul": 1, "max": least, "min": greatest}[function]


def reduce(function: str, x: Tensor, axes: Sequence[int], window: bool = False) -> Tensor:
    """`function` is "add", "mul", "max" or "min". Reduced axes stay, at size 1. Set `window` for sliding windows."""
    if any(not -x.rank <= axis < x.rank for axis in axes):
        raise ModelError(f"axes {list(axes)} are out of range for the shape {list(x.shape)}")
    axes = tuple(sorted({axis % x.rank for axis in axes if x.shape[axis] != 1}))
    shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
    count = sizes.product(x.shape[axis] for axis in axes)
    if not axes:
        return x
    if count == 0:
        return views.broadcast_to(constant(identity(function, x.dtype), x.dtype), shape)
    if x.value is not None:
        return constant(FUNCTIONS[function].numpy.reduce(_numbers(x), axes, keepdims=True), x.dtype)  # type: ignore[attr-defined]
    if isinstance(count, int) and host_value(x) is not None:
        result = views.narrow(x, axes[0], 0, 1)
        for position in range(1, sizes.highest(x.shape[axes[0]])):
            result = apply(function, result, views.narrow(x, axes[0], position, 1))
        return reduce(function, result, axes[1:])
    if x.dtype.itemsize < 4 and not dtypes.is_float(x.dtype):
        wide = reduce(function, cast(x, dtypes.INT32), axes, window)
        if function in ("max", "min") and sizes.lowest(count) < 1:  # int32's identity is not the narrow type's
            wide = apply(function, wide, int(identity(function, x.dtype)))
        return cast(wide, x.dtype)
    unrolled = isinstance(count, int) and count <= (UNROLLED_WINDOW if window else UNROLLED)
    return Tensor(Reduce(function, axes, unrolled), (x,), shape, x.dtype)


def softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The one spelling that attention is recognised by."""
    powers = apply("exp", x - reduce("max", x, axes))
    return powers / reduce("add", powers, axes)


def matmul(a: Tensor, b: Tensor, precision: str | None = None) -> Tensor:
    """[..., m, k] @ [..., k, n], with broadcasting. `precision` overrides the engine's."""
    rank = max(a.rank, b.rank)
    a, b = views.with_rank(a, rank), views.with_rank(b, rank)
    depth = views.require_equal(a.shape[-1], b.shape[-2], f"the inner sizes of {list(a.shape)} @ {list(b.shape)}")
    batch = views.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-2], b.shape[-1])
    if a.value is not None and b.value is not None:
        return constant(_numbers(a) @ _numbers(b), a.dtype)
    a = views.assume_shape(a, (*_spread(a, batch), shape[-2], depth))
    b = views.assume_shape(b, (*_spread(b, batch), depth, shape[-1]))
    if dtypes.computed_as(a.dtype) != dtypes.FLOAT32 or depth in (0, 1):  # not work for tensor cores
        products = views.reshape(a, (*a.shape, 1)) * views.reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
        return views.reshape(reduce("add", products, [-2]), shape)
    return Tensor(MatMul(precision), (a, b), shape, a.dtype)


def _spread(x: Tensor, batch: Shape) -> Shape:
    return tuple(1 if own == 1 else extent for own, extent in zip(x.shape, batch, strict=False))


def conv(
    x: Tensor, w: Tensor, space: Shape, strides: Sequence[int], dilations: Sequence[int], pads: Shape, groups: int
) -> Tensor:
    """[batch, filters, *space] from x [batch, channels, ...] and w [filters, channels / groups, *taps].

    `pads` come before each axis, and may be negative. Whatever else lies outside x is zero.
    """
    filters = w.shape[0]
    if constants.static(w.shape) is None or w.rank != x.rank or groups < 1 or filters % groups != 0:
        raise ModelError(f"can't convolve {list(x.shape)} with weights {list(w.shape)} in {groups} groups")
    views.require_equal(x.shape[1], w.shape[1] * groups, "the channels of a convolution's input and weights")
    x = views.assume_shape(x, (x.shape[0], w.shape[1] * groups, *x.shape[2:]))
    op = Conv(tuple(strides), tuple(dilations), tuple(pads), groups)
    return Tensor(op, (x, w), (x.shape[0], filters, *space), x.dtype)


def gather(x: Tensor, indices: Sequence[Tensor], clamp: bool = False) -> Tensor:
    """x[i0, i1, ...] with one integer tensor per axis, as in NumPy. Use `positions` for axes that pass through.

    Negative indices count from the end and others out of range are the user's error, unless `clamp` is set.
    """
    indices, shape = views.aligned(indices)
    known = [constants.computed(tensor) for tensor in (x, *indices)]
    source, *numbers = map(host_value, known)
    if source is not None and constants.foldable(known, shape) and all(at.value is not None for at in known[1:]):
        if clamp:
            numbers = [np.clip(at, 0, extent - 1) for at, extent in zip(numbers, source.shape, strict=True)]  # type: ignore[arg-type]
        try:
            return constant(source[tuple(numbers)], x.dtype)
        except IndexError as error:
            raise ModelError(str(error)) from None
    return Tensor(Gather(None if clamp else _index_fault(x)), (x, *indices), shape, x.dtype)


def scatter(x: Tensor, indices: Sequence[Tensor], updates: Tensor, function: str | None = None) -> Tensor:
    """A copy of `x` with x[i0, i1, ...] = updates, or combined with them by "add", "max" or "min"."""
    if function and x.dtype.itemsize < 4 and not dtypes.is_float(x.dtype):  # atomics are 32 bits wide at least
        return cast(scatter(cast(x, dtypes.INT32), indices, cast(updates, dtypes.INT32), function), x.dtype)
    (updates, *indices), shape = views.aligned([updates, *indices])
    target, new, *places = (host_value(constants.computed(tensor)) for tensor in (x, updates, *indices))
    if (
        target is not None
        and new is not None
        and not function
        and all(at is not None and at.dtype != object for at in places)
    ):
        result = target.astype(max(target.dtype, new.dtype, key=lambda dtype: (dtype.hasobject, dtype.itemsize)))
        try:
            result[tuple(np.broadcast_arrays(*places, new)[:-1])] = new  # type: ignore[arg-type]
        except IndexError as error:
            raise ModelError(str(error)) from None
        return constant(result, x.dtype)
    return Tensor(
        Scatter(function, _index_fault(x)), (x, views.broadcast_to(updates, shape), *indices), x.shape, x.dtype
    )


def _index_fault(x: Tensor) -> str:
    place = "".join(f" at node {name!r}" for name in current_scope().origins[:1])
    return f"an index{place} is out of range for a tensor of shape {list(x.shape)}"


def scalar(size: Size, dtype: Any = dtypes.INT64) -> Tensor:
    """A size as a tensor of rank 0."""
    return cast(constant(size), dtype, rounding=False)
