"""Tensors that read no other tensor, and the limit on what is computed on the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.compiler.graph import dtypes, indexing
from tensorkiln.compiler.graph.primitives import Constant, Input, Iota
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Shape, Size

# Beyond this many elements, a result that outgrows its operands is cheaper to compute in a kernel than to store.
FOLDED_ELEMENTS = 1 << 16
LARGEST_GROWN = 1 << 28  # however many steps it takes to get there


def placeholder(shape: Sequence[Size], dtype: Any) -> Tensor:
    return Tensor(Input(), (), tuple(shape), np.dtype(dtype))


def constant(value: Any, dtype: Any = None) -> Tensor:
    """From numbers or Sizes. 16-bit floats keep the precision that they come with, up to FP32."""
    array = np.asarray(value)
    dtype = np.dtype(dtype or (dtypes.INT64 if array.dtype == object else array.dtype))
    holds_sizes = array.dtype == object and any(isinstance(element, sizes.Expr) for element in array.flat)
    if not holds_sizes and array.dtype != dtype:
        with np.errstate(all="ignore"):
            array = array.astype(dtypes.computed_as(dtype))
    return Tensor(Constant(array), (), array.shape, dtype)


def host_value(tensor: Tensor) -> np.ndarray | None:
    """Like `tensor.value`, but with open sizes too, in an object array."""
    return tensor.op.value if isinstance(tensor.op, Constant) else None


def uniform_value(tensor: Tensor) -> Any:
    """The one number that a constant holds everywhere, or None."""
    value = tensor.value
    if value is None or value.size == 0 or value.size > FOLDED_ELEMENTS:
        return None
    first = value.flat[0]
    same = value.size == 1 or value.tobytes() == first.tobytes() * value.size
    return first.astype(dtypes.computed_as(value.dtype)).item() if same else None


def static(shape: Sequence[Size]) -> tuple[int, ...] | None:
    numbers = tuple(extent for extent in shape if isinstance(extent, int))
    return numbers if len(numbers) == len(shape) else None


def foldable(operands: Sequence[Tensor], shape: Shape) -> bool:
    if static(shape) is None or not all(isinstance(operand.op, Constant) for operand in operands):
        return False
    count, given = sizes.highest(sizes.product(shape)), [sizes.highest(x.size) for x in operands]
    return count <= min(FOLDED_ELEMENTS + 16 * sum(given), max([LARGEST_GROWN, *given]))


def on_grid(expressions: Sequence[Size], shape: Shape) -> list[np.ndarray] | None:
    """Expressions in `axes(shape)` at every index, as arrays that broadcast. None if one holds an open size."""
    if any(atom.kind == "symbol" for expression in expressions for atom in sizes.variables(expression)):
        return None
    grids = np.indices(static(shape) or (), sparse=True)
    values = {str(axis): grid for axis, grid in zip(indexing.axes(shape), grids, strict=True)}
    return [np.asarray(sizes.evaluate(expression, values)) for expression in expressions]


def iota(shape: Sequence[Size], value: Size) -> Tensor:
    """An int64 tensor of `value`, an expression in `axes(shape)` and open sizes."""
    return Tensor(Iota(value), (), tuple(shape), dtypes.INT64)


def positions(shape: Sequence[Size], axis: int) -> Tensor:
    """0, 1, 2, ... along `axis`, to broadcast against `shape`. Kernels compute it, and gathers see through it."""
    narrow = tuple(extent if number == axis % len(shape) else 1 for number, extent in enumerate(shape))
    return iota(narrow, indexing.axes(narrow)[axis])


def computed(tensor: Tensor) -> Tensor:
    """A small, static iota as a constant, so that what is made from it folds; anything else as it is."""
    if (
        isinstance(tensor.op, Iota)
        and foldable((), tensor.shape)
        and (grid := on_grid([tensor.op.value], tensor.shape))
    ):
        return constant(np.broadcast_to(grid[0], static(tensor.shape) or ()), tensor.dtype)
    return tensor
