"""Walk a model's nodes in order, and call each one's operator."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

import tensorkiln.compiler.importer.operators  # noqa: F401
from tensorkiln.compiler.graph import dtypes, ops
from tensorkiln.compiler.graph.tensor import Graph, Tensor, current_scope, scope
from tensorkiln.compiler.importer import functions
from tensorkiln.compiler.importer.arguments import dtype_of
from tensorkiln.compiler.importer.registry import OPERATORS, OperatorTable, Site, Subgraph, call
from tensorkiln.errors import ModelError
from tensorkiln.network.graphs import upstream
from tensorkiln.network.limits import refuse_huge
from tensorkiln.network.plugins.nodes import PART_OF
from tensorkiln.plan.program import TensorSpec
from tensorkiln.plan.sizes import lowest

NEWEST_OPSET = 29


class NodeError(ModelError):
    """Names its node already."""


def import_model(model: ir.Model, inputs: tuple[TensorSpec, ...], extra: OperatorTable | None = None) -> Graph:
    """The graph of `model` for `inputs`. `extra` has more operators, which come before the built-in ones."""
    if model.opset_imports.get("", 0) > NEWEST_OPSET:
        raise ModelError(f"Expected an opset up to {NEWEST_OPSET}, but the model has {model.opset_imports['']}.")
    table = {**OPERATORS, **(extra or {})}
    live = upstream(*model.graph.outputs)
    functions.refuse_unsupported(model, (node for node in model.graph.all_nodes() if node in live), table)
    with scope(effects=[]) as whole:
        given = {spec.name: ops.placeholder(spec.shape, spec.dtype) for spec in inputs}
        for name, x in given.items():
            _check_port(f"Input '{name}'", x, None)
        frame = _Frame(model, table, model.opset_imports)
        frame.values.update({value: given[value.name or ""] for value in model.graph.inputs})
        frame.run(node for node in model.graph if node in live)
        outputs = [frame.lookup(value) for value in model.graph.outputs]
        for value, x in zip(model.graph.outputs, outputs, strict=True):
            _check_port(f"Output '{value.name}'", x, value.dtype)
    return Graph(tuple(given.values()), tuple(outputs), tuple(whole.effects))


def _check_port(what: str, x: Any, declared: ir.DataType | None) -> None:
    if not isinstance(x, Tensor):
        raise ModelError(f"{what} is a sequence or an optional, but an engine's must be tensors.")
    if x.dtype not in dtypes.TRITON_NAMES:
        raise ModelError(f"{what} has the type {x.dtype}, which is not supported.")
    if declared and ir.DataType.from_numpy(x.dtype) != declared:
        raise ModelError(f"{what} is declared as {declared.name.lower()}, but its node gives {x.dtype}.")


@dataclass(frozen=True)
class _Frame:
    """One graph or function body while it is being imported."""

    model: ir.Model
    table: OperatorTable
    opsets: Mapping[str, int]
    values: ChainMap[ir.Value, Any] = field(default_factory=ChainMap)
    attributes: Mapping[str, ir.Attr] = field(default_factory=dict)  # of the function that this is in
    callers: tuple[str, ...] = ()
    is_standard_body: bool = False  # whose nodes the user has never seen, so they go by the caller's name

    def run(self, nodes: Iterable[ir.Node]) -> None:
        for node in nodes:
            callers = (node.meta[PART_OF], *self.callers) if PART_OF in node.meta else self.callers
            try:
                with scope(origins=callers if self.is_standard_body else (node.name or "", *callers)):
                    self._import(node)
            except NodeError:
                raise
            # Nothing has checked the model before, so an operator may meet any rank, type or attribute.
            except (ModelError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                if self.is_standard_body:
                    raise
                raise self._blame(node, error) from (None if isinstance(error, ModelError) else error)

    def _blame(self, node: ir.Node, error: Exception) -> NodeError:
        operands = (self.values.get(value) for value in node.inputs if value is not None)
        given = ", ".join(f"{x.dtype}{list(x.shape)}" for x in operands if isinstance(x, Tensor))
        cause = error if isinstance(error, ModelError) else f"its inputs or attributes are invalid ({error})"
        return NodeError(f"Can't compile {node.op_type} node '{node.name}'{given and f' of {given}'}: {cause}.")

    def lookup(self, value: ir.Value | None) -> Any:
        if value is None:
            return None
        if value not in self.values:
            if value.const_value is None:
                raise ModelError(f"nothing before it provides '{value.name}'")
            self.values[value] = ops.constant(_array(value.const_value))
        return self.values[value]

    def _import(self, node: ir.Node) -> None:
        inputs = [self.lookup(value) for value in node.inputs]
        while inputs and inputs[-1] is None:
            inputs.pop()
        attributes = self._attributes_of(node)
        domain = functions.domain_of(node)
        opset = self.opsets.get(domain, 1)
        used = tuple(bool(value.uses()) or value.is_graph_output() for value in node.outputs)
        if (operator := self.table.get((domain, node.op_type))) is not None:
            keywords = {name: self._as_keyword(attribute) for name, attribute in attributes.items()}
            results = call(operator, Site(current_scope().origins[0], node.op_type, opset, used), inputs, keywords)
        elif (function := self.model.functions.get(node.op_identifier())) is not None:
            results = self._inline(function, inputs, attributes, is_standard_body=False)
        elif functions.schema_with_body(domain, node.op_type, opset):
            body = functions.standard_body(node, opset, inputs, attributes)
            results = self._inline(body, inputs, attributes, is_standard_body=True)
        else:
            raise ModelError(f"it needs the operator {node.op_type}, which is not supported")
        if any(used[len(results) :]):
            raise ModelError(f"only its first {len(results)} of {len(used)} outputs are supported")
        for x in (result for result in results if isinstance(result, Tensor)):
            refuse_huge("its result", (max(lowest(extent), 0) for extent in x.shape))
        self.values.update(zip(node.outputs, results, strict=False))

    def _attributes_of(self, node: ir.Node) -> dict[str, ir.Attr]:
        found = {
            name: self.attributes.get(attribute.ref_attr_name or "") if attribute.is_ref() else attribute
            for name, attribute in node.attributes.items()
        }
        return {
            name: ir.Attr(name, each.type, each.value)
            for name, each in found.items()
            if each and each.value is not None
        }

    def _as_keyword(self, attribute: ir.Attr) -> Any:
        if attribute.type == ir.AttributeType.GRAPH:
            return Subgraph(attribute.value, self._run_subgraph)
        if attribute.type == ir.AttributeType.TENSOR:
            return _array(attribute.value)
        return list(attribute.value) if isinstance(attribute.value, list | tuple) else attribute.value

    def _run_subgraph(self, graph: ir.Graph, inputs: Sequence[Any]) -> list[Any]:
        if len(inputs) != len(graph.inputs):
            raise ModelError(f"its graph '{graph.name}' has {len(graph.inputs)} inputs, but needs {len(inputs)}")
        return replace(self, values=self.values.new_child())._enter(graph, inputs)

    def _inline(
        self, function: ir.Function, inputs: Sequence[Any], attributes: Mapping[str, ir.Attr], is_standard_body: bool
    ) -> list[Any]:
        inner = replace(
            self,
            opsets={**self.opsets, **function.opset_imports},
            values=ChainMap(),
            attributes={**function.attributes, **attributes},
            callers=current_scope().origins,
            is_standard_body=is_standard_body,
        )
        return inner._enter(function.graph, [*inputs, *[None] * (len(function.inputs) - len(inputs))])

    def _enter(self, graph: ir.Graph, inputs: Sequence[Any]) -> list[Any]:
        self.values.update(zip(graph.inputs, inputs, strict=True))
        self.run(graph)
        return [self.lookup(value) for value in graph.outputs]


def _array(tensor: ir.TensorProtocol) -> np.ndarray:
    dtype_of(tensor.dtype)
    return tensor.numpy()
