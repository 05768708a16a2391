"""Read what an operator is told: sizes, axes, modes and types, from attributes and from tensors alike."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from tensorkiln.compiler.graph import constants, dtypes, ops
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.importer import host
from tensorkiln.compiler.importer.intervals import interval_of
from tensorkiln.errors import ModelError
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Size

T = TypeVar("T")
# A list that older opsets give as an attribute, and newer ones as an input.
Listed = Tensor | Sequence[Any]
_LARGEST_DERIVED_BOUND = 1 << 28


def known_values(x: Listed) -> list[Any] | None:
    """The elements, which may be open sizes. None if the host has no formula for one of them."""
    values = _elements(x)
    return None if values is None or any(map(_is_unknown, values)) else values


def partly_known_values(x: Tensor) -> list[Any]:
    """The elements of a short tensor, with None for each that the host has no formula for."""
    values = _elements(x) or [None] * fixed(x.size, "the length")
    return [None if _is_unknown(value) else value for value in values]


def _elements(x: Listed) -> list[Any] | None:
    if not isinstance(x, Tensor):
        return list(x)
    if (value := ops.host_value(constants.computed(x))) is not None:
        return value.reshape(-1).tolist()
    return host.elements(x) if ops.static(x.shape) is not None and sizes.highest(x.size) <= host.MOST_ELEMENTS else None


def _is_unknown(element: Any) -> bool:
    return element is None or isinstance(element, host.Tabulated)


def size_list(
    x: Listed, what: str, bounds: Sequence[tuple[int, int]] | None = None, least: int | None = None
) -> list[Size]:
    """The elements as sizes. The host waits for those that depend on data, and checks them against their bounds.

    Without a (low, high) for each, the graph must bound them: from above, and from below unless there is a `least`.
    """
    x = ops.cast(x, dtypes.INT64) if isinstance(x, Tensor) else x
    if (values := _elements(x)) is None:
        raise _depends_on_data(what)

    def as_size(place: int, value: Any) -> Size:
        if not _is_unknown(value):
            return sizes.as_size(value)
        assert isinstance(x, Tensor)
        element = ops.narrow(ops.reshape(x, [x.size]), 0, place, 1)
        if value is not None:
            low, high = value.cases.min(), value.cases.max()
        else:
            low, high = bounds[place] if bounds else _derived_bounds(element, what, least)
        return ops.read_size(element, int(low), int(high), what)

    return [as_size(place, value) for place, value in enumerate(values)]


def _derived_bounds(element: Tensor, what: str, least: int | None) -> tuple[int, int]:
    low, high = (int(end.item()) for end in interval_of(element))
    low = low if least is None else max(low, least)
    if max(-low, high) > _LARGEST_DERIVED_BOUND:
        raise ModelError(
            f"memory is planned for a bound on {what}, but here the model's data decides and nothing bounds it. "
            "Pass the value through a Clip, or make it constant"
        )
    return low, high


def require_at_least(size: Size, least: int, what: str) -> Size:
    """`size`, with bounds that say so. What can't be settled now is checked at run time."""
    if sizes.highest(size) < least:
        raise ModelError(f"{what} must be at least {least}, but is {size}")
    ops.require_equal(size, sizes.maximum(size, least), f"{what} and the larger of it and {least}")
    return sizes.maximum(size, least)


def numbers(x: Listed, what: str) -> list[Any]:
    """The elements of a constant."""
    values = known_values(x)
    if values is None:
        raise _depends_on_data(what)
    if any(isinstance(value, sizes.Expr) for value in values):
        raise ModelError(f"{what} must be fixed when the engine is built, but follow open sizes: {values}")
    return values


def number(x: Tensor | float, what: str) -> Any:
    """The one element of a constant."""
    values = numbers(x, what) if isinstance(x, Tensor) else [x]
    if len(values) != 1:
        raise ModelError(f"{what} must be one number, but there are {len(values)}")
    return values[0]


def _depends_on_data(what: str) -> ModelError:
    return ModelError(f"{what} must be constant or follow from shapes, but here the model's data decides")


def fixed(size: Size, what: str) -> int:
    if not isinstance(size, int):
        raise ModelError(f"{what} must be fixed when the engine is built, but is the open size {size}")
    return size


def axis_of(axis: int, rank: int) -> int:
    """From 0, and checked."""
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis % rank


def axes_of(axes: Listed | None, rank: int) -> list[int]:
    """From 0, and checked. None is all of them."""
    result = list(range(rank)) if axes is None else [axis_of(axis, rank) for axis in numbers(axes, "the axes")]
    if len(set(result)) != len(result):
        raise ModelError(f"the axes {result} name one axis twice")
    return result


def choice(name: str, value: T, supported: Collection[T]) -> T:
    if value not in supported:
        raise ModelError(f"{name}={value!r} is not supported, only {', '.join(map(repr, supported))}")
    return value


def dtype_of(code: int) -> np.dtype:
    """The type with this number in ONNX's TensorProto.DataType."""
    kind = ir.DataType(code)
    if kind in (ir.DataType.STRING, ir.DataType.UNDEFINED):
        raise ModelError(f"the type {kind.name.lower()} is not supported")
    return kind.numpy()


def replaced(items: Sequence[T], place: int, *new: T) -> tuple[T, ...]:
    """A shape or an index, with `new` instead of the item at `place`, which counts from 0."""
    return (*items[:place], *new, *items[place + 1 :])


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector or a scalar, shaped to broadcast along one axis of a tensor of `rank`."""
    return ops.reshape(vector, replaced((1,) * rank, axis % rank, vector.size))


def full(shape: Sequence[Size], value: Any, dtype: Any) -> Tensor:
    return ops.broadcast_to(ops.constant(value, dtype), shape)


def divided(x: Tensor, count: Size | Tensor) -> Tensor:
    """x / count, for a size or an integer tensor. 16-bit floats can't hold every count, so it never becomes one."""
    count = count if isinstance(count, Tensor) else ops.constant(count)
    exact = x.dtype if constants.computed(count).value is not None else dtypes.computed_as(x.dtype)
    return ops.cast(ops.cast(x, exact) / ops.cast(count, exact, rounding=False), x.dtype)
