"""Operators that are defined by a graph: a model's local functions, and the bodies in ONNX's own schemas."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.importer.registry import OperatorTable
from tensorkiln.errors import ModelError

_NODES_NAMED = 3


def domain_of(node: ir.Node) -> str:
    return "" if node.domain == "ai.onnx" else node.domain


def schema_with_body(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        schema = onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None
    has_body = schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
    return schema if has_body else None


def standard_body(node: ir.Node, opset: int, inputs: Sequence[Any], attributes: Mapping[str, ir.Attr]) -> ir.Function:
    """The graph by which ONNX defines `node`, with the schema's defaults as those of its attributes."""
    schema: Any = schema_with_body(domain_of(node), node.op_type, opset)
    if schema.has_context_dependent_function:
        proto = onnx.helper.make_node(
            node.op_type,
            [(value.name or "") if value else "" for value in node.inputs],
            [value.name or "" for value in node.outputs],
        )
        proto.attribute.extend(map(ir.serde.serialize_attribute, attributes.values()))
        version = _newest(schema.context_dependent_function_opset_versions, opset)
        types = [_type_of(x).SerializeToString() for x in inputs]
        data = schema.get_context_dependent_function_with_opset_version(version, proto.SerializeToString(), types)
    else:
        data = schema.get_function_with_opset_version(_newest(schema.function_opset_versions, opset))
    if not data:
        raise ModelError("ONNX gives no definition for these inputs and attributes")
    body = onnx.FunctionProto.FromString(data)
    # A body lists optional outputs that it never makes. As inputs that nobody gives, they come out as None.
    made = {name for each in body.node for name in each.output}
    body.input.extend(name for name in body.output if name not in made)
    del body.attribute[:]
    body.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.name)
    for name in attributes.keys() - schema.attributes.keys():
        raise ModelError(f"the attribute '{name}' is not supported")
    return ir.serde.deserialize_function(body)


def _newest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _type_of(x: Any) -> onnx.TypeProto:
    if not isinstance(x, Tensor):
        return onnx.TypeProto()
    shape = [extent if isinstance(extent, int) else None for extent in x.shape]
    return onnx.helper.make_tensor_type_proto(ir.DataType.from_numpy(x.dtype), shape)


def refuse_unsupported(model: ir.Model, nodes: Iterable[ir.Node], table: OperatorTable) -> None:
    """One error for all the operators without a definition, among `nodes` and in the functions that they call."""
    missing: dict[str, list[str]] = {}
    pending, seen = [(nodes, model.opset_imports)], set()
    while pending:
        group, opsets = pending.pop()
        for node in group:
            domain = domain_of(node)
            if (domain, node.op_type) in table:
                continue
            if (function := model.functions.get(node.op_identifier())) is not None:
                if node.op_identifier() not in seen:
                    seen.add(node.op_identifier())
                    pending.append((function.graph.all_nodes(), {**model.opset_imports, **function.opset_imports}))
            elif not schema_with_body(domain, node.op_type, opsets.get(domain, 1)):
                missing.setdefault(f"{domain}::{node.op_type}" if domain else node.op_type, []).append(node.name or "")
    if missing:
        listed = "; ".join(f"{name} ({_places(names)})" for name, names in sorted(missing.items()))
        raise ModelError(f"The model uses operators that are not supported: {listed}. A plugin can add one.")


def _places(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NODES_NAMED} more" if len(names) > _NODES_NAMED else ""
    return f"node{'s' * (len(names) > 1)} {', '.join(map(repr, names[:_NODES_NAMED]))}{more}"
