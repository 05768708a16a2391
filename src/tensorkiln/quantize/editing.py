"""Reading constants from a graph, and adding nodes to it."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.network import graphs


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.domain in ("", "ai.onnx") and node.op_type in op_types


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def name_of(entity: ir.Value | ir.Node | None) -> str:
    return (entity.name or "") if entity is not None else ""


def operand(node: ir.Node, place: int) -> ir.Value | None:
    return node.inputs[place] if place < len(node.inputs) else None


def set_operand(node: ir.Node, place: int, value: ir.Value) -> None:
    if place >= len(node.inputs):
        node.resize_inputs(place + 1)
    node.replace_input_with(place, value)


def only_reader(value: ir.Value) -> ir.Node | None:
    uses = list(value.uses())
    is_alone = len(uses) == 1 and not value.is_graph_output() and uses[0].node.graph is value.graph
    return uses[0].node if is_alone else None


def constant(value: ir.Value | None) -> np.ndarray | None:
    """The content of a weight, also through the nodes that exporters leave between it and its reader."""
    if value is None or (node := value.producer()) is None:
        return None if value is None or value.const_value is None else value.const_value.numpy()
    if is_op(node, "Constant"):
        return attribute(node, "value").numpy() if "value" in node.attributes else None
    if not is_op(node, "Identity", "Transpose", "Reshape", "Cast") or (source := constant(node.inputs[0])) is None:
        return None
    match node.op_type:
        case "Transpose":
            return source.transpose(attribute(node, "perm"))
        case "Cast":
            return source.astype(np.float32) if attribute(node, "to") == ir.DataType.FLOAT else None
        case "Reshape":
            shape = constant(operand(node, 1))
            return source.reshape(shape) if shape is not None and shape.all() else None
    return source


def bias_reader(value: ir.Value) -> tuple[ir.Node, int] | None:
    """The only node that reads `value`, if its other operand is a constant, and that operand's place."""
    reader = only_reader(value)
    if reader is None or len(reader.inputs) != 2:
        return None
    place = 1 if reader.inputs[0] is value else 0
    return None if constant(reader.inputs[place]) is None else (reader, place)


class Editor:
    """Changes a copy of a model. New nodes may come in any order."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model.clone()
        self.graph = self.model.graph
        self.nodes = {name_of(node): node for node in self.graph}
        self.values = {name_of(value): value for value in graphs.values_of(self.graph)}
        self._names = graphs.Names([*map(name_of, graphs.all_values(model)), *map(name_of, graphs.all_nodes(model))])

    def fresh(self, stem: str) -> str:
        return self._names.fresh(stem)

    def weight(self, name: str, array: np.ndarray) -> ir.Value:
        tensor = ir.tensor(np.asarray(array, order="C"), name=self.fresh(name))
        value = ir.val(tensor.name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def add(self, op_type: str, name: str, *inputs: Any, into: ir.Graph | None = None, **attributes: Any) -> ir.Value:
        """The new node and its output are both called `name`, or nearly so."""
        name = self.fresh(name)
        node = ir.node(op_type, inputs, attributes, outputs=[ir.Value(name=name)], name=name)
        (self.graph if into is None else into).append(node)
        return node.outputs[0]

    def take_over(self, old: ir.Value, new: ir.Value) -> None:
        """`new` gets the name and the readers of `old`, except its own producer."""
        for reader, place in list(old.uses()):
            if reader is not new.producer():
                reader.replace_input_with(place, new)
        old.name, new.name = new.name, old.name
        new.type, new.shape = old.type, old.shape
        self.values[name_of(new)] = new
        for place, output in enumerate(self.graph.outputs):
            if output is old:
                self.graph.outputs[place] = new

    def finished(self) -> ir.Model:
        graphs.remove_unused(self.graph)
        graphs.normalize(self.model)
        return self.model


def with_outputs(model: ir.Model, names: list[str]) -> ir.Model:
    """A copy that gives these float tensors alone."""
    editor = Editor(model)
    outputs = [editor.values[name] for name in names]
    for value in outputs:
        value.type = value.type or ir.TensorType(ir.DataType.FLOAT)
    editor.graph.outputs[:] = outputs
    return editor.finished()
