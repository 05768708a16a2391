"""Walk graphs, and bring them to the one form that later steps rely on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from tensorkiln.errors import ModelError
from tensorkiln.network.limits import refuse_huge, refuse_overgrown

_LONGEST_FOLLOWED = 1 << 20


class Names:
    """Hands out names that are not yet taken."""

    def __init__(self, taken: Iterable[str | None]) -> None:
        self.taken = set(taken)
        self._counts: Counter[str] = Counter()

    def fresh(self, stem: str) -> str:
        name = self.unused(stem)
        self.taken.add(name)
        return name

    def unused(self, stem: str) -> str:
        name = stem
        while name in self.taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        return name


def all_graphs(model: ir.Model) -> Iterator[ir.Graph]:
    """The main graph, the bodies of local functions, and every graph nested in them."""
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        yield root
        yield from root.subgraphs()


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    return (node for graph in all_graphs(model) for node in graph)


def values_of(graph: ir.Graph) -> Iterator[ir.Value]:
    yield from graph.inputs
    yield from graph.initializers.values()
    yield from (value for node in graph for value in node.outputs)


def all_values(model: ir.Model) -> Iterator[ir.Value]:
    return (value for graph in all_graphs(model) for value in values_of(graph))


def _reachable(starts: Iterable[ir.Node], neighbours: Callable[[ir.Node], Iterable[ir.Node]]) -> set[ir.Node]:
    found = set(starts)
    pending = list(found)
    while pending:
        new = set(neighbours(pending.pop())) - found
        found |= new
        pending += new
    return found


def upstream(*values: ir.Value) -> set[ir.Node]:
    """The nodes that `values` are computed by, with those in their branches and loop bodies."""

    def needed_by(node: ir.Node) -> Iterator[ir.Node]:
        yield from node.predecessors()
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.GRAPH:
                yield from attribute.value
                yield from _producers(attribute.value.outputs)

    return _reachable(_producers(values), needed_by)


def _producers(values: Iterable[ir.Value]) -> list[ir.Node]:
    return [node for value in values if (node := value.producer()) is not None]


def infer_shapes(model: ir.Model) -> None:
    """Record the types and shapes that ONNX can work out."""
    trial = model.clone()
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(trial)
    shapes = {value.name: value.shape for value in all_values(trial) if value.shape and value.shape.is_static()}
    for name, shape in shapes.items():
        refuse_huge(f"Tensor '{name}'", shape.numpy())
    # To follow computed shapes, ONNX keeps a record for every element of every vector.
    is_affordable = all(len(shape) > 1 or shape.numpy()[0] <= _LONGEST_FOLLOWED for shape in shapes.values())
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=is_affordable)(model)


def forget_shapes(nodes: Iterable[ir.Node]) -> None:
    """Drop the recorded shapes of all that follows from `nodes`."""
    for node in _reachable(nodes, ir.Node.successors):
        for value in node.outputs:
            value.shape = None


def remove_unused(graph: ir.Graph) -> None:
    needed = upstream(*graph.outputs)
    for node in [node for node in graph if node not in needed]:
        for place in range(len(node.inputs)):
            node.replace_input_with(place, None)
        graph.remove(node)
    read = {value for node in needed for value in node.inputs}
    for name, value in list(graph.initializers.items()):
        if value not in read and not value.is_graph_output():
            del graph.initializers[name]


def normalize(model: ir.Model) -> None:
    """Afterwards weights are no inputs, nodes are in order with names of their own, and every tensor has a source."""
    refuse_overgrown(model)
    if "ai.onnx" in model.opset_imports:
        model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx"))
    # IR 3 demands that weights are listed as inputs too.
    model.ir_version = max(model.ir_version, 4)
    for graph in all_graphs(model):
        if any(value.is_initializer() for value in graph.inputs):
            graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    _name_nodes(model)
    for graph in all_graphs(model):
        _check(graph)
    _sort(model.graph)


def _sort(graph: ir.Graph) -> None:
    positions = {node: position for position, node in enumerate(graph.all_nodes())}
    if all(positions.get(before, -1) < place for node, place in positions.items() for before in node.predecessors()):
        return
    try:
        graph.sort()
    except ValueError as error:
        raise ModelError("The model's nodes form a cycle: one of them needs its own output.") from error


def _name_nodes(model: ir.Model) -> None:
    names = Names(node.name for node in all_nodes(model))
    seen = set()
    for position, node in enumerate(all_nodes(model)):
        if not node.name or node.name in seen:
            node.name = names.fresh(node.name or f"{node.op_type}_{position}")
        seen.add(node.name)


def _check(graph: ir.Graph) -> None:
    def is_missing(value: ir.Value) -> bool:
        return not (value.producer() or value.is_graph_input() or value.is_initializer())

    for node in graph:
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.UNDEFINED:
                raise ModelError(f"Attribute '{attribute.name}' of node '{node.name}' has no type.")
        for value in filter(is_missing, filter(None, node.inputs)):
            raise ModelError(f"Node '{node.name}' reads '{value.name}', which no node, input or weight provides.")
    for value in filter(is_missing, graph.outputs):
        raise ModelError(f"No node, input or weight provides the output '{value.name}'.")
