"""Cut tensors, and pad them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np

from tensorkiln.compiler.graph import dtypes, indexing, ops
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.importer.arguments import (
    Listed,
    axes_of,
    axis_of,
    choice,
    fixed,
    full,
    known_values,
    number,
    numbers,
    replaced,
    require_at_least,
    size_list,
)
from tensorkiln.compiler.importer.host import is_negative
from tensorkiln.compiler.importer.registry import Site, operator
from tensorkiln.errors import ModelError
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Shape, Size


@operator("Slice")
def take_slice(
    x: Tensor, starts: Listed, ends: Listed, axes: Listed | None = None, steps: Tensor | None = None
) -> Tensor:
    count = fixed(starts.size, "the number of starts") if isinstance(starts, Tensor) else len(starts)
    places = axes_of(range(count) if axes is None else axes, x.rank)
    strides = [1] * count if steps is None else numbers(steps, "the steps")
    if 0 in strides:
        raise ModelError("a step is 0")
    reach = [sizes.highest(x.shape[axis]) + 1 for axis in places]
    firsts, lasts = _limits(starts, reach, "the start of a slice"), _limits(ends, reach, "the end of a slice")
    for axis, start, end, step in zip(places, firsts, lasts, strides, strict=True):
        extent = x.shape[axis]
        start, end = from_end(start, extent), from_end(end, extent)
        if step > 0:
            start, end = sizes.maximum(start, 0), sizes.minimum(end, extent)
        else:
            start, end = indexing.clamped(start, extent), sizes.maximum(end, -1)
        length = sizes.maximum(sizes.ceil_div(end - start if step > 0 else start - end, abs(step)), 0)
        x = ops.narrow(x, axis, start, length, step if sizes.highest(length) > 1 else 1)
    return x


def _limits(limits: Listed, reach: list[int], what: str) -> list[Size]:
    """Any value past the ends is legal, so data is brought within bounds first."""
    if isinstance(limits, Tensor) and known_values(limits) is None:
        limits = ops.apply("max", ops.apply("min", ops.cast(limits, dtypes.INT64), reach), -np.array(reach))
    return size_list(limits, what, [(-most, most) for most in reach])


def from_end(position: Size, extent: Size) -> Size:
    """A position from the start, where a negative one counts from the end."""
    return position + extent * is_negative(position)


@operator("Split")
def split(
    x: Tensor, split: Listed | None = None, *, axis: int = 0, num_outputs: int | None = None, node: Site
) -> list[Tensor]:
    axis, count = axis_of(axis, x.rank), num_outputs or len(node.used)
    extent = x.shape[axis]
    if split is not None and known_values(split) != []:
        return pieces(x, axis, size_list(split, "the length of a piece", [(0, sizes.highest(extent))] * count))
    each = sizes.ceil_div(extent, count)
    ends = [sizes.minimum(each * number, extent) for number in range(count)]
    return pieces(x, axis, [end - start for start, end in zip(ends, [*ends[1:], extent], strict=True)])


def pieces(x: Tensor, axis: int, lengths: Sequence[Size]) -> list[Tensor]:
    lengths = [require_at_least(length, 0, "the length of a piece") for length in lengths]
    ops.require_equal(sizes.total(lengths), x.shape[axis], "the pieces' total length and the tensor's")
    starts = accumulate(lengths, initial=0)
    return [ops.narrow(x, axis, start, length) for start, length in zip(starts, lengths, strict=False)]


@operator("Pad")
def pad(
    x: Tensor, pads: Listed, value: Tensor | float | None = None, axes: Tensor | None = None, *, mode: str = "constant"
) -> Tensor:
    places, amounts = axes_of(axes, x.rank), size_list(pads, "the pads")
    if len(amounts) != 2 * len(places):
        raise ModelError(f"there are {len(amounts)} pads for {len(places)} axes")
    before: list[Size] = [0] * x.rank
    after = before.copy()
    for place, axis in enumerate(places):
        before[axis], after[axis] = amounts[place], amounts[len(places) + place]
        require_at_least(before[axis] + x.shape[axis] + after[axis], 0, "a padded size")
    if choice("mode", mode, ("constant", *_SOURCES)) != "constant":
        for axis in places:
            x = _pad_from_itself(x, axis, before[axis], after[axis], mode)
        return x
    if isinstance(value, Tensor) and value.size != 0 and value.value is None:
        is_inside = ops.pad(full(x.shape, True, dtypes.BOOL), before, after)
        return ops.apply("where", is_inside, ops.pad(x, before, after), ops.reshape(value, ()))
    is_given = value is not None and not (isinstance(value, Tensor) and value.size == 0)
    return ops.pad(x, before, after, number(value, "the value") if is_given else 0)  # type: ignore[arg-type]


def _pad_from_itself(x: Tensor, axis: int, before: Size, after: Size, mode: str) -> Tensor:
    if before == 0 and after == 0:
        return x
    length = before + x.shape[axis] + after
    # Negative amounts crop first, and what is cropped is not repeated.
    first = sizes.maximum(-before, 0)
    kept = require_at_least(x.shape[axis] - first - sizes.maximum(-after, 0), 1, "a size to pad from")

    def source(*index: Size) -> Shape:
        return replaced(index, axis, first + _SOURCES[mode](index[axis] - sizes.maximum(before, 0), kept))

    return ops.view(x, replaced(x.shape, axis, length), source)


def _reflected(position: Size, extent: Size) -> Size:
    distance, period = sizes.maximum(position, -position), 2 * extent - 2
    if not sizes.known_le(distance, period):
        distance %= sizes.maximum(period, 1)
    return sizes.minimum(distance, period - distance)


_SOURCES: dict[str, Callable[[Size, Size], Size]] = {
    "edge": indexing.clamped,
    "wrap": lambda position, extent: position % extent,
    "reflect": _reflected,
}
