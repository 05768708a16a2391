"""The usual layers, as shorthands for ONNX operators. Weights have PyTorch's layout."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from tensorkiln.errors import ModelError
from tensorkiln.network.builder import Builder
from tensorkiln.network.tensor import Operand, Tensor

# One number for all spatial axes, or one for each.
PerAxis = int | Sequence[int]


class Layers(Builder):
    def conv(
        self,
        x: Tensor,
        weight: np.ndarray,
        bias: np.ndarray | None = None,
        *,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        transposed: bool = False,
        name: str | None = None,
    ) -> Tensor:
        """`weight` is (out, in / groups, *kernel), or (in, out / groups, *kernel) if transposed."""
        if weight.ndim < 3:
            raise ModelError(f"A convolution's weight has two channel axes and a kernel, but got {weight.shape}.")
        channels = (weight.shape[1] * groups, weight.shape[0])
        _check_features(x, 1, weight, bias, *(channels[::-1] if transposed else channels))
        axes = weight.ndim - 2
        return self.op(
            "ConvTranspose" if transposed else "Conv",
            *((x, weight) if bias is None else (x, weight, bias)),
            **_window(axes, weight.shape[2:], stride, padding),
            dilations=_per_axis(dilation, axes),
            group=groups,
            name=name,
        )

    def linear(
        self, x: Tensor, weight: np.ndarray, bias: np.ndarray | None = None, *, name: str | None = None
    ) -> Tensor:
        """x @ weight.T + bias, over the last axis."""
        _check_features(x, -1, weight, bias, weight.shape[-1], weight.shape[0])
        if bias is None:
            return self.op("MatMul", x, weight.T, name=name)
        if x.shape is not None and len(x.shape) == 2:
            return self.op("Gemm", x, weight, bias, transB=1, name=name)
        return self.op("Add", x @ weight.T, bias, name=name)

    def batch_norm(
        self,
        x: Tensor,
        scale: np.ndarray,
        bias: np.ndarray,
        mean: np.ndarray,
        variance: np.ndarray,
        *,
        epsilon: float = 1e-5,
        name: str | None = None,
    ) -> Tensor:
        for statistic in (bias, mean, variance):
            _check_features(x, 1, scale, statistic, scale.size, scale.size)
        return self.op("BatchNormalization", x, scale, bias, mean, variance, epsilon=epsilon, name=name)

    def layer_norm(
        self, x: Tensor, scale: np.ndarray, bias: np.ndarray, *, epsilon: float = 1e-5, name: str | None = None
    ) -> Tensor:
        """Over as many last axes as `scale` has."""
        return self.op("LayerNormalization", x, scale, bias, axis=-scale.ndim, epsilon=epsilon, name=name)

    def max_pool(
        self, x: Tensor, size: PerAxis, *, stride: PerAxis | None = None, padding: PerAxis = 0, name: str | None = None
    ) -> Tensor:
        """The stride defaults to the size."""
        return self.op("MaxPool", x, **_window(rank(x) - 2, size, stride or size, padding), name=name)

    def average_pool(
        self, x: Tensor, size: PerAxis, *, stride: PerAxis | None = None, padding: PerAxis = 0, name: str | None = None
    ) -> Tensor:
        """The stride defaults to the size. Padding counts as zeros."""
        window = _window(rank(x) - 2, size, stride or size, padding)
        return self.op("AveragePool", x, **window, count_include_pad=1, name=name)

    def global_average_pool(self, x: Tensor, *, name: str | None = None) -> Tensor:
        return self.op("GlobalAveragePool", x, name=name)

    def relu(self, x: Tensor, *, name: str | None = None) -> Tensor:
        return self.op("Relu", x, name=name)

    def sigmoid(self, x: Tensor, *, name: str | None = None) -> Tensor:
        return self.op("Sigmoid", x, name=name)

    def tanh(self, x: Tensor, *, name: str | None = None) -> Tensor:
        return self.op("Tanh", x, name=name)

    def gelu(self, x: Tensor, *, name: str | None = None) -> Tensor:
        return self.op("Gelu", x, name=name)

    def softmax(self, x: Tensor, axis: int = -1, *, name: str | None = None) -> Tensor:
        if self.opset >= 13:
            return self.op("Softmax", x, axis=axis, name=name)
        # Until opset 13, Softmax ran over `axis` and all that follow it.
        swapped = list(range(rank(x)))
        swapped[axis], swapped[-1] = swapped[-1], swapped[axis]
        return self.transpose(self.op("Softmax", self.transpose(x, swapped), axis=rank(x) - 1), swapped, name=name)

    def concat(self, parts: Sequence[Operand], axis: int, *, name: str | None = None) -> Tensor:
        return self.op("Concat", *parts, axis=axis, name=name)

    def reshape(self, x: Tensor, shape: Sequence[int], *, name: str | None = None) -> Tensor:
        """A size of 0 keeps that of `x`, and one of -1 takes what is left."""
        return self.op("Reshape", x, shape, name=name)

    def flatten(self, x: Tensor, axis: int = 1, *, name: str | None = None) -> Tensor:
        """A matrix, with the axes before `axis` as its rows."""
        return self.op("Flatten", x, axis=axis, name=name)

    def transpose(self, x: Tensor, axes: Sequence[int], *, name: str | None = None) -> Tensor:
        return self.op("Transpose", x, perm=axes, name=name)

    def cast(self, x: Tensor, dtype: DTypeLike, *, name: str | None = None) -> Tensor:
        return self.op("Cast", x, to=np.dtype(dtype), name=name)


def rank(x: Tensor) -> int:
    if x.shape is None:
        raise ModelError(f"This layer needs the rank of '{x.name}', which is unknown. Use `op` for it.")
    return len(x.shape)


def _per_axis(value: PerAxis, axes: int) -> list[int]:
    return [int(each) for each in value] if isinstance(value, Iterable) else [int(value)] * axes


def _window(axes: int, size: PerAxis, stride: PerAxis, padding: PerAxis) -> dict:
    """`padding` may also be all the starts followed by all the ends."""
    pads = _per_axis(padding, axes)
    return {
        "kernel_shape": _per_axis(size, axes),
        "strides": _per_axis(stride, axes),
        "pads": pads * 2 if len(pads) == axes else pads,
    }


def _check_features(x: Tensor, axis: int, weight: np.ndarray, bias: np.ndarray | None, takes: int, gives: int) -> None:
    found = x.shape[axis] if x.shape and len(x.shape) > axis else None
    if isinstance(found, int) and found != takes:
        raise ModelError(f"A weight of shape {weight.shape} takes {takes} channels, but '{x.name}' has {found}.")
    if bias is not None and bias.shape != (gives,):
        raise ModelError(f"A weight of shape {weight.shape} goes with a vector of {gives}, but got {bias.shape}.")
