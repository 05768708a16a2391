"""Activation functions."""

from __future__ import annotations

import math

from tensorkiln.compiler.graph import dtypes, ops
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.importer.arguments import (
    along,
    choice,
    full,
    number,
)
from tensorkiln.compiler.importer.registry import Site, operator
from tensorkiln.errors import ModelError


@operator("Relu")
def relu(x: Tensor) -> Tensor:
    return ops.apply("max", x, 0)


@operator("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    for function, limit in (("max", min), ("min", max)):
        if limit is not None:
            x = ops.apply(function, x, ops.reshape(limit, ()) if isinstance(limit, Tensor) else limit)
    return x


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return ops.apply("where", x < 0, x * alpha, x)


@operator("PRelu")
def parametric_relu(x: Tensor, slope: Tensor, *, node: Site) -> Tensor:
    if node.opset < 7 and slope.rank == 1 and x.rank > 1:  # one for each channel
        slope = along(slope, 1, x.rank)
    return ops.apply("where", x < 0, x * slope, x)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.apply("where", x > alpha, x, 0)


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.apply("where", x < 0, ops.apply("expm1", x) * alpha, x)


@operator("Selu")
def selu(x: Tensor, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Tensor:
    return elu(x, alpha=alpha) * gamma


@operator("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.apply("where", x < 0, ops.apply("expm1", x / alpha) * alpha, x)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return clip(x * alpha + beta, 0, 1)


@operator("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@operator("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * ops.apply("sigmoid", x if alpha == 1 else x * alpha)


@operator("Softplus")
def softplus(x: Tensor) -> Tensor:
    return relu(x) + ops.apply("log1p", ops.apply("exp", -ops.apply("abs", x)))


@operator("Softsign")
def softsign(x: Tensor) -> Tensor:
    return x / (ops.apply("abs", x) + 1)


@operator("Mish")
def mish(x: Tensor) -> Tensor:
    return x * ops.apply("tanh", softplus(x))


@operator("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if choice("approximate", approximate, ("none", "tanh")) == "tanh":
        curve = ops.apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi))
    else:
        curve = ops.apply("erf", x * math.sqrt(0.5))
    return x * 0.5 * (curve + 1)


@operator("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    real = x if dtypes.is_float(x.dtype) else ops.cast(x, dtypes.FLOAT64)
    above = ops.apply("where", real > lambd, real - bias, 0)
    return ops.cast(ops.apply("where", real < -lambd, real + bias, above), x.dtype)


@operator("Dropout")
def dropout(
    x: Tensor, ratio: Tensor | float | None = None, training_mode: Tensor | None = None, *, seed: int = 0, node: Site
) -> tuple[Tensor, Tensor]:
    is_training = training_mode is not None and number(training_mode, "training_mode")
    if is_training and (ratio is None or number(ratio, "the ratio") != 0):
        raise ModelError("training_mode is not supported: export the model for inference")
    return x, full(x.shape, 1, dtypes.BOOL if node.opset >= 10 else x.dtype)
