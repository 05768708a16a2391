"""Activations and other layers that work element by element."""

from __future__ import annotations

import functools
import math
from typing import Any

from tensorkiln.network.caffe.layer import Layer, along, axis_of, require, shape_of, translates
from tensorkiln.network.caffe.reading import layer_type
from tensorkiln.network.caffe.schema import enum_name
from tensorkiln.network.tensor import Tensor

_PLAIN = {"absval": "Abs", "bnll": "Softplus", "sigmoid": "Sigmoid", "tanh": "Tanh"}


@translates(*_PLAIN)
def plain(layer: Layer, x: Tensor) -> Tensor:
    return layer.net.op(_PLAIN[layer_type(layer.spec).lower()], x)


@translates("ReLU")
def relu(layer: Layer, x: Tensor) -> Tensor:
    slope = layer.spec.relu_param.negative_slope
    return layer.net.op("LeakyRelu", x, alpha=slope) if slope else layer.net.relu(x)


@translates("ReLU6")
def relu6(layer: Layer, x: Tensor) -> Tensor:
    return layer.net.op("Clip", x, 0, 6)


@translates("Clip")
def clip(layer: Layer, x: Tensor) -> Tensor:
    return layer.net.op("Clip", x, layer.spec.clip_param.min, layer.spec.clip_param.max)


@translates("PReLU")
def prelu(layer: Layer, x: Tensor) -> Tensor:
    slopes = layer.weight(1 if layer.spec.prelu_param.channel_shared else shape_of(x)[axis_of(x, 1)])
    return layer.net.op("PRelu", x, along(slopes, x, 1))


@translates("ELU")
def elu(layer: Layer, x: Tensor) -> Tensor:
    return layer.net.op("Elu", x, alpha=layer.spec.elu_param.alpha)


@translates("Swish")
def swish(layer: Layer, x: Tensor) -> Tensor:
    return x * layer.net.sigmoid(scaled(x, layer.spec.swish_param.beta))


@translates("Threshold")
def threshold(layer: Layer, x: Tensor) -> Tensor:
    return layer.net.cast(layer.net.op("Greater", x, layer.spec.threshold_param.threshold), "float32")


@translates("Power")
def power(layer: Layer, x: Tensor) -> Tensor:
    param = layer.spec.power_param
    return _affine(x, param) if param.power == 1 else _affine(x, param) ** param.power


@translates("Exp")
def exp(layer: Layer, x: Tensor) -> Tensor:
    param = layer.spec.exp_param
    return layer.net.op("Exp", scaled(_affine(x, param), _log_of_base(param)))


@translates("Log")
def log(layer: Layer, x: Tensor) -> Tensor:
    param = layer.spec.log_param
    return scaled(layer.net.op("Log", _affine(x, param)), 1 / _log_of_base(param))


@translates("Eltwise")
def eltwise(layer: Layer, first: Tensor, *others: Tensor) -> Tensor:
    param, terms = layer.spec.eltwise_param, [first, *others]
    operator = {"SUM": "Add", "PROD": "Mul", "MAX": "Max"}[enum_name(param, "operation")]
    if param.coeff and operator == "Add":
        require(len(param.coeff) == len(terms), f"it has {len(param.coeff)} coefficients for {len(terms)} bottoms.")
        terms = list(map(scaled, terms, param.coeff))
    return functools.reduce(lambda left, right: layer.net.op(operator, left, right), terms)


@translates("Scale")
def scale(layer: Layer, x: Tensor, factor: Tensor | None = None) -> Tensor:
    param = layer.spec.scale_param
    result = x * _broadcast_operand(layer, param, x, factor)
    if not param.bias_term:
        return result
    axis, shape = _span(param, x, factor)
    return result + along(layer.weight(*shape), x, axis)


@translates("Bias")
def bias(layer: Layer, x: Tensor, shift: Tensor | None = None) -> Tensor:
    return x + _broadcast_operand(layer, layer.spec.bias_param, x, shift)


def scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def _affine(x: Tensor, param: Any) -> Tensor:
    return scaled(x, param.scale) + param.shift if param.shift else scaled(x, param.scale)


def _log_of_base(param: Any) -> float:
    require(param.base == -1 or (param.base > 0 and param.base != 1), f"its base can't be {param.base}.")
    return 1.0 if param.base == -1 else math.log(param.base)


def _span(param: Any, x: Tensor, operand: Tensor | None) -> tuple[int, tuple[int, ...]]:
    """The first axis of `x` that a Scale's or Bias's operand runs along, and the sizes that it covers."""
    count = param.num_axes if operand is None else len(shape_of(operand))
    axis = axis_of(x, param.axis) if count else 0
    return axis, shape_of(x)[axis:] if count == -1 else shape_of(x)[axis : axis + count]


def _broadcast_operand(layer: Layer, param: Any, x: Tensor, operand: Tensor | None) -> Any:
    axis, shape = _span(param, x, operand)
    if operand is None:
        return along(layer.weight(*shape), x, axis)
    require(operand.shape == shape, f"its second bottom needs shape {shape}, but has {operand.shape}.")
    new_axes = list(range(len(shape), len(shape_of(x)) - axis))
    return layer.net.op("Unsqueeze", operand, axes=new_axes) if new_axes else operand
