"""Layers that slide a window over an image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import tensorkiln as tk
from tensorkiln.trt.base import alias
from tensorkiln.trt.enums import LayerType, PaddingMode, PoolingType, choose
from tensorkiln.trt.layers.layer import ILayer
from tensorkiln.trt.values import Dims, Weights

if TYPE_CHECKING:
    from tensorkiln.trt.network import INetworkDefinition
    from tensorkiln.trt.tensor import ITensor
    from tensorkiln.trt.translation import Translation

_SAME = (PaddingMode.SAME_UPPER, PaddingMode.SAME_LOWER)


class _WindowLayer(ILayer):
    stride = alias("stride_nd")
    padding = alias("padding_nd")

    def __init__(self, network: INetworkDefinition, x: ITensor, axes: int, **settings: Any) -> None:
        network._notice_batch(x, axes + 1)
        settings |= {"stride_nd": [1] * axes, "pre_padding": [0] * axes, "post_padding": [0] * axes}
        super().__init__(network, [x], padding_mode=PaddingMode.EXPLICIT_ROUND_DOWN, **settings)

    @property
    def padding_nd(self) -> Dims:
        return self.pre_padding

    @padding_nd.setter
    def padding_nd(self, padding: Sequence[int]) -> None:
        self.pre_padding = self.post_padding = Dims(padding)

    def _split(self, totals: Sequence[int]) -> list[int]:
        """The starts and then the ends, for padding that keeps the size."""
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        return less + more if self.padding_mode is PaddingMode.SAME_UPPER else more + less

    def _padding(self, spans: Sequence[int]) -> dict[str, Any]:
        if choose(PaddingMode, self.padding_mode) not in _SAME:
            return {"pads": [*self.pre_padding, *self.post_padding]}
        if max(self.stride_nd) == 1:  # ONNX Runtime has no auto_pad with dilation
            return {"pads": self._split([span - 1 for span in spans])}
        return {"auto_pad": self.padding_mode.name}


class IConvolutionLayer(_WindowLayer):
    _type = LayerType.CONVOLUTION
    _most_inputs = 3
    kernel_size = alias("kernel_size_nd")
    dilation = alias("dilation_nd")

    def _emit(self, t: Translation, x: tk.Tensor, kernel: Any = None, bias: Any = None) -> tk.Tensor:
        size = list(self.kernel_size_nd)
        if not len(size) == len(self.dilation_nd) == len(self.stride_nd) == len(t.shape(x)) - 2:
            raise tk.ModelError(f"a window of {size} with strides {self.stride_nd} doesn't fit the input {x.shape}.")
        kernel = kernel or t.weights(self.kernel, *self._channels(t.shape(x)[1]), *size, like=x)
        if bias is None and len(Weights(self.bias)):
            bias = t.weights(self.bias, self.num_output_maps, like=x)
        spans = [(each - 1) * dilation + 1 for each, dilation in zip(size, self.dilation_nd, strict=True)]
        return t.op(
            "Conv" if self._type is LayerType.CONVOLUTION else "ConvTranspose",
            *t.alike(x, kernel, *filter(None, [bias])),
            kernel_shape=size,
            strides=list(self.stride_nd),
            dilations=list(self.dilation_nd),
            group=self.num_groups,
            **self._padding(spans),
        )

    def _channels(self, given: Any) -> tuple[int, int]:
        return self.num_output_maps, given // self.num_groups if isinstance(given, int) else -1

    def _padding(self, spans: Sequence[int]) -> dict[str, Any]:
        if self.padding_mode is not PaddingMode.EXPLICIT_ROUND_UP:
            return super()._padding(spans)
        ends = [end + stride - 1 for end, stride in zip(self.post_padding, self.stride_nd, strict=True)]
        return {"pads": [*self.pre_padding, *ends]}


class IDeconvolutionLayer(IConvolutionLayer):
    _type = LayerType.DECONVOLUTION

    def _channels(self, given: Any) -> tuple[int, int]:
        return given if isinstance(given, int) else -1, self.num_output_maps // self.num_groups

    def _padding(self, spans: Sequence[int]) -> dict[str, Any]:
        if self.padding_mode not in _SAME:
            return _WindowLayer._padding(self, spans)
        return {"pads": self._split([max(span - step, 0) for span, step in zip(spans, self.stride_nd, strict=True)])}


class IPoolingLayer(_WindowLayer):
    _type = LayerType.POOLING
    type = alias("function")
    window_size = alias("window_size_nd")

    def _emit(self, t: Translation, x: tk.Tensor) -> tk.Tensor:
        window: dict[str, Any] = {
            "kernel_shape": list(self.window_size_nd),
            "strides": list(self.stride_nd),
            "ceil_mode": 1 if self.padding_mode is PaddingMode.EXPLICIT_ROUND_UP else None,
            **self._padding(self.window_size_nd),
        }
        if choose(PoolingType, self.function) is PoolingType.MAX:
            return t.op("MaxPool", x, **window)
        average = t.op("AveragePool", x, count_include_pad=int(not self.average_count_excludes_padding), **window)
        if self.function is PoolingType.AVERAGE:
            return average
        return t.op("MaxPool", x, **window) * (1 - self.blend_factor) + average * self.blend_factor


class ILRNLayer(ILayer):
    _type = LayerType.LRN

    def _emit(self, t: Translation, *inputs: tk.Tensor) -> tk.Tensor:
        alpha, beta, bias = map(float, (self.alpha, self.beta, self.k))
        return t.op("LRN", *inputs, size=self.window_size, alpha=alpha, beta=beta, bias=bias)


class IPaddingLayer(ILayer):
    _type = LayerType.PADDING
    pre_padding = alias("pre_padding_nd")
    post_padding = alias("post_padding_nd")

    def _emit(self, t: Translation, x: tk.Tensor) -> tk.Tensor:
        outer = [0] * (len(t.shape(x)) - len(self.pre_padding_nd))
        return t.op("Pad", x, pads=[*outer, *self.pre_padding_nd, *outer, *self.post_padding_nd])
