"""What ONNX's schemas say about a new node: which arguments are inputs, the types of constants and of results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from tensorkiln.errors import ModelError
from tensorkiln.network.tensor import Tensor

# Shapes, axes and pads are this short, and shape inference needs their values.
_SMALL_CONSTANT = 64
_GRAPH_TYPES = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


def find_schema(op_type: str, opset: int) -> OpSchema:
    try:
        return onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        raise ModelError(
            f"ONNX has no operator '{op_type}' in this network's opset, {opset}. Give `domain=` for a custom one."
        ) from None


def split_arguments(
    schema: OpSchema, positional: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[list[Any], list[ir.Attr]]:
    """Inputs and attributes. A keyword is whichever the opset makes it, so `axes=` works in all of them."""
    inputs, attributes = list(positional), []
    input_names = [formal.name for formal in schema.inputs]
    for keyword, argument in keywords.items():
        if keyword in schema.attributes:
            kind = ir.AttributeType(int(schema.attributes[keyword].type))  # type: ignore[call-overload]
            attributes.append(make_attribute(keyword, argument, kind))
        elif keyword in input_names[len(positional) :]:
            place = input_names.index(keyword)
            inputs += [None] * (place + 1 - len(inputs))
            inputs[place] = argument
        else:
            known = ", ".join([*input_names[len(positional) :], *schema.attributes]) or "none"
            raise ModelError(f"{schema.name} takes no '{keyword}'. Its keywords are: {known}.")
    return inputs, attributes


def make_attribute(name: str, value: Any, kind: ir.AttributeType | None = None) -> ir.Attr:
    if isinstance(value, np.dtype | type):
        value = int(ir.DataType.from_numpy(np.dtype(value)))
    elif isinstance(value, np.ndarray | np.generic):
        is_tensor = kind == ir.AttributeType.TENSOR or (kind is None and value.ndim > 0)
        value = ir.tensor(np.array(value)) if is_tensor else value.tolist()
    try:
        attribute = ir.convenience.convert_attribute(name, value, kind)
        ir.serde.serialize_attribute(attribute)
    except (TypeError, ValueError, ir.serde.SerdeError) as error:
        raise ModelError(f"Attribute '{name}' can't be {value!r}" + (f": it is {kind}." if kind else ".")) from error
    return attribute


def constant_for(schema: OpSchema, place: int, inputs: Sequence[Any]) -> np.ndarray:
    """The input at `place`, a number or an array, in the type that the operator needs there."""
    array = np.asarray(inputs[place])
    if array.dtype.kind in "OSU":
        raise ModelError(
            f"Input {place} of {schema.name} must be a tensor, a number or an array, not {inputs[place]!r}."
        )
    wanted = _needed_type(schema, place, inputs, array)
    converted = array.astype(wanted, copy=False)
    if wanted.kind in "iub" and not np.array_equal(converted, array):
        raise ModelError(f"Input {place} of {schema.name} must be {wanted}, which can't hold {inputs[place]!r}.")
    return converted


def _needed_type(schema: OpSchema, place: int, inputs: Sequence[Any], array: np.ndarray) -> np.dtype:
    def formal(index: int) -> OpSchema.FormalParameter:
        return schema.inputs[min(index, len(schema.inputs) - 1)]

    if not schema.inputs:
        return array.dtype
    tensor_types = {i: x.dtype for i, x in enumerate(inputs) if isinstance(x, Tensor) and x.dtype is not None}
    for index, dtype in tensor_types.items():
        if formal(index).type_str == formal(place).type_str:
            return dtype
    # float64 is rarely meant: it is just what Python and NumPy start with.
    own = [] if array.dtype == np.float64 else [array.dtype]
    integers: list[np.dtype] = [np.dtype(np.int64), np.dtype(np.int32)]
    floats: list[np.dtype] = [*(dtype for dtype in tensor_types.values() if dtype.kind == "f"), np.dtype(np.float32)]
    for dtype in own + (integers + floats if array.dtype.kind in "iu" else floats + integers):
        if f"tensor({ir.DataType.from_numpy(dtype).name.lower()})" in formal(place).types:
            return dtype
    return array.dtype


def infer_outputs(schema: OpSchema, node: ir.Node, opset: int) -> None:
    """Check `node`, and set the types and shapes of its outputs as far as they can be known."""
    inputs = {value.name or "": value for value in node.inputs if value is not None}
    if any(value.type is None for value in inputs.values()):
        return
    if any(attribute.type in _GRAPH_TYPES for attribute in node.attributes.values()):
        return
    types = {name: ir.serde.serialize_value(value).type for name, value in inputs.items()}
    constants = {
        name: ir.serde.serialize_tensor(value.const_value)
        for name, value in inputs.items()
        if value.const_value is not None and value.const_value.size <= _SMALL_CONSTANT
    }
    try:
        results = onnx.shape_inference.infer_node_outputs(
            schema, ir.serde.serialize_node(node), types, constants, opset_imports=[onnx.helper.make_opsetid("", opset)]
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        given = ", ".join(f"{value.dtype} {value.shape}" for value in inputs.values())
        raise ModelError(f"{node.op_type} '{node.name}' can't take ({given}): {error}") from error
    for output in node.outputs:
        if output.name in results:
            output.type = ir.serde.deserialize_type_proto_for_type(results[output.name])
            output.shape = ir.serde.deserialize_type_proto_for_shape(results[output.name])
