"""Bring a model to the form that Q/DQ nodes are placed in: a recent opset, FP32, and no BatchNorm after a conv."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from tensorkiln.errors import ModelError
from tensorkiln.network import graphs, onnx_file
from tensorkiln.network.weights import replace_tensors
from tensorkiln.quantize.editing import (
    Editor,
    attribute,
    bias_reader,
    constant,
    is_op,
    name_of,
    only_reader,
    operand,
    set_operand,
)

# The first opsets with a scale for each channel, and with FP8, each with the IR version that it came in.
_VERSIONS = {"int8": (13, 7), "fp8": (19, 9)}
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_FLOAT = ir.DataType.FLOAT


def prepare(model: ir.Model, precision: str, pinned: set[str]) -> ir.Model:
    opset, ir_version = _VERSIONS[precision]
    editor = Editor(_upgraded(model, opset))
    editor.model.ir_version = max(editor.model.ir_version, ir_version)
    for conv in [node for node in editor.graph if is_op(node, "Conv") and node.name not in pinned]:
        while _fold_next(editor, conv, pinned):
            pass
    return editor.finished()


def widened(model: ir.Model) -> ir.Model:
    """The model in FP32 inside, with its inputs and outputs as they were. Scales in 16 bits would be too coarse."""
    if not any(value.dtype in _HALVES for value in graphs.all_values(model)):
        return model
    editor = Editor(model)
    inputs, outputs = (
        {x: x.dtype for x in side if x.dtype in _HALVES} for side in (editor.graph.inputs, editor.graph.outputs)
    )
    replace_tensors(
        editor.model, lambda x: ir.tensor(x.numpy().astype(np.float32), name=x.name) if x.dtype in _HALVES else x
    )
    for value in graphs.all_values(editor.model):
        if value.dtype in _HALVES and value not in inputs:
            value.type = ir.TensorType(_FLOAT)
    for node in graphs.all_nodes(editor.model):
        for name in ("to", "dtype", "output_dtype"):
            if is_op(node, node.op_type) and attribute(node, name) in _HALVES:
                node.attributes[name] = ir.AttrInt64(name, _FLOAT)
    for value in inputs:
        uses = list(value.uses())
        wide = editor.add("Cast", f"{value.name}/fp32", value, to=_FLOAT)
        for reader, place in uses:
            reader.replace_input_with(place, wide)
    for value, dtype in outputs.items():
        if value not in inputs:
            narrow = editor.add("Cast", f"{value.name}/fp32", value, to=dtype)
            value.name, narrow.name = narrow.name, value.name
            narrow.type, narrow.shape = ir.TensorType(dtype or _FLOAT), value.shape
            editor.graph.outputs[editor.graph.outputs.index(value)] = narrow
    return editor.finished()


def _upgraded(model: ir.Model, opset: int) -> ir.Model:
    before = model.opset_imports.get("", opset)
    if before >= opset:
        return model
    model = InlinePass()(model.clone()).model
    notes = {node.name: node.meta for node in graphs.all_nodes(model)}  # such as plugins, which protobuf can't carry
    try:
        model = onnx_file.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), opset))
    except Exception as error:  # its exceptions have no common base
        raise ModelError(
            f"Q/DQ nodes need opset {opset}, and the model can't be converted from opset {before}. "
            f"Export it in a later one. {error}"
        ) from error
    for node in graphs.all_nodes(model):
        node.meta.update(notes.get(node.name, {}))
    if before < 11:
        # ONNX's converter leaves these to the new defaults, which move every pixel.
        for node in graphs.all_nodes(model):
            if is_op(node, "Resize"):
                node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
                node.attributes.add(ir.AttrString("nearest_mode", "floor"))
    return model


def _fold_next(editor: Editor, conv: ir.Node, pinned: set[str]) -> bool:
    """Fold the conv's only reader into its weights, if that scales and shifts each channel by a constant."""
    result, weights, given_bias = conv.outputs[0], constant(conv.inputs[1]), operand(conv, 2)
    reader, bias = only_reader(result), np.zeros(()) if given_bias is None else constant(given_bias)
    if reader is None or reader.name in pinned or weights is None or bias is None or weights.dtype != np.float32:
        return False
    if (affine := _affine(reader, result, weights)) is None:
        return False
    factor, shift = (np.broadcast_to(part, len(weights)) for part in affine)
    scaled = weights * factor.reshape(-1, *[1] * (weights.ndim - 1))
    set_operand(conv, 1, editor.weight(f"{conv.name}/weight", scaled.astype(np.float32)))
    set_operand(conv, 2, editor.weight(f"{conv.name}/bias", (bias * factor + shift).astype(np.float32)))
    editor.take_over(reader.outputs[0], result)
    editor.graph.remove(reader, safe=True)
    return True


def _affine(node: ir.Node, source: ir.Value, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    if is_op(node, "BatchNormalization") and not any(map(name_of, node.outputs[1:])):
        parts = [part.astype(np.float64) for part in map(constant, node.inputs[1:]) if part is not None]
        if len(parts) != 4 or attribute(node, "training_mode"):
            return None
        gain, shift, mean, variance = parts
        factor = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return factor, shift - mean * factor
    found = bias_reader(source) if is_op(node, "Add", "Mul") else None
    if found is None or (values := constant(node.inputs[found[1]])) is None or values.ndim > weights.ndim:
        return None
    shape = (1,) * (weights.ndim - values.ndim) + values.shape
    if values.size != shape[1] or values.size not in (1, len(weights)):
        return None
    return (values.reshape(-1), np.zeros(())) if node.op_type == "Mul" else (np.ones(()), values.reshape(-1))
