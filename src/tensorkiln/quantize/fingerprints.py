"""Tells whether a calibration cache was made for a model."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
import xxhash

from tensorkiln.network import graphs, onnx_file
from tensorkiln.quantize.editing import is_op, name_of


def model_fingerprint(model: ir.Model) -> str:
    """Of what ranges depend on: nodes, names and weights. One cache serves any batch size, and any exporter's notes."""
    hashed = xxhash.xxh3_128(str(model.opset_imports.get("")).encode())

    def add(content: object) -> None:
        if isinstance(content, ir.TensorProtocol):
            is_text = content.dtype == ir.DataType.STRING
            hashed.update(ascii((content.dtype.name, content.shape.numpy())).encode())
            hashed.update(ascii(content.numpy().tolist()).encode() if is_text else content.tobytes())
        else:
            hashed.update(ascii(content).encode())

    for node in graphs.all_nodes(model):
        add((node.domain, node.op_type, node.name, [name_of(value) for value in (*node.inputs, *node.outputs)]))
        if is_op(node, "Constant") and _is_only_a_shape(node.outputs[0]):
            continue
        for name, attribute in sorted(node.attributes.items()):
            add(name)
            add(_content(attribute))
        for value in node.inputs:
            if value is not None and value.is_initializer() and not _is_only_a_shape(value):
                add(value.const_value)
    return hashed.hexdigest()


def was_made_for(model: ir.Model, fingerprint: str, recorded: str) -> bool:
    """Caches from release 0.1.0 hold a fingerprint of the whole model."""
    return recorded == fingerprint or recorded == onnx_file.fingerprint(model)


def _is_only_a_shape(value: ir.Value) -> bool:
    return all(is_op(node, "Reshape") and place == 1 for node, place in value.uses())


def _content(attribute: ir.Attr) -> object:
    """As it is after saving and loading. The nodes of a branch are visited on their own."""
    kinds = ir.AttributeType
    if attribute.is_ref() or attribute.type in (kinds.GRAPH, kinds.GRAPHS):
        return attribute.ref_attr_name
    if attribute.type in (kinds.FLOAT, kinds.FLOATS, kinds.INT, kinds.INTS):
        return np.array(attribute.value, np.int64 if attribute.type in (kinds.INT, kinds.INTS) else np.float32).tolist()
    return list(attribute.value) if attribute.type == kinds.STRINGS else attribute.value
