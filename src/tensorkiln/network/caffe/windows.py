"""Convolutions, inner products and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tensorkiln.network.caffe.layer import Layer, axis_of, require, shape_of, translates
from tensorkiln.network.caffe.reading import layer_type
from tensorkiln.network.caffe.schema import enum_name
from tensorkiln.network.tensor import Tensor


@translates("Convolution", "Deconvolution", "ConvolutionDepthwise", "DepthwiseConvolution")
def convolution(layer: Layer, *bottoms: Tensor) -> list[Tensor]:
    param, kind = layer.spec.convolution_param, layer_type(layer.spec).lower()
    require(bottoms, "it has no bottom.")
    axes = _spatial_axes(bottoms[0])
    channels, filters = shape_of(bottoms[0])[1], param.num_output
    groups = channels if "depthwise" in kind else param.group
    require(
        groups and filters and channels % groups == filters % groups == 0,
        f"{channels} input and {filters} output channels can't form {groups} groups.",
    )
    kernel, stride, padding = _window(param, axes)
    is_transposed = kind == "deconvolution"
    channel_axes = (channels, filters // groups) if is_transposed else (filters, channels // groups)
    weight = layer.weight(*channel_axes, *kernel)
    bias = layer.weight(filters) if param.bias_term else None
    dilation = _per_axis("dilation", param.dilation or [1], axes)
    return [
        layer.net.conv(
            x, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups, transposed=is_transposed
        )
        for x in bottoms
    ]


@translates("InnerProduct")
def inner_product(layer: Layer, x: Tensor) -> Tensor:
    param = layer.spec.inner_product_param
    axis = axis_of(x, param.axis)
    features = math.prod(shape_of(x)[axis:])
    weight = layer.weight(features, param.num_output).T if param.transpose else layer.weight(param.num_output, features)
    bias = layer.weight(param.num_output) if param.bias_term else None
    rows = x if axis == len(shape_of(x)) - 1 else layer.net.reshape(x, [0] * axis + [-1])
    return layer.net.linear(rows, weight, bias)


@translates("Pooling")
def pooling(layer: Layer, x: Tensor) -> Tensor:
    param = layer.spec.pooling_param
    is_max = enum_name(param, "pool") == "MAX"
    axes = _spatial_axes(x)
    if param.global_pooling:
        return layer.net.op("GlobalMaxPool" if is_max else "GlobalAveragePool", x)
    kernel, stride, padding = _window(param, axes)
    return layer.net.op(
        "MaxPool" if is_max else "AveragePool",
        x,
        kernel_shape=kernel,
        strides=stride,
        pads=padding * 2,
        ceil_mode=int(param.ceil_mode and enum_name(param, "round_mode") == "CEIL"),
        count_include_pad=None if is_max else 1,
    )


def _spatial_axes(x: Tensor) -> int:
    require(len(shape_of(x)) > 2, f"it needs an input with spatial axes, but got shape {x.shape}.")
    return len(shape_of(x)) - 2


def _window(param: Any, axes: int) -> tuple[list[int], list[int], list[int]]:
    """Kernel, stride and padding, each given for all axes, for each, or as `_h` and `_w`."""

    def read(field: str, prefix: str, default: int) -> list[int]:
        given = getattr(param, field)
        sizes = [given] if isinstance(given, int) else list(given) or [default]
        if param.HasField(f"{prefix}_h") or param.HasField(f"{prefix}_w"):
            require(sizes == [default], f"it gives both {field} and {prefix}_h or {prefix}_w.")
            sizes = [getattr(param, f"{prefix}_h"), getattr(param, f"{prefix}_w")]
        return _per_axis(field, sizes, axes)

    kernel, stride = read("kernel_size", "kernel", 0), read("stride", "stride", 1)
    require(all(kernel + stride), f"its kernel size {kernel} and stride {stride} must be above 0.")
    return kernel, stride, read("pad", "pad", 0)


def _per_axis(field: str, sizes: Sequence[int], axes: int) -> list[int]:
    require(len(sizes) in (1, axes), f"it gives {len(sizes)} values of {field} for {axes} axes.")
    return list(sizes) * (axes // len(sizes))
