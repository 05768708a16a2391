"""Resize and Upsample, one axis after another."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.compiler.graph import dtypes, ops
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.importer.arguments import (
    Listed,
    along,
    axes_of,
    choice,
    partly_known_values,
    require_at_least,
    size_list,
)
from tensorkiln.compiler.importer.operators.arithmetic import maximum, minimum
from tensorkiln.compiler.importer.operators.resampling import (
    COORDINATE_MODES,
    NEAREST_MODES,
    Axis,
    Filter,
    interpolate,
    nearest,
)
from tensorkiln.compiler.importer.registry import Site, operator
from tensorkiln.errors import ModelError
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Size


@operator("Upsample")
def upsample(x: Tensor, scales: Listed, *, mode: str = "nearest", node: Site) -> Tensor:
    scales = scales if isinstance(scales, Tensor) else ops.constant(scales, dtypes.FLOAT32)
    return resize(x, scales, mode="linear" if mode == "bilinear" else mode, node=node)


@operator("Resize")
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    target: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    node: Site,
) -> Tensor:
    choice("mode", mode, ("nearest", "linear", "cubic"))
    choice("nearest_mode", nearest_mode, NEAREST_MODES)
    coordinates = choice("coordinate_transformation_mode", coordinate_transformation_mode, COORDINATE_MODES)
    if node.opset < 11:
        roi, scales, coordinates, nearest_mode = None, roi, "asymmetric", "toward_input"
    places = axes_of(axes, x.rank)
    extents = [x.shape[axis] for axis in places]
    if target is not None and target.size != 0:
        lengths, factors = _to_target(extents, target, keep_aspect_ratio_policy)
    elif scales is not None and scales.size != 0:
        lengths, factors = _by_scales(extents, scales)
    else:
        raise ModelError("it needs scales or sizes")
    regions = _regions(roi, len(places)) if coordinates == "tf_crop_and_resize" else [None] * len(places)
    changes = [Axis(*each, coordinates) for each in zip(places, extents, lengths, factors, regions, strict=True)]
    changes = [change for change in changes if not change.is_identity]
    if mode == "nearest":
        y = x
        for change in changes:
            y = nearest(y, change, nearest_mode)
    else:
        y = interpolate(x, changes, Filter(mode, cubic_coeff_a, bool(antialias), bool(exclude_outside)))
    for change in changes:
        if change.region is not None:
            y = ops.apply("where", along(change.is_inside(), change.axis, y.rank), y, extrapolation_value)
    return y


def _scalars(x: Tensor) -> list[Tensor]:
    """The elements as FP32 tensors of rank 0, each a constant if it can be."""
    x = ops.cast(x, dtypes.FLOAT32)
    values = partly_known_values(x)
    return [
        ops.reshape(ops.narrow(x, 0, place, 1), ()) if value is None else ops.constant(value, dtypes.FLOAT32)
        for place, value in enumerate(values)
    ]


def _regions(roi: Tensor | None, count: int) -> Sequence[tuple[Tensor, Tensor] | None]:
    if roi is None or roi.size != 2 * count:
        raise ModelError(f"tf_crop_and_resize needs a roi of {2 * count} numbers")
    ends = _scalars(roi)
    return list(zip(ends[:count], ends[count:], strict=True))


def _floored(length: Tensor) -> Size:
    return size_list(ops.apply("floor", length), "the scales", least=0)[0]


def _by_scales(extents: Sequence[Size], scales: Tensor) -> tuple[list[Size], list[Tensor]]:
    factors, lengths = _scalars(scales), []
    if len(factors) != len(extents):
        raise ModelError(f"there are {len(factors)} scales for {len(extents)} axes")
    for extent, factor in zip(extents, factors, strict=True):
        value = ops.uniform_value(factor)
        if value is not None and not value > 0:
            raise ModelError(f"scales must be positive, but one is {value}")
        lengths.append(extent * int(value) if value and value % 1 == 0 else _floored(factor * extent))
    return lengths, factors


def _to_target(extents: Sequence[Size], target: Tensor, policy: str) -> tuple[list[Size], list[Tensor]]:
    lengths = [require_at_least(length, 0, "a size") for length in size_list(target, "the sizes", least=0)]
    if len(lengths) != len(extents):
        raise ModelError(f"there are {len(lengths)} sizes for {len(extents)} axes")
    factors = [_ratio(length, extent) for length, extent in zip(lengths, extents, strict=True)]
    if choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller")) == "stretch":
        return lengths, factors
    factor = (minimum if policy == "not_larger" else maximum)(*factors)
    return [_floored(factor * extent + 0.5) for extent in extents], [factor] * len(extents)


def _ratio(length: Size, extent: Size) -> Tensor:
    whole = sizes.typical(length) // max(sizes.typical(extent), 1)
    if length == extent * whole:
        return ops.constant(1 if length == extent else whole, dtypes.FLOAT32)
    return ops.scalar(length, dtypes.FLOAT32) / extent
