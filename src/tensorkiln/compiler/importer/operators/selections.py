"""Operators that choose elements by their values."""

from __future__ import annotations

import numpy as np

from tensorkiln.compiler.graph import dtypes, indexing, ops
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.importer.arguments import axis_of, full, require_at_least, size_list
from tensorkiln.compiler.importer.operators.gathers import take
from tensorkiln.compiler.importer.registry import Site, operator
from tensorkiln.compiler.importer.scans import running_count, true_positions
from tensorkiln.compiler.importer.sorting import argsort, pick
from tensorkiln.plan import sizes


@operator("TopK")
def top_k(x: Tensor, k: Tensor | int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    axis = axis_of(axis, x.rank)
    *outer, length = (moved := ops.move_axis(x, axis, -1)).shape
    (keep,) = size_list([k] if isinstance(k, int) else k, "k", [(0, sizes.highest(length))])
    keep = require_at_least(keep, 0, "k")
    require_at_least(length - keep, 0, "the axis' size less k")
    rows = ops.reshape(moved, [sizes.product(outer), length])
    order = argsort(rows, bool(largest), keep)
    return [ops.move_axis(ops.reshape(y, [*outer, keep]), -1, axis) for y in (pick(rows, order), order)]


@operator("NonZero")
def non_zero(x: Tensor, *, node: Site) -> Tensor:
    source, _, bounds = indexing.through_views(x, indexing.axes(x.shape))
    if not bounds and ops.uniform_value(source):  # how older exporters spell a range
        places = ops.positions([x.size], 0)
    else:
        flags = ops.cast(ops.reshape(x, [x.size]), dtypes.BOOL)
        places = true_positions(flags, f"the number of elements that {node.name!r} finds")
    places = ops.reshape(places, [1, places.size])
    coordinates = []
    for extent in reversed(x.shape[1:]):
        coordinates.append(ops.apply("rem", places, sizes.maximum(extent, 1)))
        places = places / sizes.maximum(extent, 1)
    return ops.concat([places, *reversed(coordinates)], 0) if x.rank else ops.narrow(places, 0, 0, 0)


@operator("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None, node: Site) -> Tensor:
    x, axis = (ops.reshape(x, [x.size]), 0) if axis is None else (x, axis_of(axis, x.rank))
    flags = ops.narrow(condition, 0, 0, sizes.minimum(condition.size, x.shape[axis]))
    return take(x, true_positions(flags, f"the number of slices that {node.name!r} keeps"), axis, clamp=True)


@operator("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1, node: Site) -> list[Tensor]:
    x, axis = (ops.reshape(x, [x.size]), 0) if axis is None else (x, axis_of(axis, x.rank))
    *outer, length = (moved := ops.move_axis(x, axis, -1)).shape
    order, starts, ranks = _ranked(_slice_keys(ops.reshape(moved, [sizes.product(outer), length])))
    order, starts, inverse = (ops.reshape(row, [length]) for row in (order, starts, ranks))
    heads = true_positions(starts, f"the number of distinct values that {node.name!r} finds")
    (count,) = heads.shape
    firsts = take(order, heads, 0, clamp=True)
    counts = ops.narrow(ops.concat([heads, ops.constant([length], dtypes.INT64)], 0), 0, 1, count) - heads
    if not sorted:
        by_appearance = argsort(ops.reshape(firsts, [1, count]))
        new_places = _unsorted(ops.positions([1, count], 1), by_appearance)
        inverse = take(ops.reshape(new_places, [count]), inverse, 0, clamp=True)
        firsts, counts = (take(each, ops.reshape(by_appearance, [count]), 0, clamp=True) for each in (firsts, counts))
    return [take(x, firsts, axis, clamp=True), firsts, inverse, counts]


def _slice_keys(columns: Tensor) -> Tensor:
    """One key for each column, in the columns' lexicographic order. Each round joins the ranks of two rows."""
    if columns.shape[0] == 0:
        return full([1, columns.shape[1]], 0, dtypes.INT32)
    while sizes.highest(columns.shape[0]) > 1:
        _, _, ranks = _ranked(columns)
        pairs, length = sizes.ceil_div(columns.shape[0], 2), columns.shape[1]
        second = ops.view(ranks, (pairs, length), lambda pair, place: (2 * pair + 1, place), fill=0)
        columns = ops.narrow(ranks, 0, 0, pairs, 2) * length + second
    return ops.view(columns, (1, columns.shape[1]), lambda _, place: (0, place), fill=0)


def _ranked(keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's sorting order, where in that order a new value starts, and each element's number among the values."""
    order = argsort(keys)
    values = pick(keys, order)
    previous = ops.pad(values, [0, 1], [0, -1])
    same = ops.apply("equal", values, previous)
    if dtypes.is_float(keys.dtype):  # NaNs come last, and count as one value
        same = same | (ops.apply("equal", previous, previous) ^ np.True_)
    starts = (same ^ np.True_) | (ops.positions(keys.shape, 1) < 1)
    return order, starts, _unsorted(ops.cast(running_count(starts, 1), dtypes.INT64) - 1, order)


def _unsorted(values: Tensor, order: Tensor) -> Tensor:
    return ops.scatter(full(order.shape, 0, values.dtype), [ops.positions(order.shape, 0), order], values)
