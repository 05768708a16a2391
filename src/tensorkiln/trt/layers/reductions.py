"""Layers that sum, compare or multiply along axes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

import tensorkiln as tk
from tensorkiln.trt.enums import LayerType, MatrixOperation, ReduceOperation, TopKOperation, choose
from tensorkiln.trt.layers.layer import ILayer
from tensorkiln.trt.values import Weights

if TYPE_CHECKING:
    from tensorkiln.trt.translation import Translation


def _one_axis(t: Translation, mask: int) -> int:
    if len(axes := t.axes(mask)) != 1:
        raise tk.ModelError(f"`axes` is a mask that must have one bit set, such as 1 << 1, but is {mask}.")
    return axes[0]


class IReduceLayer(ILayer):
    _type = LayerType.REDUCE

    def _emit(self, t: Translation, *inputs: tk.Tensor) -> tk.Tensor:
        name = choose(ReduceOperation, self.op).name.title().replace("Avg", "Mean")
        axes = t.axes(self.axes)
        return t.op(f"Reduce{name}", *inputs, axes=axes, keepdims=int(self.keep_dims)) if axes else inputs[0]


class ISoftMaxLayer(ILayer):
    _type = LayerType.SOFTMAX

    def _emit(self, t: Translation, *inputs: tk.Tensor) -> tk.Tensor:
        return t.net.softmax(inputs[0], _one_axis(t, self.axes))


class ITopKLayer(ILayer):
    _type = LayerType.TOPK
    _most_inputs = 2

    def _emit(self, t: Translation, x: tk.Tensor, k: Any = None) -> tuple[tk.Tensor, ...]:
        count = [self.k] if k is None else t.net.reshape(t.cast(k, np.int64), [1])
        largest = int(choose(TopKOperation, self.op) is TopKOperation.MAX)
        values, indices = t.op("TopK", x, count, axis=_one_axis(t, self.axes), largest=largest, outputs=2)
        return values, t.cast(indices, np.int32)


class INormalizationLayer(ILayer):
    _type = LayerType.NORMALIZATION

    def _emit(self, t: Translation, *inputs: tk.Tensor) -> tk.Tensor:
        x, scale, bias = t.alike(*inputs)
        if self.num_groups == 1:
            return self._normalized(t, x, t.axes(self.axes)) * scale + bias
        grouped = self._normalized(t, t.net.reshape(x, [0, self.num_groups, -1]), [2])
        if t.shape(scale)[1] != self.num_groups:
            return t.op("Reshape", grouped, t.op("Shape", x)) * scale + bias
        scale, bias = (t.net.reshape(each, [1, -1, 1]) for each in (scale, bias))
        return t.op("Reshape", grouped * scale + bias, t.op("Shape", x))

    def _normalized(self, t: Translation, x: tk.Tensor, axes: list[int]) -> tk.Tensor:
        centred = x - t.op("ReduceMean", x, axes=axes)
        return centred / t.op("Sqrt", t.op("ReduceMean", centred * centred, axes=axes) + self.epsilon)


class IMatrixMultiplyLayer(ILayer):
    _type = LayerType.MATRIX_MULTIPLY

    def _emit(self, t: Translation, *inputs: tk.Tensor) -> tk.Tensor:
        operands, added_axes = [], []
        for x, operation, vector_axis in zip(t.alike(*inputs), (self.op0, self.op1), (-2, -1), strict=True):
            if choose(MatrixOperation, operation) is MatrixOperation.TRANSPOSE:
                *outer, rows, columns = range(len(t.shape(x)))
                x = t.net.transpose(x, [*outer, columns, rows])
            elif operation is MatrixOperation.VECTOR:
                x = t.op("Unsqueeze", x, axes=[vector_axis])
                added_axes.append(vector_axis)
            operands.append(x)
        product = t.op("MatMul", *operands)
        return t.op("Squeeze", product, axes=added_axes) if added_axes else product


class IFullyConnectedLayer(ILayer):
    """Over the last three axes, which become (outputs, 1, 1)."""

    _type = LayerType.FULLY_CONNECTED

    def _emit(self, t: Translation, x: tk.Tensor) -> tk.Tensor:
        outer, count = [0] * (len(t.shape(x)) - 3), self.num_output_channels
        kernel = Weights(self.kernel).numpy()
        if kernel.size % count:
            raise tk.ModelError(f"{kernel.size} weights don't make {count} equal rows.")
        kernel = kernel.reshape(count, -1).T
        result = t.net.reshape(x, [*outer, -1]) @ t.weights(kernel, *kernel.shape, like=x)
        if len(Weights(self.bias)):
            result += t.weights(self.bias, count, like=x)
        return t.net.reshape(result, [*outer, count, 1, 1])


class IEinsumLayer(ILayer):
    _type = LayerType.EINSUM

    def _emit(self, t: Translation, *inputs: tk.Tensor) -> tk.Tensor:
        if t.lead:
            raise tk.ModelError("einsum needs an explicit batch.")
        return t.op("Einsum", *t.alike(*inputs), equation=self.equation)
