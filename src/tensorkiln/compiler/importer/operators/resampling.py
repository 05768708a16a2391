"""Sample a tensor along one axis, at the places that a resize asks for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln.compiler.graph import dtypes, ops
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.importer.arguments import (
    replaced,
)
from tensorkiln.compiler.importer.operators.activations import clip
from tensorkiln.compiler.importer.operators.gathers import take
from tensorkiln.compiler.importer.operators.shapes import without_axes
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Size

COORDINATE_MODES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
NEAREST_MODES = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


@dataclass(frozen=True)
class Axis:
    """How one axis is resized. Its tensors are FP32 scalars."""

    axis: int
    extent: Size  # before
    length: Size  # after
    scale: Tensor
    region: tuple[Tensor, Tensor] | None
    mode: str

    @property
    def is_identity(self) -> bool:
        is_whole = self.region is None or [ops.uniform_value(end) for end in self.region] == [0, 1]
        return self.extent == self.length and is_whole and ops.uniform_value(self.scale) == 1

    def coordinates(self, count: Size | None = None) -> Tensor:
        """Where in the input each output lies, or each of the first `count`."""
        at = ops.cast(ops.positions([self.length if count is None else count], 0), dtypes.FLOAT32)
        is_single = ops.apply("equal", ops.scalar(self.length), 1)
        last, gaps = self.extent - 1, sizes.maximum(self.length - 1, 1)
        if self.region is not None:
            start, end = self.region
            spread = start * last + at * (end - start) * last / gaps
            return ops.apply("where", is_single, (start + end) * 0.5 * last, spread)
        if self.mode == "align_corners":
            return at * last / gaps
        if self.mode in ("asymmetric", "tf_half_pixel_for_nn"):
            return (at if self.mode == "asymmetric" else at + 0.5) / self.scale
        if self.mode == "half_pixel_symmetric":
            offset = (1 - self.length / (self.scale * self.extent)) * self.extent * 0.5
            # In doubles, as in ONNX Runtime, so that ties between two nearest pixels fall the same way.
            offset, at, scale = (ops.cast(x, dtypes.FLOAT64) for x in (offset, at, self.scale))
            return ops.cast(offset + (at + 0.5) / scale - 0.5, dtypes.FLOAT32)
        centres = (at + 0.5) / self.scale - 0.5
        if self.mode == "pytorch_half_pixel" and sizes.lowest(self.length) <= 1:
            return ops.apply("where", is_single, 0, centres)
        return centres

    def is_inside(self) -> Tensor:
        return (self.coordinates() >= 0) & (self.coordinates() <= self.extent - 1)

    def clamped(self, places: Tensor) -> Tensor:
        return clip(ops.cast(places, dtypes.INT64), 0, ops.scalar(self.extent - 1))


def nearest(x: Tensor, change: Axis, mode: str) -> Tensor:
    axis, scale = change.axis, ops.uniform_value(change.scale)
    is_periodic = change.mode in ("half_pixel", "pytorch_half_pixel", "asymmetric", "tf_half_pixel_for_nn")
    if is_periodic and scale and scale % 1 == 0 and change.length == change.extent * int(scale):
        first_period = _rounded(change.coordinates(int(scale)), change, mode)
        if first_period.value is not None and not first_period.value.any():
            shape = replaced(x.shape, axis, change.length)
            return ops.view(x, shape, lambda *index: replaced(index, axis, index[axis] // int(scale)))
    return take(x, change.clamped(_rounded(change.coordinates(), change, mode)), axis, clamp=True)


def _rounded(at: Tensor, change: Axis, mode: str) -> Tensor:
    if mode == "toward_input":  # before opset 11
        return ops.apply("where", change.scale < 1, ops.apply("ceil", at), ops.apply("floor", at))
    if mode.startswith("round"):
        return ops.apply("ceil", at - 0.5) if mode == "round_prefer_floor" else ops.apply("floor", at + 0.5)
    return ops.apply(mode, at)


@dataclass(frozen=True)
class Filter:
    mode: str  # "linear" or "cubic"
    cubic_coefficient: float
    antialias: bool
    exclude_outside: bool

    def weights(self, distance: Tensor) -> Tensor:
        if self.mode == "linear":
            return ops.apply("max", 1 - distance, 0)
        a = self.cubic_coefficient
        near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
        far = (((distance - 5) * distance + 8) * distance - 4) * a
        return ops.apply("where", distance <= 1, near, ops.apply("where", distance < 2, far, 0))

    def taps(self, change: Axis) -> tuple[Tensor, Tensor]:
        """The indices and the weights, as [outputs, taps]."""
        radius: Size = 1 if self.mode == "linear" else 2
        # Antialiasing widens the filter as much as the axis shrinks.
        shrink = ops.apply("min", change.scale, 1) if self.antialias else ops.constant(1, dtypes.FLOAT32)
        if (value := ops.uniform_value(shrink)) is not None:
            radius = math.ceil(sizes.highest(radius) / value)
        else:
            radius = sizes.maximum(radius * (change.extent + 1) // sizes.maximum(change.length - 1, 1) + 1, 2 * radius)
        at = ops.reshape(change.coordinates(), (change.length, 1))
        places = ops.apply("floor", at) + (ops.cast(ops.positions((1, 2 * radius), 1), dtypes.FLOAT32) - (radius - 1))
        weights = self.weights(ops.apply("abs", places - at) * shrink)
        if self.exclude_outside:
            weights = ops.apply("where", (places >= 0) & (places < change.extent), weights, 0)
        if self.exclude_outside or self.antialias:
            weights = weights / ops.reduce("add", weights, [1])
        return change.clamped(places), weights


def interpolate(x: Tensor, changes: Sequence[Axis], kind: Filter) -> Tensor:
    y = x if dtypes.is_float(x.dtype) else ops.cast(x, dtypes.FLOAT32 if x.dtype.itemsize < 4 else dtypes.FLOAT64)
    for change in changes:
        places, weights = kind.taps(change)
        weights = ops.reshape(weights, (*weights.shape, *[1] * (x.rank - change.axis - 1)))
        terms = take(y, places, change.axis, clamp=True) * ops.cast(weights, y.dtype, rounding=False)
        y = without_axes(ops.reduce("add", terms, [change.axis + 1], window=True), [change.axis + 1])
    return y if y.dtype == x.dtype else ops.cast(clip(ops.apply("round", y), *dtypes.limits(x.dtype)), x.dtype)
