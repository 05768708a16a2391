"""Convolutions whose channels don't fill 16-byte loads, such as an image model's first. They read a padded copy."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from tensorkiln.compiler.graph import indexing, ops
from tensorkiln.compiler.graph.primitives import Conv, Input
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.passes.patterns import VECTOR
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Shape, Size

_MOST_COLUMNS = 256  # of a product that gives several pixels in a row


class Aligned(NamedTuple):
    """A conv with the same results in the same order, if its channels are last."""

    x: Tensor
    weights: Tensor
    op: Conv
    space: Shape


def aligned(x: Tensor, weights: Tensor, op: Conv, space: Shape) -> Aligned:
    channels = sizes.highest(x.shape[1])
    # A copy pays where loads would be narrow, or where there has to be one anyway.
    is_awkward = channels % VECTOR != 0 and (channels < VECTOR or channels % 2 == 1 or isinstance(x.op, Input))
    is_one_pixel = sizes.highest(sizes.product(x.shape[2:])) == 1  # as in squeeze-and-excite: less work than a launch
    if not is_awkward or is_one_pixel:
        return Aligned(x, weights, op, space)
    vector = 2 * VECTOR if x.dtype.itemsize == 1 else VECTOR
    if channels < VECTOR and set(op.dilations) == {1}:
        return _as_lines(x, weights, op, space, vector)
    reach = zip(space, op.strides, weights.shape[2:], op.dilations, x.shape[2:], op.pads, strict=True)
    after = [(n - 1) * stride + (taps - 1) * gap + 1 - extent - pad for n, stride, taps, gap, extent, pad in reach]
    more, unpadded = -channels % vector, (0,) * len(space)
    x = ops.pad(x, (0, 0, *op.pads), (0, more, *after), op.fill)
    return Aligned(x, ops.pad(weights, (0, 0, *unpadded), (0, more, *unpadded)), replace(op, pads=unpadded), space)


def _as_lines(x: Tensor, weights: Tensor, op: Conv, space: Shape, vector: int) -> Aligned:
    """Each line of the image, with all its channels, becomes a run of numbers in an image of one channel.

    Lines within one stride of each other are interleaved. A window covers as many neighbouring results as let each one
    start on a whole vector, so loads are wide and little of what they bring is padding. Its weights are 0 for what
    a result should not see, so NaN there spreads to it.
    """
    (filters, channels, *taps, last_taps), (*strides, stride) = map(sizes.highest, weights.shape), op.strides
    blocks = [step if step <= count else 1 for step, count in zip(strides, taps, strict=True)]
    used = channels * math.prod(blocks)
    pixels = vector // math.gcd(vector, stride * used)
    if space[-1] % pixels != 0 or pixels * filters > _MOST_COLUMNS or last_taps <= stride:
        pixels = 1
    pitch = _round_up(used, vector // math.gcd(vector, stride * pixels))  # from one pixel to the next

    def index(at: list[Size], pads: Shape) -> list[Size]:
        *within, channel = indexing.unflatten(at[-1] % pitch, (*blocks, channels))
        lines = (line * block + offset for line, block, offset in zip(at, blocks, within, strict=False))
        return [channel, *(place - pad for place, pad in zip((*lines, at[-1] // pitch), pads, strict=True))]

    def bounds(*at: Size) -> list[tuple[Size, Size]]:
        return [(at[-1] % pitch, used)]

    new_taps = [math.ceil(count / block) for count, block in zip(taps, blocks, strict=True)]
    new_taps.append(_round_up(((pixels - 1) * stride + last_taps) * pitch, 2 * vector))
    new_strides = (*(step // block for step, block in zip(strides, blocks, strict=True)), pixels * stride * pitch)
    space, unpadded = (*space[:-1], space[-1] // pixels), (0,) * len(space)
    extents = ((length - 1) * step + count for length, step, count in zip(space, new_strides, new_taps, strict=True))
    lines = ops.view(x, (x.shape[0], 1, *extents), lambda n, _, *at: [n, *index([*at], op.pads)], op.fill, bounds)
    shifted = ops.view(
        weights,
        (pixels * filters, 1, *new_taps),
        lambda k, _, *at: [k % filters, *index([*at], (*unpadded[1:], k // filters * stride))],
        0,
        bounds,
    )
    return Aligned(lines, shifted, replace(op, strides=new_strides, pads=unpadded), space)


def _round_up(count: int, unit: int) -> int:
    return math.ceil(count / unit) * unit
