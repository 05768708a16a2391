"""Pooling."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tensorkiln.compiler.graph import dtypes, indexing, ops
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.importer.arguments import (
    choice,
    divided,
)
from tensorkiln.compiler.importer.operators.arithmetic import absolute, power, sign
from tensorkiln.compiler.importer.operators.gathers import take
from tensorkiln.compiler.importer.operators.reductions import is_among, mean
from tensorkiln.compiler.importer.operators.shapes import unsqueeze, without_axes
from tensorkiln.compiler.importer.registry import Site, operator
from tensorkiln.compiler.importer.windows import Ints, Windows, place_windows
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Shape


def _pooled(function: str, x: Tensor, windows: Windows, fill: float) -> Tensor:
    if windows.taps == x.shape[2:] and set(windows.space) == set(windows.dilations) == {1} and not any(windows.before):
        return ops.reduce(function, x, range(2, x.rank))
    return _over_taps(function, (windows.over_edges if function == "max" else windows.over)(x, fill), x.rank)


def _over_taps(function: str, patches: Tensor, rank: int) -> Tensor:
    return ops.reshape(ops.reduce(function, patches, range(rank, patches.rank), window=True), patches.shape[:rank])


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
    node: Site,
) -> list[Tensor]:
    windows = place_windows(x.shape[2:], kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    least = dtypes.limits(x.dtype)[0]
    y = _pooled("max", x, windows, least)
    if not node.wants(1):
        return [y]
    patches, beyond = windows.over(x, least), sizes.highest(x.size)
    is_best = is_among(patches, ops.reshape(y, (*y.shape, *[1] * len(kernel_shape))))
    places = windows.over(ops.iota(x.shape, indexing.flatten(ops.axes(x.shape), x.shape)), beyond)
    first = _over_taps("min", ops.apply("where", is_best, places, beyond), x.rank)
    return [y, _column_major(first, x.shape[2:]) if choice("storage_order", storage_order, (0, 1)) else first]


def _column_major(place: Tensor, space: Shape) -> Tensor:
    """Flat positions, with the spatial axes in reverse order."""
    result = place / sizes.product(space)
    for extent in reversed(space):
        result, place = result * extent + ops.apply("rem", place, extent), place / extent
    return result


@operator("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    windows = place_windows(x.shape[2:], kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    counts = []
    for axis, at in enumerate(ops.axes(windows.space)):
        start, end, gap = at * windows.strides[axis] - windows.before[axis], x.shape[axis + 2], windows.dilations[axis]
        if count_include_pad and not ceil_mode:
            counts.append(windows.taps[axis])
            continue
        if count_include_pad:  # but not what hangs over the padding
            start, end = start + windows.before[axis], end + windows.before[axis] + windows.after[axis]
        skipped = sizes.ceil_div(sizes.maximum(-start, 0), gap)
        counts.append(sizes.minimum(sizes.ceil_div(end - start, gap), windows.taps[axis]) - skipped)
    count = sizes.product(counts)
    return divided(_pooled("add", x, windows, 0), count if isinstance(count, int) else ops.iota(windows.space, count))


def _lp_norm(x: Tensor, p: int, total: Callable[[Tensor], Tensor]) -> Tensor:
    return power(total(power(absolute(x), ops.constant(p, x.dtype))), ops.constant(1 / p, x.dtype))


@operator("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: int = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    windows = place_windows(x.shape[2:], kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    return _lp_norm(x, p, lambda powers: _pooled("add", powers, windows, 0))


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return mean(x, range(2, x.rank))


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return ops.reduce("max", x, range(2, x.rank))


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return _lp_norm(x, p, lambda powers: ops.reduce("add", powers, range(2, x.rank)))


@operator("MaxRoiPool")
def max_roi_pool(x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Tensor:
    rois, count = ops.cast(rois, dtypes.FLOAT32), rois.shape[0]
    y = take(x, ops.cast(ops.reshape(ops.narrow(rois, 1, 0, 1), [count]), dtypes.INT64), 0)
    scaled = ops.reshape(rois * spatial_scale, (count, 5, 1, 1))
    corners = sign(scaled) * ops.apply("floor", absolute(scaled) + 0.5)
    # Each turn pools the last axis but one into bins, and moves those to the end.
    for bins, column in zip(pooled_shape, (2, 1), strict=True):
        first, last = (ops.narrow(corners, 1, place, 1) for place in (column, column + 2))
        shape = (1, 1, bins, y.shape[2])
        number, place = (ops.cast(ops.positions(shape, axis), dtypes.FLOAT32) for axis in (2, 3))
        width = ops.apply("max", last - first + 1, 1) / bins
        start, end = ops.apply("floor", number * width) + first, ops.apply("ceil", (number + 1) * width) + first
        is_inside = unsqueeze((place >= start) & (place < end), [2])
        candidates = ops.apply("where", is_inside, unsqueeze(ops.move_axis(y, 2, 3), [3]), -math.inf)
        y = without_axes(ops.reduce("max", candidates, [4]), [4])
    return ops.apply("where", y > -math.inf, y, 0)
