"""Where the sliding windows of a convolution or a pool lie."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln.compiler.graph import indexing, ops
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.importer.arguments import choice, require_at_least
from tensorkiln.errors import ModelError
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Shape, Size

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
Ints = Sequence[int] | None


@dataclass(frozen=True)
class Windows:
    """One entry per spatial axis in each field."""

    space: Shape  # how many windows there are
    taps: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape

    def over(self, x: Tensor, fill: float) -> Tensor:
        """[..., *space, *taps]"""
        return ops.windows(x, self.space, self.taps, self.strides, self.dilations, self.before, fill)

    def over_edges(self, x: Tensor, fill: float) -> Tensor:
        """For a maximum. Where it can, it repeats the edge in place of padding, which needs no masks."""
        pads = zip((*self.before, *self.after), self.taps * 2, strict=True)
        sees_input = (
            all(sizes.known_le(pad + 1, taps) for pad, taps in pads) and min(map(sizes.lowest, x.shape[2:])) > 0
        )
        if set(self.dilations) != {1} or not sees_input:
            return self.over(x, fill)

        def index(*at: Size) -> list[Size]:
            axes = zip(at[2 : x.rank], self.strides, at[x.rank :], self.before, x.shape[2:], strict=True)
            inside = (indexing.clamped(n * step + tap - pad, end) for n, step, tap, pad, end in axes)
            return [*at[:2], *inside]

        return ops.view(x, (*x.shape[:2], *self.space, *self.taps), index)


def per_axis(name: str, values: Ints, count: int, default: int) -> tuple[int, ...]:
    values = tuple(values or [default] * count)
    if len(values) != count or any(value < default for value in values):
        raise ModelError(f"{name} must be {count} numbers of at least {default}, but is {list(values)}")
    return values


def split_padding(total: Size, auto_pad: str) -> tuple[Size, Size]:
    return (total // 2, total - total // 2) if auto_pad == "SAME_UPPER" else (total - total // 2, total // 2)


def place_windows(
    extents: Shape, taps: Sequence[Size], auto_pad: str, pads: Ints, strides: Ints, dilations: Ints, ceil_mode: int = 0
) -> Windows:
    rank = len(extents)
    if len(taps) != rank or not rank or min(map(sizes.highest, taps)) < 1:
        raise ModelError(f"a kernel of {list(taps)} doesn't fit the {rank} axes after the batch and the channels")
    auto_pad = choice("auto_pad", auto_pad or "NOTSET", AUTO_PADS)
    strides, dilations = per_axis("strides", strides, rank, 1), per_axis("dilations", dilations, rank, 1)
    pads = per_axis("pads", pads if auto_pad == "NOTSET" else None, 2 * rank, 0)
    placed = []
    for axis, (extent, stride) in enumerate(zip(extents, strides, strict=True)):
        reach = (taps[axis] - 1) * dilations[axis] + 1
        before: Size = pads[axis]
        after: Size = pads[rank + axis]
        if auto_pad.startswith("SAME"):
            count = sizes.ceil_div(extent, stride)
            before, after = split_padding(sizes.maximum(reach - 1 - (extent - 1) % stride, 0), auto_pad)
        else:
            # With ceil_mode the last window may hang over, but must start before the padding at the end.
            last_start = sizes.minimum(after - reach + stride - 1, -1) if ceil_mode else after - reach
            count = (before + extent + last_start) // stride + 1
        placed.append((require_at_least(count, 1, f"the output's size on axis {axis + 2}"), before, after))
    space, befores, afters = zip(*placed, strict=True)
    return Windows(space, tuple(taps), strides, dilations, befores, afters)
