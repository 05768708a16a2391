"""Norms, softmax and reductions."""

from __future__ import annotations

import numpy as np

from tensorkiln.network.caffe.layer import Layer, along, axis_of, require, shape_of, translates
from tensorkiln.network.caffe.pointwise import scaled
from tensorkiln.network.caffe.schema import enum_name
from tensorkiln.network.tensor import Tensor

_REDUCTIONS = {"SUM": "ReduceSum", "ASUM": "ReduceL1", "SUMSQ": "ReduceSumSquare", "MEAN": "ReduceMean"}


@translates("BatchNorm")
def batch_norm(layer: Layer, x: Tensor) -> Tensor:
    net, param = layer.net, layer.spec.batch_norm_param
    channels = shape_of(x)[axis_of(x, 1)]
    mean, variance, count = layer.weight(channels), layer.weight(channels), layer.weight()
    if not param.use_global_stats:
        centred, variances = _centre(layer, x, [0, *_axes_from(x, 2)])
        return centred / net.op("Sqrt", variances + param.eps)
    # Caffe stores running sums, and the count to divide them by.
    factor = 1 / count if count else 0
    ones, zeros = np.ones_like(mean), np.zeros_like(mean)
    return net.batch_norm(x, ones, zeros, mean * factor, variance * factor, epsilon=param.eps)


@translates("MVN")
def mean_variance_norm(layer: Layer, x: Tensor) -> Tensor:
    param = layer.spec.mvn_param
    centred, variance = _centre(layer, x, _axes_from(x, axis_of(x, 1 if param.across_channels else 2)))
    return centred / (layer.net.op("Sqrt", variance) + param.eps) if param.normalize_variance else centred


@translates("LRN")
def local_response_norm(layer: Layer, x: Tensor) -> Tensor:
    param = layer.spec.lrn_param
    require(param.local_size % 2, f"its local_size must be odd, but is {param.local_size}.")
    if enum_name(param, "norm_region") == "ACROSS_CHANNELS":
        return layer.net.op("LRN", x, size=param.local_size, alpha=param.alpha, beta=param.beta, bias=param.k)
    mean_square = layer.net.average_pool(x * x, param.local_size, stride=1, padding=param.local_size // 2)
    return x * (mean_square * param.alpha + 1) ** -param.beta


@translates("Normalize")
def normalize(layer: Layer, x: Tensor) -> Tensor:
    param = layer.spec.norm_param
    scale = layer.weight(1 if param.channel_shared else shape_of(x)[axis_of(x, 1)])
    squares = layer.net.op("ReduceSumSquare", x, axes=_axes_from(x, 1) if param.across_spatial else [1])
    return x / layer.net.op("Sqrt", squares + param.eps) * along(scale, x, 1)


@translates("Softmax")
def softmax(layer: Layer, x: Tensor) -> Tensor:
    return layer.net.softmax(x, axis_of(x, layer.spec.softmax_param.axis))


@translates("Reduction")
def reduction(layer: Layer, x: Tensor) -> Tensor:
    param = layer.spec.reduction_param
    axes = _axes_from(x, axis_of(x, param.axis))
    return scaled(layer.net.op(_REDUCTIONS[enum_name(param, "operation")], x, axes=axes, keepdims=0), param.coeff)


@translates("ArgMax")
def argmax(layer: Layer, x: Tensor) -> Tensor:
    net, param = layer.net, layer.spec.argmax_param
    if param.HasField("axis"):
        values, indices = net.op("TopK", x, [param.top_k], axis=axis_of(x, param.axis), outputs=2)
        return values if param.out_max_val else net.cast(indices, "float32")
    values, indices = net.op("TopK", net.reshape(x, [0, 1, -1]), [param.top_k], outputs=2)
    rows = net.cast(indices, "float32")
    rows = net.concat([rows, values], 1) if param.out_max_val else rows
    return net.reshape(rows, [0, 0, 0] + [1] * (len(shape_of(x)) - 3))


def _axes_from(x: Tensor, first: int) -> list[int]:
    return list(range(first, len(shape_of(x))))


def _centre(layer: Layer, x: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    """`x` less its mean over `axes`, and its variance."""
    centred = x - layer.net.op("ReduceMean", x, axes=axes)
    return centred, layer.net.op("ReduceMean", centred * centred, axes=axes)
