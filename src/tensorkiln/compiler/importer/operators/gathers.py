"""Read and write elements at indices that are tensors."""

from __future__ import annotations

import numpy as np

from tensorkiln.compiler.graph import constants, dtypes, ops
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.importer.arguments import (
    along,
    axis_of,
    choice,
    fixed,
    full,
    known_values,
    replaced,
)
from tensorkiln.compiler.importer.operators.slicing import from_end
from tensorkiln.compiler.importer.registry import operator
from tensorkiln.errors import ModelError
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Size


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return take(x, indices, axis_of(axis, x.rank))


def take(x: Tensor, indices: Tensor, axis: int, clamp: bool = False) -> Tensor:
    """As numpy.take. See `ops.gather` for `clamp`."""
    axis %= x.rank
    shape = replaced(x.shape, axis, *indices.shape)
    if (run := _even_run(indices, x.shape[axis], clamp)) is not None:
        return ops.reshape(ops.narrow(x, axis, run[0], indices.size, run[1]), shape)
    picked = ops.reshape(indices, (*indices.shape, *[1] * (x.rank - axis - 1)))
    before = [ops.positions(shape, place) for place in range(axis)]
    after = [ops.positions(shape, place) for place in range(axis + indices.rank, len(shape))]
    return ops.gather(x, [*before, picked, *after], clamp)


def _even_run(indices: Tensor, extent: Size, clamp: bool) -> tuple[Size, int] | None:
    """The start and the step of indices that are evenly spaced, and surely in range."""
    values = known_values(indices) if indices.size == 1 else constants.computed(indices).value
    if values is None or indices.size == 0:
        return None
    flat = np.reshape(values, -1)
    first, last = (sizes.as_size(at) if clamp else from_end(sizes.as_size(at), extent) for at in (flat[0], flat[-1]))
    steps = np.unique(np.diff(flat.astype(np.int64))) if flat.size > 1 else [1]
    if len(steps) > 1 or last - first != int(steps[0]) * (flat.size - 1):
        return None
    is_in_range = all(sizes.known_le(0, at) and sizes.known_le(at + 1, extent) for at in (first, last))
    return (first, int(steps[0])) if is_in_range else None


def _element_indices(x: Tensor, indices: Tensor, axis: int) -> list[Tensor]:
    if indices.rank != x.rank:
        raise ModelError("the indices must have the data's rank")
    axis = axis_of(axis, x.rank)
    return [indices if place == axis else ops.positions(indices.shape, place) for place in range(x.rank)]


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return ops.gather(x, _element_indices(x, indices, axis))


def _tuple_indices(x: Tensor, indices: Tensor, batch_dims: int = 0) -> list[Tensor]:
    """One index tensor per axis of `x`, from tuples along the last axis of `indices`."""
    width = fixed(indices.shape[-1], "the length of an index tuple")
    if batch_dims + width > x.rank or not 0 <= batch_dims < indices.rank:
        raise ModelError(f"{batch_dims} batch axes and tuples of {width} indices don't fit {x.rank} axes")
    outer, inner = indices.shape[:-1], x.shape[batch_dims + width :]
    shape = (*outer, *inner)
    columns = [ops.reshape(ops.narrow(indices, -1, place, 1), (*outer, *[1] * len(inner))) for place in range(width)]
    batch = [ops.positions(shape, axis) for axis in range(batch_dims)]
    return [*batch, *columns, *(ops.positions(shape, axis) for axis in range(len(outer), len(shape)))]


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return ops.gather(x, _tuple_indices(x, indices, batch_dims))


@operator("Scatter", "ScatterElements")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    return _scatter(x, _element_indices(x, indices, axis), updates, reduction)


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    return _scatter(x, _tuple_indices(x, indices), updates, reduction)


def _scatter(x: Tensor, indices: list[Tensor], updates: Tensor, reduction: str) -> Tensor:
    if choice("reduction", reduction, ("none", "add", "max", "min", "mean", "mul")) in ("mean", "mul"):
        return (_scatter_mean if reduction == "mean" else _scatter_product)(x, indices, updates)
    return ops.scatter(x, indices, updates, None if reduction == "none" else reduction)


def _scatter_product(x: Tensor, indices: list[Tensor], updates: Tensor) -> Tensor:
    """There is no atomic product, so this adds logarithms, in doubles, and counts the signs."""
    if not dtypes.is_float(x.dtype) and x.dtype.itemsize == 8:
        raise ModelError(f"reduction='mul' is not supported for {x.dtype}")
    factors = ops.cast(updates, dtypes.FLOAT64)
    logarithms = ops.scatter(
        full(x.shape, 0, dtypes.FLOAT64), indices, ops.apply("log", ops.apply("abs", factors)), "add"
    )
    negatives = ops.scatter(full(x.shape, 0, dtypes.INT32), indices, ops.cast(factors < 0, dtypes.INT32), "add")
    y = ops.cast(x, dtypes.FLOAT64) * ops.apply("exp", logarithms) * ops.cast(1 - (negatives & 1) * 2, dtypes.FLOAT64)
    return ops.cast(y if dtypes.is_float(x.dtype) else ops.cast(ops.apply("round", y), dtypes.INT64), x.dtype)


def _scatter_mean(x: Tensor, indices: list[Tensor], updates: Tensor) -> Tensor:
    exact = dtypes.computed_as(x.dtype) if dtypes.is_float(x.dtype) else dtypes.INT64
    totals = ops.scatter(ops.cast(x, exact), indices, ops.cast(updates, exact), "add")
    counts = ops.scatter(full(x.shape, 1, exact), indices, full(updates.shape, 1, exact), "add")
    means = totals / counts
    if not dtypes.is_float(exact):  # rounded down
        means = ops.apply("where", means * counts > totals, means - 1, means)
    return ops.cast(means, x.dtype)


@operator("TensorScatter")
def tensor_scatter(
    cache: Tensor, update: Tensor, write_indices: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    axis = axis_of(axis, cache.rank)
    places = ops.positions(update.shape, axis)
    if write_indices is not None:
        places = places + along(write_indices, 0, cache.rank)
    if choice("mode", mode, ("linear", "circular")) == "circular":
        places = ops.apply("rem", places, cache.shape[axis])
    return ops.scatter(
        cache, replaced([ops.positions(update.shape, a) for a in range(cache.rank)], axis, places), update
    )
