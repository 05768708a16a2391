"""Ways to see a tensor's elements in another arrangement. None of them costs a kernel."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from tensorkiln.compiler.graph import constants, indexing
from tensorkiln.compiler.graph.constants import constant, host_value, static
from tensorkiln.compiler.graph.indexing import axes
from tensorkiln.compiler.graph.primitives import Bound, Concat, Index, Require, View
from tensorkiln.compiler.graph.tensor import Tensor, current_scope
from tensorkiln.errors import ModelError
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Shape, Size


def require_equal(left: Size, right: Size, what: str) -> Size:
    """The simpler of two sizes that must be equal. What can't be settled now is checked at run time."""
    if left == right:
        return left
    if sizes.known_le(left + 1, right) or sizes.known_le(right + 1, left):
        raise ModelError(f"{what} must be equal, but are {left} and {right}")
    place = "".join(f"at node {name!r}, " for name in current_scope().origins[:1])
    check = Require(left, right, f"{place}{what} must be equal, but are {{left}} and {{right}}")
    current_scope().effects.append(Tensor(check, (), (), np.dtype(bool)))
    return min(left, right, key=lambda size: len(str(size)) if isinstance(size, sizes.Expr) else 0)


def view(
    x: Tensor,
    shape: Sequence[Size],
    index: Callable[..., Sequence[Size]],
    fill: float | None = None,
    bounds: Callable[..., Sequence[Bound]] | None = None,
) -> Tensor:
    """result[i, j, ...] = x[index(i, j, ...)].

    The index must be in range unless there is a `fill`, which also stands where one of `bounds(i, j, ...)` fails.
    """
    shape = tuple(shape)
    source = tuple(index(*axes(shape)))
    # Its own axes are in range. For a size of 0 or 1, whose index is a plain 0, the bounds can't show that.
    own = set(zip(axes(shape), shape, strict=True))
    limits = [limit for limit in zip(source, x.shape, strict=True) if limit not in own]
    limits += bounds(*axes(shape)) if bounds else ()
    return _view(x, shape, View(source, None, () if fill is None else indexing.undecided(limits), fill or 0))


def _view(x: Tensor, shape: Shape, op: View) -> Tensor:
    if shape == x.shape and op.index == axes(shape) and not op.bounds:
        return x
    if 0 in shape:
        op = View((0,) * x.rank)
    x = constants.computed(x)
    value, extents = host_value(x), static([extent for _, extent in op.bounds])
    if value is not None and extents is not None and constants.foldable([x], shape):
        grids = constants.on_grid([*op.index, *(position for position, _ in op.bounds)], shape)
        if grids is not None:
            inside = np.ones(static(shape) or (), bool)
            for position, extent in zip(grids[x.rank :], extents, strict=True):
                inside &= (position >= 0) & (position < extent)
            index = tuple(np.clip(grid, 0, extent - 1) for grid, extent in zip(grids, value.shape, strict=False))
            fill = np.asarray(op.fill).astype(value.dtype)
            return constant(np.where(inside, value[index] if value.size else fill, fill), x.dtype)
    return Tensor(op, (x,), shape, x.dtype)


def assume_shape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """`x` under other names for its sizes, which the caller has required to be equal."""
    return _view(x, tuple(shape), View(axes(tuple(shape)), axes(x.shape)))


def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    shape = tuple(map(sizes.as_size, shape))
    if shape == x.shape:
        return x
    require_equal(x.size, sizes.product(shape), f"the element counts of {list(x.shape)} and {list(shape)}")
    if (value := host_value(x)) is not None and (numbers := static(shape)) is not None:
        return constant(value.reshape(numbers), x.dtype)
    return _view(x, shape, View(_reshaped_index(shape, x.shape), _reshaped_index(x.shape, shape)))


def _reshaped_index(shape: Shape, other: Shape) -> Index:
    """`axes(shape)` as an index into `other`. Runs of axes with equal products map on their own, which is simpler."""
    ends = {sizes.product(other[:end]): end for end in range(len(other) + 1)}
    cuts = [(0, 0)]
    for end in range(1, len(shape)):
        if ends.get(sizes.product(shape[:end]), 0) > cuts[-1][1]:
            cuts.append((end, ends[sizes.product(shape[:end])]))
    index: Index = ()
    for (start, other_start), (end, other_end) in itertools.pairwise([*cuts, (len(shape), len(other))]):
        position = indexing.flatten(axes(shape)[start:end], shape[start:end])
        index += indexing.unflatten(position, other[other_start:other_end])
    return index


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    order = [axis % x.rank for axis in order]
    if sorted(order) != list(range(x.rank)):
        raise ModelError(f"{order} is no order of {x.rank} axes")
    if (value := host_value(x)) is not None:
        return constant(value.transpose(order), x.dtype)
    shape = tuple(x.shape[axis] for axis in order)
    index = tuple(axes(shape)[order.index(axis)] for axis in range(x.rank))
    return _view(x, shape, View(index, tuple(axes(x.shape)[axis] for axis in order)))


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = [axis for axis in range(x.rank) if axis != source % x.rank]
    order.insert(destination % x.rank, source % x.rank)
    return transpose(x, order)


def with_rank(x: Tensor, rank: int) -> Tensor:
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """An open size broadcasts only against 1 or its equal, and other cases are refused at run time."""
    rank = max(map(len, shapes))
    result: list[Size] = [1] * rank
    for shape in shapes:
        for axis, extent in enumerate(shape, rank - len(shape)):
            if extent != 1 and extent != result[axis]:
                what = f"sizes that broadcast ({' with '.join(str(list(each)) for each in shapes)})"
                result[axis] = extent if result[axis] == 1 else require_equal(result[axis], extent, what)
    return tuple(result)


def aligned(operands: Sequence[Tensor]) -> tuple[tuple[Tensor, ...], Shape]:
    """Operands at one rank, each of whose sizes is 1 or that of the broadcast shape; and that shape."""
    shape = broadcast_shapes(*(x.shape for x in operands))
    ranked = (with_rank(x, len(shape)) for x in operands)
    return tuple(
        assume_shape(x, [1 if a == 1 else b for a, b in zip(x.shape, shape, strict=True)]) for x in ranked
    ), shape


def broadcast_to(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """Both ways, as ONNX's Expand does."""
    shape = broadcast_shapes(x.shape, tuple(shape))
    x = with_rank(x, len(shape))
    return view(x, shape, lambda *index: indexing.broadcast_index(index, x.shape))


def narrow(x: Tensor, axis: int, start: Size, length: Size, step: int = 1) -> Tensor:
    """`length` elements along `axis`, all in range."""
    axis %= x.rank
    shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
    return view(x, shape, lambda *index: (*index[:axis], start + index[axis] * step, *index[axis + 1 :]))


def pad(x: Tensor, before: Sequence[Size], after: Sequence[Size], fill: float = 0) -> Tensor:
    """Negative amounts crop."""
    shape = [a + extent + b for a, extent, b in zip(before, x.shape, after, strict=True)]
    return view(x, shape, lambda *index: [at - a for at, a in zip(index, before, strict=True)], fill)


def windows(
    x: Tensor, space: Shape, taps: Shape, strides: Sequence[int], dilations: Sequence[int], pads: Shape, fill: float
) -> Tensor:
    """Sliding windows over the last axes of `x`, as [..., *space, *taps]. `pads` come before each axis."""
    lead = x.rank - len(space)

    def index(*at: Size) -> Index:
        spatial = zip(at[lead : x.rank], strides, at[x.rank :], dilations, pads, strict=True)
        return (*at[:lead], *(out * stride + tap * dilation - pad for out, stride, tap, dilation, pad in spatial))

    return view(x, (*x.shape[:lead], *space, *taps), index, fill)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    parts = [part for part in parts if part.shape != (0,)] or parts[:1]
    first = parts[0]
    if any(part.rank != first.rank or part.dtype != first.dtype for part in parts) or not first.rank:
        raise ModelError(f"can't join {', '.join(f'{part.dtype}{list(part.shape)}' for part in parts)}")
    axis %= first.rank
    parts = [part for part in parts if part.shape[axis] != 0] or [first]
    shape = list(parts[0].shape)
    for part, other in itertools.product(parts, range(first.rank)):
        if other != axis:
            shape[other] = require_equal(
                shape[other], part.shape[other], f"the sizes of joined tensors on axis {other}"
            )
    parts = [assume_shape(part, [*shape[:axis], part.shape[axis], *shape[axis + 1 :]]) for part in parts]
    shape[axis] = sizes.total(part.shape[axis] for part in parts)
    if len(parts) == 1:
        return parts[0]
    values = [value for part in parts if (value := host_value(constants.computed(part))) is not None]
    if len(values) == len(parts) and sum(value.size for value in values) <= constants.LARGEST_GROWN:
        widest = max((value.dtype for value in values), key=lambda dtype: (dtype.hasobject, dtype.itemsize))
        return constant(np.concatenate([value.astype(widest, copy=False) for value in values], axis), first.dtype)
    return Tensor(Concat(axis), tuple(parts), tuple(shape), first.dtype)
