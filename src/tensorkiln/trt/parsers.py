"""The ONNX and Caffe parsers. Each node of the model becomes a layer."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

import tensorkiln as tk
from tensorkiln.trt.base import Only, Strict, item
from tensorkiln.trt.enums import Choice, ErrorCode, LayerType, OnnxParserFlag
from tensorkiln.trt.layers.layer import ILayer
from tensorkiln.trt.logger import ILogger, reporting_to
from tensorkiln.trt.network import INetworkDefinition
from tensorkiln.trt.plugins import COMPILED_PLUGINS
from tensorkiln.trt.tensor import ITensor
from tensorkiln.trt.values import DataType

_OPERATORS = {
    "ACTIVATION": "Relu Sigmoid Tanh LeakyRelu Elu Selu Softsign Softplus Clip HardSigmoid HardSwish Gelu Mish",
    "CAST": "Cast CastLike",
    "CONCATENATION": "Concat",
    "CONSTANT": "Constant",
    "CONVOLUTION": "Conv",
    "DECONVOLUTION": "ConvTranspose",
    "DEQUANTIZE": "DequantizeLinear",
    "EINSUM": "Einsum",
    "ELEMENTWISE": "Add Sub Mul Div Pow Mod Max Min Sum Mean And Or Xor Equal Greater Less GreaterOrEqual LessOrEqual",
    "FILL": "ConstantOfShape Range",
    "GATHER": "Gather GatherElements GatherND",
    "GRID_SAMPLE": "GridSample",
    "IDENTITY": "Identity Dropout",
    "LRN": "LRN",
    "MATRIX_MULTIPLY": "MatMul Gemm",
    "NMS": "NonMaxSuppression",
    "NON_ZERO": "NonZero",
    "NORMALIZATION": "LayerNormalization GroupNormalization InstanceNormalization",
    "PARAMETRIC_RELU": "PRelu",
    "POOLING": "MaxPool AveragePool",
    "QUANTIZE": "QuantizeLinear",
    "REDUCE": "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 GlobalAveragePool GlobalMaxPool",
    "RESIZE": "Resize Upsample",
    "SCALE": "BatchNormalization",
    "SCATTER": "ScatterElements ScatterND",
    "SELECT": "Where",
    "SHAPE": "Shape Size",
    "SHUFFLE": "Reshape Transpose Flatten Squeeze Unsqueeze DepthToSpace SpaceToDepth",
    "SLICE": "Slice Split Pad Expand Tile",
    "SOFTMAX": "Softmax LogSoftmax",
    "TOPK": "TopK ArgMax ArgMin",
    "UNARY": "Exp Log Sqrt Reciprocal Abs Neg Sin Cos Tan Ceil Floor Erf Not Sign Round IsInf IsNaN",
}
_LAYER_TYPES = {operator: LayerType[kind] for kind, operators in _OPERATORS.items() for operator in operators.split()}


class _ParsedLayer(ILayer):
    _type = LayerType.PLUGIN_V2  # where TensorRT has no one layer for an operator


def _adopt(network: INetworkDefinition, model: tk.Network) -> dict[str, ITensor]:
    """Make `model` the base of `network`, and give its tensors by name."""
    if network._parsed is not None:
        raise tk.InputError("This network already holds a parsed model. Make a new one for each.")
    network._parsed = model
    network._edited()
    graph = model.model.graph
    names = [value.name or "" for value in (*graph.inputs, *graph.initializers.values())]
    tensors = {name: ITensor(network, name, parsed_name=name) for name in names}
    for x in model.inputs:
        tensors[x.name]._sizes = None if x.shape is None else [None if size == -1 else size for size in x.shape]
        network._inputs.append(tensors[x.name])
    for node in graph:
        layer = _ParsedLayer(network, [value and tensors.get(value.name or "") for value in node.inputs], outputs=0)
        layer.name = layer._parsed_name = node.name or ""
        layer._type = _LAYER_TYPES.get(node.op_type, layer._type)
        layer._outputs = [ITensor(network, value.name, layer, value.name) for value in node.outputs if value.name]
        tensors |= {tensor.name: tensor for tensor in layer._outputs}
    return tensors


class ParserError:
    def __init__(self, code: Choice, description: str, node: int = -1, name: str = "", operator: str = "") -> None:
        self.code, self.desc = lambda: code, lambda: description
        self.node, self.node_name, self.node_operator = lambda: node, lambda: name, lambda: operator
        self.file, self.line, self.func = lambda: __name__, lambda: 0, lambda: "parse"

    def __repr__(self) -> str:
        return f"In node {self.node()} ({self.node_name() or self.func()}): {self.code().name}: {self.desc()}"


class OnnxParser(Strict):
    flags = OnnxParserFlag.NATIVE_INSTANCENORM.bit

    def __init__(self, network: INetworkDefinition, logger: ILogger) -> None:
        self._network, self._logger = network, logger
        self._errors: list[ParserError] = []

    num_errors = property(lambda self: len(self._errors))

    def parse(self, model: Any, path: str | None = None) -> bool:
        """`path` is where the model's file is, or would be: its external weights lie beside it."""
        return self._parse(bytes(model), path)

    def parse_from_file(self, model: str | os.PathLike[str]) -> bool:
        return self._parse(model, None)

    def supports_operator(self, op_name: str) -> bool:
        return _is_known(op_name, "")

    def get_error(self, index: int) -> ParserError:
        return item(self._errors, index)

    def clear_errors(self) -> None:
        self._errors.clear()

    def set_flag(self, flag: Choice) -> None:
        self.flags |= flag.bit

    def clear_flag(self, flag: Choice) -> None:
        self.flags &= ~flag.bit

    def get_flag(self, flag: Choice) -> bool:
        return bool(self.flags & flag.bit)

    def get_layer_output_tensor(self, name: str, i: int) -> ITensor | None:
        return next((layer.get_output(i) for layer in self._network._layers if layer._parsed_name == name), None)

    def get_used_vc_plugin_libraries(self) -> list[str]:
        return []

    def _parse(self, source: Any, path: str | None) -> bool:
        try:
            model = tk.Network(source, path=path)
            errors = _unknown_operators(model)
            if not errors:
                tensors = _adopt(self._network, model)
                self._network._is_implicit = False
                self._network._outputs += [tensors[x.name] for x in model.outputs]
        except tk.Error as error:
            errors = [ParserError(ErrorCode.MODEL_DESERIALIZE_FAILED, str(error))]
        for each in errors:
            self._logger.log(ILogger.ERROR, each.desc())
        self._errors += errors
        return not errors


def _is_known(operator: str, domain: str) -> bool:
    """What the compiler refuses of a known operator shows when the engine is built."""
    import onnx

    is_standard = onnx.defs.has(operator, "" if domain == "ai.onnx" else domain)
    return is_standard or any(plugin.name == operator for plugin in tk.Plugin.registered())


def _unknown_operators(model: tk.Network) -> list[ParserError]:
    functions = {(domain, name) for domain, name, _ in model.model.functions}
    return [
        ParserError(
            ErrorCode.UNSUPPORTED_NODE,
            f"Node '{node.name}' is a {node.op_type}, which is no ONNX operator or plugin. {COMPILED_PLUGINS}",
            place,
            node.name or "",
            node.op_type,
        )
        for place, node in enumerate(model.model.graph)
        if (node.domain, node.op_type) not in functions and not _is_known(node.op_type, node.domain)
    ]


class IBlobNameToTensor(Strict):
    def __init__(self, tensors: dict[str, ITensor]) -> None:
        self._tensors = tensors

    def find(self, name: str) -> ITensor | None:
        return self._tensors.get(name)


class CaffeParser(Strict):
    protobuf_buffer_size = 1 << 31
    plugin_namespace = ""
    plugin_factory_v2 = plugin_factory = Only(None, COMPILED_PLUGINS)

    def parse(self, deploy: Any, model: Any, network: INetworkDefinition, dtype: DataType = DataType.FLOAT) -> Any:
        """It marks no outputs. Weights are kept as in the file, whatever `dtype`: the builder's flags narrow them."""
        with reporting_to(network.builder.logger):
            parsed = tk.from_caffe(deploy, model)
            tensors, sizes = _adopt(network, parsed), parsed.default_sizes
            network._is_implicit = network._is_implicit is not False
            for x in parsed.inputs:
                declared: list[Any] = [sizes.get(str(size), size) for size in x.shape or ()]
                tensors[x.name].shape = declared[network._is_implicit :]
            return IBlobNameToTensor(tensors)
        return None

    def parse_buffer(
        self, deploy_buffer: Any, model_buffer: Any, network: INetworkDefinition, dtype: DataType = DataType.FLOAT
    ) -> Any:
        return self.parse(bytes(deploy_buffer), bytes(model_buffer), network, dtype)

    def parse_binary_proto(self, filename: str) -> np.ndarray:
        return tk.read_caffe_mean(filename).ravel()


def shutdown_protobuf_library() -> None:
    """There is nothing to shut down."""
