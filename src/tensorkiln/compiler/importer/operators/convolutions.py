"""Convolutions, forward and transposed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import chain

from tensorkiln.compiler.graph import dtypes, ops
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.importer.arguments import (
    along,
    choice,
    require_at_least,
)
from tensorkiln.compiler.importer.registry import operator
from tensorkiln.compiler.importer.windows import AUTO_PADS, Ints, Windows, per_axis, place_windows, split_padding
from tensorkiln.errors import ModelError
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Shape, Size


@operator("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    _check_weights(x, w, kernel_shape)
    y = _convolve(x, w, place_windows(x.shape[2:], w.shape[2:], auto_pad, pads, strides, dilations), group)
    return y if bias is None else y + along(bias, 1, y.rank)


def _check_weights(x: Tensor, w: Tensor, kernel_shape: Ints) -> None:
    if x.dtype != w.dtype or x.rank != w.rank or x.rank < 3:
        raise ModelError("the input and the weights must have one type, and one rank of 3 or more")
    for declared, real in zip(kernel_shape or (), w.shape[2:], strict=bool(kernel_shape)):
        ops.require_equal(declared, real, "kernel_shape and the weights' sizes")


def _convolve(x: Tensor, w: Tensor, windows: Windows, groups: int) -> Tensor:
    if dtypes.computed_as(x.dtype) == dtypes.FLOAT32 and ops.static(w.shape) is not None:
        return ops.conv(x, w, windows.space, windows.strides, windows.dilations, windows.before, groups)
    # Other types, and weights of open size, have no kernel of their own.
    batch, depth = x.shape[0], sizes.product(w.shape[1:])
    ops.require_equal(x.shape[1], w.shape[1] * groups, "the channels of the input and of the weights")
    patches = ops.transpose(windows.over(x, 0), [0, 1, *range(x.rank, 2 * x.rank - 2), *range(2, x.rank)])
    columns = ops.reshape(patches, (batch, groups, depth, sizes.product(windows.space)))
    y = ops.matmul(ops.reshape(w, (groups, w.shape[0] // groups, depth)), columns)
    return ops.reshape(y, (batch, w.shape[0], *windows.space))


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    _check_weights(x, w, kernel_shape)
    rank = x.rank - 2
    auto_pad = choice("auto_pad", auto_pad or "NOTSET", AUTO_PADS)
    strides, dilations = per_axis("strides", strides, rank, 1), per_axis("dilations", dilations, rank, 1)
    extra = per_axis("output_padding", output_padding, rank, 0)
    pads = per_axis("pads", pads if auto_pad == "NOTSET" else None, 2 * rank, 0)
    space, crops = [], []
    for axis, (extent, taps) in enumerate(zip(x.shape[2:], w.shape[2:], strict=True)):
        whole = (extent - 1) * strides[axis] + (taps - 1) * dilations[axis] + 1 + extra[axis]
        size: Size = whole - pads[axis] - pads[rank + axis]
        crop: Size = pads[axis]
        if output_shape or auto_pad.startswith("SAME"):
            size = output_shape[axis - rank] if output_shape else extent * strides[axis]
            crop, _ = split_padding(sizes.maximum(whole - size, 0), auto_pad)
        space.append(require_at_least(size, 1, f"the output's size on axis {axis + 2}"))
        crops.append(crop)
    return _sub_pixel_conv(x, w, bias, space, crops, strides, dilations, group)


def _sub_pixel_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    space: Sequence[Size],
    crops: Sequence[Size],
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    groups: int,
) -> Tensor:
    """Outputs at the same phase of the stride use the same taps, so each phase is an ordinary filter of its own."""
    rank, filters = len(space), w.shape[1]
    # Along an axis of stride 1 the convolution can dilate. Along others, the weights get zeros between their taps.
    kept = tuple(dilation if stride == 1 else 1 for stride, dilation in zip(strides, dilations, strict=True))
    phased = _phase_filters(w, strides, [a // b for a, b in zip(dilations, kept, strict=True)], groups)
    skipped = [crop // stride for crop, stride in zip(crops, strides, strict=True)]
    offsets = [crop % stride for crop, stride in zip(crops, strides, strict=True)]
    cells = tuple(sizes.ceil_div(offsets[axis] + space[axis], strides[axis]) for axis in range(rank))
    before = tuple((phased.shape[axis + 2] - 1) * kept[axis] - skipped[axis] for axis in range(rank))
    y = _convolve(x, phased, Windows(cells, phased.shape[2:], (1,) * rank, kept, before, before), groups)
    if bias is not None:
        repeated = ops.broadcast_to(ops.reshape(bias, (groups, 1, filters)), (groups, math.prod(strides), filters))
        y = y + along(repeated, 1, y.rank)
    y = ops.reshape(y, (x.shape[0], groups, *strides, filters, *cells))
    y = ops.transpose(y, [0, 1, 2 + rank, *chain.from_iterable((3 + rank + axis, 2 + axis) for axis in range(rank))])
    y = ops.reshape(y, (x.shape[0], groups * filters, *(a * b for a, b in zip(cells, strides, strict=True))))
    for axis in range(rank):
        y = ops.narrow(y, axis + 2, offsets[axis], space[axis])
    return y


def _phase_filters(w: Tensor, strides: Sequence[int], gaps: Sequence[int], groups: int) -> Tensor:
    """[groups * phases * filters, channels, *taps] from [groups * channels, filters, *all taps]."""
    rank, channels, filters = len(strides), w.shape[0] // groups, w.shape[1]
    taps = [sizes.ceil_div((w.shape[axis + 2] - 1) * gaps[axis] + 1, strides[axis]) for axis in range(rank)]

    def places(index: Sequence[Size]) -> list[Size]:
        """Among the taps with their gaps. A convolution meets them in reverse."""
        phase, tap = index[1 : 1 + rank], index[-rank:]
        return [phase[axis] + (taps[axis] - 1 - tap[axis]) * strides[axis] for axis in range(rank)]

    def source(*index: Size) -> Shape:
        own_taps = (place // gap for place, gap in zip(places(index), gaps, strict=True))
        return (index[0] * channels + index[2 + rank], index[1 + rank], *own_taps)

    def on_tap(*index: Size) -> list[tuple[Size, Size]]:
        return [(place % gap, 1) for place, gap in zip(places(index), gaps, strict=True)]

    ops.require_equal(w.shape[0], channels * groups, "the weights' channels and those of all groups")
    phased = ops.view(w, (groups, *strides, filters, channels, *taps), source, 0, on_tap)
    return ops.reshape(phased, (groups * math.prod(strides) * filters, channels, *taps))
