"""Layers that only move values."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tensorkiln.network.caffe.layer import Layer, axis_of, require, shape_of, translates, with_shape
from tensorkiln.network.tensor import Tensor

_END = 2**63 - 1


@translates("Dropout", "Split")
def copy(layer: Layer, x: Tensor) -> list[Tensor]:
    return [x] * len(layer.spec.top)


@translates("Silence")
def silence(layer: Layer, *bottoms: Tensor) -> list[Tensor]:
    return []


@translates("Concat")
def concat(layer: Layer, first: Tensor, *others: Tensor) -> Tensor:
    param = layer.spec.concat_param
    axis = param.concat_dim if param.HasField("concat_dim") else param.axis
    return layer.net.concat([first, *others], axis_of(first, axis))


@translates("Slice")
def slice_(layer: Layer, x: Tensor) -> Sequence[Tensor]:
    param, count = layer.spec.slice_param, len(layer.spec.top)
    axis = axis_of(x, param.slice_dim if param.HasField("slice_dim") else param.axis)
    if param.slice_point:
        spans = itertools.pairwise([0, *param.slice_point, _END])
        return [layer.net.op("Slice", x, starts=[start], ends=[end], axes=[axis]) for start, end in spans]
    require(count and shape_of(x)[axis] % count == 0, f"a size of {shape_of(x)[axis]} has no {count} equal parts.")
    return layer.net.op("Split", x, axis=axis, num_outputs=count, outputs=count)


@translates("Crop")
def crop(layer: Layer, x: Tensor, reference: Tensor) -> Tensor:
    param = layer.spec.crop_param
    first, rank = axis_of(x, param.axis), len(shape_of(x))
    offsets = list(param.offset) if len(param.offset) > 1 else list(param.offset or [0]) * (rank - first)
    sizes = shape_of(reference)[first:]
    require(
        len(offsets) == len(sizes) == rank - first
        and all(
            offset + size <= whole for offset, size, whole in zip(offsets, sizes, shape_of(x)[first:], strict=True)
        ),
        f"it can't cut {reference.shape} out of {x.shape} at {offsets}.",
    )
    ends = layer.net.op("Shape", reference, start=first) + offsets
    cropped = layer.net.op("Slice", x, starts=offsets, ends=ends, axes=list(range(first, rank)))
    return with_shape(cropped, shape_of(x)[:first] + sizes)


@translates("Permute")
def permute(layer: Layer, x: Tensor) -> Tensor:
    order = list(layer.spec.permute_param.order)
    return layer.net.transpose(x, order + [axis for axis in range(len(shape_of(x))) if axis not in order])


@translates("Tile")
def tile(layer: Layer, x: Tensor) -> Tensor:
    param = layer.spec.tile_param
    repeats = [1] * len(shape_of(x))
    repeats[axis_of(x, param.axis)] = param.tiles
    return layer.net.op("Tile", x, repeats)


@translates("Flatten")
def flatten(layer: Layer, x: Tensor) -> Tensor:
    param = layer.spec.flatten_param
    return _replace_axes(layer, x, axis_of(x, param.axis), axis_of(x, param.end_axis) + 1, [-1])


@translates("Reshape")
def reshape(layer: Layer, x: Tensor) -> Tensor:
    param, rank = layer.spec.reshape_param, len(shape_of(x))
    start = param.axis if param.axis >= 0 else rank + 1 + param.axis
    return _replace_axes(layer, x, start, rank if param.num_axes == -1 else start + param.num_axes, param.shape.dim)


def _replace_axes(layer: Layer, x: Tensor, start: int, end: int, sizes: Sequence[int]) -> Tensor:
    net, shape = layer.net, shape_of(x)
    require(0 <= start <= end <= len(shape), f"axes {start} to {end} are out of range for shape {shape}.")
    head = [0] * start + list(sizes)
    at_declared_size = net.reshape(x, head + list(shape[end:]))
    if end == len(shape):
        return at_declared_size
    target = net.concat([head, net.op("Shape", x, start=end)], 0)
    return with_shape(net.op("Reshape", x, target), shape_of(at_declared_size))
