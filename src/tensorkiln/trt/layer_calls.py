"""The `add_*` calls, with TensorRT's parameter names and defaults."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln.trt import enums, plugins
from tensorkiln.trt.base import Strict
from tensorkiln.trt.enums import Choice
from tensorkiln.trt.layers import pointwise, reductions, views, windows
from tensorkiln.trt.layers.layer import ILayer
from tensorkiln.trt.tensor import ITensor
from tensorkiln.trt.values import DataType

Sizes = Sequence[int]


class LayerCalls(Strict):
    def _add(self, kind: type[ILayer], *inputs: ITensor, **settings: Any) -> Any:
        network: Any = self
        return kind(network, inputs, **settings)

    def _channel_axis(self, x: ITensor) -> int:
        return max(len(self._own(x).shape) - 3, 0)

    def add_activation(self, input: ITensor, type: Choice) -> Any:
        return self._add(pointwise.IActivationLayer, input, function=type, alpha=None, beta=None)

    def add_elementwise(self, input1: ITensor, input2: ITensor, op: Choice) -> Any:
        return self._add(pointwise.IElementWiseLayer, input1, input2, op=op)

    def add_unary(self, input: ITensor, op: Choice) -> Any:
        return self._add(pointwise.IUnaryLayer, input, op=op)

    def add_parametric_relu(self, input: ITensor, slopes: ITensor) -> Any:
        return self._add(pointwise.IParametricReLULayer, input, slopes)

    def add_select(self, condition: ITensor, then_input: ITensor, else_input: ITensor) -> Any:
        return self._add(pointwise.ISelectLayer, condition, then_input, else_input)

    def add_scale(self, input: ITensor, mode: Choice, shift: Any = None, scale: Any = None, power: Any = None) -> Any:
        return self.add_scale_nd(input, mode, shift, scale, power, self._channel_axis(input))

    def add_scale_nd(
        self,
        input: ITensor,
        mode: Choice,
        shift: Any = None,
        scale: Any = None,
        power: Any = None,
        channel_axis: int = 1,
    ) -> Any:
        weights = {"shift": shift, "scale": scale, "power": power}
        return self._add(pointwise.IScaleLayer, input, mode=mode, channel_axis=channel_axis, **weights)

    def add_identity(self, input: ITensor) -> Any:
        return self._add(pointwise.IIdentityLayer, input)

    def add_cast(self, input: ITensor, to_type: DataType) -> Any:
        return self._add(pointwise.ICastLayer, input, to_type=to_type)

    def add_quantize(self, input: ITensor, scale: ITensor, output_type: DataType = DataType.INT8) -> Any:
        return self._add(pointwise.IQuantizeLayer, input, scale, axis=-1, to_type=output_type)

    def add_dequantize(self, input: ITensor, scale: ITensor, output_type: DataType = DataType.FLOAT) -> Any:
        return self._add(pointwise.IDequantizeLayer, input, scale, axis=-1, to_type=output_type)

    def add_convolution_nd(
        self, input: ITensor, num_output_maps: int, kernel_shape: Sizes, kernel: Any, bias: Any = None
    ) -> Any:
        return self._convolution(windows.IConvolutionLayer, input, num_output_maps, kernel_shape, kernel, bias)

    def add_deconvolution_nd(
        self, input: ITensor, num_output_maps: int, kernel_shape: Sizes, kernel: Any, bias: Any = None
    ) -> Any:
        return self._convolution(windows.IDeconvolutionLayer, input, num_output_maps, kernel_shape, kernel, bias)

    def _convolution(self, kind: Any, x: ITensor, maps: int, size: Sizes, kernel: Any, bias: Any) -> Any:
        geometry = {"kernel_size_nd": tuple(size), "dilation_nd": [1] * len(size), "num_groups": 1}
        return kind(self, x, len(size), num_output_maps=maps, kernel=kernel, bias=bias, **geometry)

    def add_pooling_nd(self: Any, input: ITensor, type: Choice, window_size: Sizes) -> Any:
        averaging = {"blend_factor": 0.0, "average_count_excludes_padding": True}
        size = tuple(window_size)
        return windows.IPoolingLayer(self, input, len(size), function=type, window_size_nd=size, **averaging)

    def add_padding_nd(self, input: ITensor, pre_padding: Sizes, post_padding: Sizes) -> Any:
        return self._add(windows.IPaddingLayer, input, pre_padding_nd=pre_padding, post_padding_nd=post_padding)

    add_convolution, add_deconvolution = add_convolution_nd, add_deconvolution_nd
    add_pooling, add_padding = add_pooling_nd, add_padding_nd

    def add_lrn(self, input: ITensor, window: int, alpha: float, beta: float, k: float) -> Any:
        return self._add(windows.ILRNLayer, input, window_size=window, alpha=alpha, beta=beta, k=k)

    def add_reduce(self, input: ITensor, op: Choice, axes: int, keep_dims: bool) -> Any:
        return self._add(reductions.IReduceLayer, input, op=op, axes=axes, keep_dims=keep_dims)

    def add_softmax(self, input: ITensor) -> Any:
        return self._add(reductions.ISoftMaxLayer, input, axes=1 << self._channel_axis(input))

    def add_topk(self, input: ITensor, op: Choice, k: int, axes: int) -> Any:
        return self._add(reductions.ITopKLayer, input, outputs=2, op=op, k=k, axes=axes)

    def add_normalization(self, input: ITensor, scale: ITensor, bias: ITensor, axesMask: int) -> Any:
        settings = {"axes": axesMask, "epsilon": 1e-5, "num_groups": 1, "compute_precision": DataType.FLOAT}
        return self._add(reductions.INormalizationLayer, input, scale, bias, **settings)

    def add_matrix_multiply(self, input0: ITensor, op0: Choice, input1: ITensor, op1: Choice) -> Any:
        return self._add(reductions.IMatrixMultiplyLayer, input0, input1, op0=op0, op1=op1)

    def add_fully_connected(self, input: ITensor, num_outputs: int, kernel: Any, bias: Any = None) -> Any:
        self._notice_batch(input, 3)
        weights = {"kernel": kernel, "bias": bias}
        return self._add(reductions.IFullyConnectedLayer, input, num_output_channels=num_outputs, **weights)

    def add_einsum(self, inputs: Sequence[ITensor], equation: str) -> Any:
        return self._add(reductions.IEinsumLayer, *inputs, equation=equation)

    def add_constant(self, shape: Sizes, weights: Any) -> Any:
        return self._add(views.IConstantLayer, shape=tuple(shape), weights=weights)

    def add_shape(self, input: ITensor) -> Any:
        return self._add(views.IShapeLayer, input)

    def add_shuffle(self, input: ITensor) -> Any:
        steps = dict.fromkeys(("first_transpose", "reshape_dims", "second_transpose"))
        return self._add(views.IShuffleLayer, input, zero_is_placeholder=True, **steps)

    def add_squeeze(self, input: ITensor, axes: ITensor) -> Any:
        return self._add(views.ISqueezeLayer, input, axes)

    def add_unsqueeze(self, input: ITensor, axes: ITensor) -> Any:
        return self._add(views.IUnsqueezeLayer, input, axes)

    def add_concatenation(self, inputs: Sequence[ITensor]) -> Any:
        return self._add(views.IConcatenationLayer, *inputs, axis=self._channel_axis(inputs[0]))

    def add_gather(self, input: ITensor, indices: ITensor, axis: int) -> Any:
        mode = enums.GatherMode.DEFAULT
        return self._add(views.IGatherLayer, input, indices, axis=axis, mode=mode, num_elementwise_dims=0)

    def add_gather_v2(self, input: ITensor, indices: ITensor, mode: Choice) -> Any:
        return self._add(views.IGatherLayer, input, indices, axis=0, mode=mode, num_elementwise_dims=0)

    def add_slice(self, input: ITensor, start: Sizes, shape: Sizes, stride: Sizes) -> Any:
        mode = enums.SampleMode.STRICT_BOUNDS
        return self._add(views.ISliceLayer, input, start=start, shape=shape, stride=stride, mode=mode, axes=None)

    def add_resize(self, input: ITensor) -> Any:
        return self._add(
            views.IResizeLayer,
            input,
            shape=None,
            scales=None,
            resize_mode=enums.InterpolationMode.NEAREST,
            coordinate_transformation=enums.ResizeCoordinateTransformation.ASYMMETRIC,
            selector_for_single_pixel=enums.ResizeSelector.FORMULA,
            nearest_rounding=enums.ResizeRoundMode.FLOOR,
            exclude_outside=False,
            cubic_coeff=-0.75,
        )

    def add_plugin_v2(self, inputs: Sequence[ITensor], plugin: plugins.IPluginV2) -> Any:
        draft = self._drafted()
        count = len(plugins.add_plugin(draft, plugin, (draft.tensor(self._own(x)) for x in inputs)))
        return self._add(plugins.IPluginV2Layer, *inputs, outputs=count, plugin=plugin)

    def add_plugin_v3(self, inputs: Sequence[ITensor], shape_inputs: Sequence[ITensor], plugin: Any) -> Any:
        return self.add_plugin_v2([*inputs, *shape_inputs], plugin)
