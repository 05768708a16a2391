"""Read what an operator is told: sizes, axes, modes and types, from attributes and from tensors alike."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from tensorkiln.compiler.graph import constants, ops
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.errors import ModelError
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Size

T = TypeVar("T")
# A list that older opsets give as an attribute, and newer ones as an input.
Listed = Tensor | Sequence[Any]


def known_values(x: Listed) -> list[Any] | None:
    """The elements, which may be open sizes. None if they depend on data."""
    if not isinstance(x, Tensor):
        return list(x)
    value = ops.host_value(constants.computed(x))
    if value is None:
        return [] if x.size == 0 else None
    return value.reshape(-1).tolist()


def size_list(x: Listed, what: str, bounds: Sequence[tuple[int, int]] | None = None) -> list[Size]:
    """The elements as sizes. With a (low, high) for each, they may depend on data: the host then waits for them."""
    if (values := known_values(x)) is not None:
        return [sizes.as_size(value) for value in values]
    if bounds is None:
        raise _depends_on_data(what)
    assert isinstance(x, Tensor)
    flat = ops.reshape(x, [len(bounds)])
    return [ops.read_size(ops.narrow(flat, 0, at, 1), low, high, what) for at, (low, high) in enumerate(bounds)]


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
