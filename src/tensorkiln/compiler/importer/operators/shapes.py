"""Operators that show the same elements in another shape."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from tensorkiln.compiler.graph import dtypes, ops
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.importer.arguments import (
    Listed,
    axes_of,
    axis_of,
    choice,
    fixed,
    known_values,
    numbers,
    partly_known_values,
    size_list,
)
from tensorkiln.compiler.importer.operators.values import output_shape
from tensorkiln.compiler.importer.registry import Site, operator
from tensorkiln.errors import ModelError
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Shape, Size

log = logging.getLogger(__name__)

# Memory is planned for each size at its bound, so sizes that data decides may multiply to no more than this.
_MOST_PLANNED_ELEMENTS = 1 << 28


@operator("Reshape")
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    if known_values(shape) is None:
        return _reshape_at_run_time(x, shape, allowzero)
    wanted = size_list(shape, "the shape")
    extents = [x.shape[axis] if extent == 0 and not allowzero else extent for axis, extent in enumerate(wanted)]
    if extents.count(-1) > 1 or any(sizes.highest(extent) < -1 for extent in extents):
        raise ModelError(f"{wanted} is no shape")
    if -1 in extents:
        extents[extents.index(-1)] = _left_over(x.shape, [extent for extent in extents if extent != -1])
    return ops.reshape(x, extents)


def _left_over(shape: Shape, others: Sequence[Size]) -> Size:
    """Equal sizes cancel first, which is exact even where they are 0."""
    remaining, divisors = list(shape), []
    for extent in others:
        if extent in remaining:
            remaining.remove(extent)
        else:
            divisors.append(extent)
    if 0 in divisors:
        raise ModelError("a size of -1 beside one of 0 could be anything")
    return sizes.product(remaining) // sizes.product(divisors)


def _reshape_at_run_time(x: Tensor, shape: Tensor, allowzero: int) -> Tensor:
    rank = fixed(shape.size, "the length of the shape")
    least, most = min(sizes.lowest(x.size), 1), sizes.highest(x.size)
    given = partly_known_values(shape)
    if not allowzero:
        own = ops.constant([*x.shape, *[0] * rank][:rank], dtypes.INT64)
        shape = ops.apply("where", ops.apply("equal", shape, 0), own, shape)
    rest = x.size / ops.apply("max", -ops.reduce("mul", shape, [0]), 1)
    shape = ops.apply("where", shape < 0, rest, shape)
    known = {axis: size for axis, size in enumerate(given) if size is not None and sizes.lowest(size) > 0}
    most //= sizes.lowest(sizes.product(known.values()))
    extents = [
        known.get(axis) or ops.read_size(ops.narrow(shape, 0, axis, 1), least, most, "a size in a Reshape's shape")
        for axis in range(rank)
    ]
    if sizes.highest(sizes.product(extents)) > max(_MOST_PLANNED_ELEMENTS, sizes.highest(x.size)):
        raise ModelError("too many sizes in the shape depend on data: make them constant, or follow from shapes")
    return ops.reshape(x, extents)


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.rank else axis_of(axis, x.rank)
    return ops.reshape(x, (sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:])))


@operator("Squeeze")
def squeeze(x: Tensor, axes: Listed | None = None, *, node: Site) -> Tensor:
    if axes is not None and numbers(axes, "the axes"):
        return without_axes(x, [axis_of(axis, x.rank) for axis in numbers(axes, "the axes")])
    if any(extent != 1 and sizes.lowest(extent) <= 1 <= sizes.highest(extent) for extent in x.shape):
        log.warning("Squeeze node %r names no axes, so the open sizes in %s stay even when 1.", node.name, x.shape)
    return without_axes(x, [axis for axis, extent in enumerate(x.shape) if extent == 1])


def without_axes(x: Tensor, axes: Sequence[int]) -> Tensor:
    """`axes` count from 0, and must have the size 1."""
    for axis in axes:
        if x.shape[axis] != 1:
            ops.require_equal(x.shape[axis], 1, f"the size of the squeezed axis {axis} and 1")
            x = ops.narrow(x, axis, 0, 1)
    return ops.reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in axes])


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: Listed) -> Tensor:
    rank = x.rank + len(numbers(axes, "the axes"))
    new, old = axes_of(axes, rank), iter(x.shape)
    return ops.reshape(x, [1 if axis in new else next(old) for axis in range(rank)])


@operator("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return ops.transpose(x, range(x.rank)[::-1] if perm is None else axes_of(perm, x.rank))


@operator("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return ops.broadcast_to(x, output_shape(shape))


@operator("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    counts = output_shape(repeats)
    if len(counts) != x.rank:
        raise ModelError(f"there are {len(counts)} repeats for {x.rank} axes")
    shape = [extent * count for extent, count in zip(x.shape, counts, strict=True)]
    return ops.view(x, shape, lambda *index: [at % extent for at, extent in zip(index, x.shape, strict=True)])


@operator("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return ops.concat(parts, axis_of(axis, max(part.rank for part in parts)))


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, depth, height, width = x.shape
    channels, block = depth // blocksize**2, (blocksize, blocksize)
    if choice("mode", mode, ("DCR", "CRD")) == "DCR":
        blocks = ops.transpose(ops.reshape(x, (batch, *block, channels, height, width)), (0, 3, 4, 1, 5, 2))
    else:
        blocks = ops.transpose(ops.reshape(x, (batch, channels, *block, height, width)), (0, 1, 4, 2, 5, 3))
    return ops.reshape(blocks, (batch, channels, height * blocksize, width * blocksize))


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = ops.reshape(x, (batch, channels, rows, blocksize, columns, blocksize))
    order = (0, 3, 5, 1, 2, 4) if choice("mode", mode, ("DCR", "CRD")) == "DCR" else (0, 1, 3, 5, 2, 4)
    return ops.reshape(ops.transpose(blocks, order), (batch, channels * blocksize**2, rows, columns))
