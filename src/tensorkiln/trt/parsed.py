"""Shows each node of a parsed model as a layer."""

from __future__ import annotations

import tensorkiln as tk
from tensorkiln.trt.enums import LayerType
from tensorkiln.trt.layers.layer import ILayer
from tensorkiln.trt.network import INetworkDefinition
from tensorkiln.trt.tensor import ITensor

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


def adopt(network: INetworkDefinition, model: tk.Network) -> dict[str, ITensor]:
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
        layer = _ParsedLayer(network, [tensors.get(x.name or "") if x else None for x in node.inputs], outputs=0)
        layer.name = layer._parsed_name = node.name or ""
        layer._type = _LAYER_TYPES.get(node.op_type, layer._type)
        layer._outputs = [ITensor(network, value.name, layer, value.name) for value in node.outputs if value.name]
        tensors |= {tensor.name: tensor for tensor in layer._outputs}
    return tensors
