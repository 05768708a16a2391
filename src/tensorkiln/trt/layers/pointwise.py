"""Layers that work element by element."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

import tensorkiln as tk
from tensorkiln.trt.base import alias
from tensorkiln.trt.enums import ActivationType, ElementWiseOperation, LayerType, ScaleMode, UnaryOperation, choose
from tensorkiln.trt.layers.layer import ILayer
from tensorkiln.trt.values import DataType, Weights, nptype

if TYPE_CHECKING:
    from tensorkiln.trt.translation import Translation

# Other operators have TensorRT's name.
_OPERATORS = {"SUM": "Add", "PROD": "Mul", "RECIP": "Reciprocal", "ISINF": "IsInf", "ISNAN": "IsNaN"}


def _operator(name: str) -> str:
    return _OPERATORS.get(name) or name.title().replace("_", "")


class IActivationLayer(ILayer):
    _type = LayerType.ACTIVATION
    type = alias("function")

    def _emit(self, t: Translation, x: tk.Tensor) -> tk.Tensor:
        alpha, beta = (None if each is None else float(each) for each in (self.alpha, self.beta))
        outer, inner = (1.0 if each is None else each for each in (alpha, beta))
        match name := choose(ActivationType, self.function).name:
            case "LEAKY_RELU" | "ELU" | "THRESHOLDED_RELU":
                return t.op(_operator(name), x, alpha=alpha)
            case "SELU":
                return t.op("Selu", x, alpha=alpha, gamma=beta)
            case "HARD_SIGMOID":
                return t.op("HardSigmoid", x, alpha=alpha, beta=beta)
            case "CLIP":
                return t.op("Clip", x, min=alpha, max=beta)
            case "SOFTPLUS":
                return t.op("Softplus", x * inner) * outer
            case "SCALED_TANH":
                return t.op("Tanh", x * inner) * outer
            case "GELU_ERF" | "GELU_TANH":
                return t.op("Gelu", x, approximate="tanh" if name == "GELU_TANH" else "none")
        return t.op(_operator(name), x)


class IElementWiseLayer(ILayer):
    _type = LayerType.ELEMENTWISE

    def _emit(self, t: Translation, *inputs: tk.Tensor) -> tk.Tensor:
        a, b = t.alike(*inputs)
        if (name := choose(ElementWiseOperation, self.op).name) != "FLOOR_DIV":
            return t.op(_operator(name), a, b)
        is_integer = a.dtype is not None and a.dtype.kind in "iu"
        return (a - t.op("Mod", a, b)) / b if is_integer else t.op("Floor", a / b)


class IUnaryLayer(ILayer):
    _type = LayerType.UNARY

    def _emit(self, t: Translation, *inputs: tk.Tensor) -> tk.Tensor:
        return t.op(_operator(choose(UnaryOperation, self.op).name), *inputs)


class IParametricReLULayer(ILayer):
    _type = LayerType.PARAMETRIC_RELU

    def _emit(self, t: Translation, *inputs: tk.Tensor) -> tk.Tensor:
        return t.op("PRelu", *t.alike(*inputs))


class ISelectLayer(ILayer):
    _type = LayerType.SELECT

    def _emit(self, t: Translation, *inputs: tk.Tensor) -> tk.Tensor:
        return t.op("Where", inputs[0], *t.alike(*inputs[1:]))


class IScaleLayer(ILayer):
    """(x * scale + shift) ** power"""

    _type = LayerType.SCALE

    def _emit(self, t: Translation, x: tk.Tensor) -> tk.Tensor:
        sizes = t.shape(x)[t.axis(self.channel_axis) :]
        by_mode: dict[str, Any] = {"UNIFORM": (), "CHANNEL": (sizes[0], *[1] * len(sizes[1:])), "ELEMENTWISE": sizes}
        shape = [size if isinstance(size, int) else -1 for size in by_mode[choose(ScaleMode, self.mode).name]]
        for operator, given, neutral in (("Mul", self.scale, 1), ("Add", self.shift, 0), ("Pow", self.power, 1)):
            if np.any(Weights(given).numpy() != neutral):
                x = t.op(operator, x, t.weights(given, *shape, like=x))
        return x


class IIdentityLayer(ILayer):
    _type = LayerType.IDENTITY

    def _emit(self, t: Translation, *inputs: tk.Tensor) -> tk.Tensor:
        return inputs[0]


class ICastLayer(ILayer):
    _type = LayerType.CAST

    def _emit(self, t: Translation, *inputs: tk.Tensor) -> tk.Tensor:
        return t.cast(inputs[0], nptype(self.to_type))


class _ScalingLayer(ILayer):
    _most_inputs = 3

    def _convert(
        self, t: Translation, operator: str, narrow: Any, x: tk.Tensor, scale: tk.Tensor, zero: Any = None
    ) -> tk.Tensor:
        count = int(np.prod(t.shape(scale)))
        shape = np.array([count] if count > 1 else [], np.int64)
        if count > 1 and self.axis < 0:
            raise tk.ModelError("a scale for each channel needs the layer's `axis`.")
        if t.shape(scale) != tuple(shape):
            scale = t.op("Reshape", scale, shape)
        zero = np.zeros(shape, narrow) if zero is None else t.cast(t.op("Reshape", zero, shape), narrow)
        return t.op(operator, x, scale, zero, axis=t.axis(self.axis) if count > 1 else None)


class IQuantizeLayer(_ScalingLayer):
    _type = LayerType.QUANTIZE

    def _emit(self, t: Translation, *inputs: tk.Tensor) -> tk.Tensor:
        return self._convert(t, "QuantizeLinear", nptype(self._output_types.get(0, self.to_type)), *inputs)


class IDequantizeLayer(_ScalingLayer):
    _type = LayerType.DEQUANTIZE

    def _emit(self, t: Translation, *inputs: tk.Tensor) -> tk.Tensor:
        made = self._convert(t, "DequantizeLinear", inputs[0].dtype, *inputs)
        return t.cast(made, nptype(self.to_type or DataType.FLOAT))
