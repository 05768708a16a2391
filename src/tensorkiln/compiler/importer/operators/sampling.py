"""Operators that read an image between its pixels."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.compiler.graph import dtypes, indexing, ops
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.importer.arguments import along, choice, replaced, size_list
from tensorkiln.compiler.importer.registry import operator
from tensorkiln.compiler.importer.windows import place_windows
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Size

MODES = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic", "bicubic": "cubic"}
CUBIC_SHARPNESS = -0.75
TAPS = {"nearest": 1, "linear": 2, "cubic": 4}  # along each axis


def _precise(x: Tensor) -> Tensor:
    return ops.cast(x, dtypes.FLOAT64 if x.dtype == dtypes.FLOAT64 else dtypes.FLOAT32)


def _taps(position: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """The pixels around each position, still as floats, and their weights. Both have one more axis, over the taps."""
    position = ops.reshape(position, [*position.shape, 1])
    if mode == "nearest":
        return ops.apply("round", position), ops.constant(1, position.dtype)
    before = ops.apply("floor", position)
    step = ops.cast(ops.positions([TAPS[mode]], 0), position.dtype) - (TAPS[mode] // 2 - 1)
    gap, a = ops.apply("abs", position - before - step), CUBIC_SHARPNESS
    if mode == "linear":
        return before + step, 1 - gap
    near, far = ((a + 2) * gap - (a + 3)) * gap * gap + 1, ((a * gap - 5 * a) * gap + 8 * a) * gap - 4 * a
    return before + step, ops.apply("where", gap <= 1, near, far)


def _clipped(position: Tensor, extent: Size) -> Tensor:
    """NaN becomes 0."""
    return ops.apply("where", position > 0, ops.apply("min", position, extent - 1), 0)


def _reflected(position: Tensor, extent: Size, align_corners: int) -> Tensor:
    low, span = (0.0, sizes.maximum(extent - 1, 1)) if align_corners else (-0.5, extent)
    phase = ops.apply("rem", ops.apply("abs", position - low), 2 * span)
    return ops.apply("min", phase, ops.scalar(2 * span, phase.dtype) - phase) + low


def _interpolated(
    x: Tensor, leading: Sequence[Tensor], positions: Sequence[Tensor], mode: str, padding: str, align_corners: int = 0
) -> Tensor:
    """x[*leading, *positions], where the positions may lie between pixels or outside."""
    rank = len(positions)
    indices = [ops.reshape(index, [*index.shape, *[1] * rank]) for index in leading]
    weights = []
    for axis, (position, extent) in enumerate(zip(positions, x.shape[len(leading) :], strict=True)):
        at, weight = _taps(_clipped(position, extent) if padding == "border" and mode != "cubic" else position, mode)
        if padding == "reflection":
            at = _reflected(at, extent, align_corners)
        elif padding == "zeros":
            weight = ops.apply("where", (at >= 0) & (at < extent), weight, 0)
        shape = [*position.shape, *replaced([1] * rank, axis, TAPS[mode])]
        # Every channel reads these, so they are worth storing.
        indices.append(ops.reshape(ops.stored(ops.cast(_clipped(at, extent), dtypes.INT32)), shape))
        weights.append(ops.reshape(ops.stored(ops.broadcast_to(weight, at.shape)), shape))
    terms = ops.gather(x, indices, clamp=True)
    if mode != "nearest":
        terms = ops.cast(terms, weights[0].dtype)
    for weight in weights:
        weighted = terms if mode == "nearest" else terms * weight
        terms = ops.apply("where", ops.apply("equal", weight, 0), 0, weighted)  # padding is 0 even beside an infinity
    total = ops.reduce("add", terms, range(-rank, 0), window=True)
    return ops.cast(ops.reshape(total, total.shape[:-rank]), x.dtype)


@operator("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    choice("padding_mode", padding_mode, ["zeros", "border", "reflection"])
    mode = MODES[choice("mode", mode, MODES)]
    batch, channels, *space = x.shape
    ops.require_equal(grid.shape[0], batch, "the batch sizes of the image and the grid")
    ops.require_equal(grid.shape[-1], len(space), "the grid's coordinates and the image's axes")
    shape = (batch, channels, *grid.shape[1:-1])
    grid = ops.move_axis(_precise(ops.assume_shape(grid, [batch, *shape[2:], len(space)])), -1, 1)
    positions = []
    for axis, extent in enumerate(space):
        unit = ops.narrow(grid, 1, len(space) - 1 - axis, 1) + 1
        positions.append(unit * 0.5 * (extent - 1) if align_corners else (unit * extent - 1) * 0.5)
    leading = [ops.positions(shape, 0), ops.positions(shape, 1)]
    return _interpolated(x, leading, positions, mode, padding_mode, align_corners)


@operator("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    _, _, *space = size_list(size, "the grid's size", least=0)
    rank = len(space)
    matrix = ops.reshape(_precise(theta), [theta.shape[0], *[1] * rank, rank, rank + 1])
    grid = ops.narrow(matrix, -1, rank, 1)
    for axis, extent in enumerate(space):
        pixel = along(ops.cast(ops.positions([extent], 0), matrix.dtype), 1 + axis, matrix.rank)
        unit = 2 * pixel / sizes.maximum(extent - 1, 1) if align_corners else (2 * pixel + 1) / extent
        grid = grid + ops.narrow(matrix, -1, rank - 1 - axis, 1) * (unit - 1)
    return ops.cast(ops.reshape(grid, grid.shape[:-1]), theta.dtype)


@operator("DeformConv")
def deform_conv(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    batch, channels, *space = x.shape
    filters, _, *kernel = w.shape
    windows = place_windows(tuple(space), kernel, "NOTSET", pads, strides, dilations)
    rank, out, taps = len(space), windows.space, sizes.product(kernel)
    # Sampled as [batch, offset groups, their channels, taps, *out].
    x = ops.reshape(x, [batch, offset_group, channels // offset_group, *space])
    offsets = ops.reshape(_precise(offsets), [batch, offset_group, 1, taps, rank, *out])
    spread = (1, 1, 1, taps, *out)
    _, _, _, tap, *pixel = indexing.axes(spread)
    positions = []
    for axis, within in enumerate(indexing.unflatten(tap, tuple(kernel))):
        start = pixel[axis] * windows.strides[axis] - windows.before[axis]
        regular = ops.iota(spread, start + within * windows.dilations[axis])
        shift = ops.reshape(ops.narrow(offsets, 4, axis, 1), [batch, offset_group, 1, taps, *out])
        positions.append(shift + ops.cast(regular, shift.dtype))
    leading = [ops.positions([*x.shape[:3], taps, *out], axis) for axis in range(3)]
    sampled = _interpolated(x, leading, positions, "linear", "zeros")
    if mask is not None:
        sampled = sampled * ops.reshape(mask, positions[0].shape)
    depth = channels // group * taps
    columns = ops.reshape(sampled, [batch, group, depth, sizes.product(out)])
    y = ops.reshape(ops.matmul(ops.reshape(w, [group, filters // group, depth]), columns), [batch, filters, *out])
    return y if bias is None else y + along(bias, 1, y.rank)
