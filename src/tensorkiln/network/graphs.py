"""Bring a graph to the one form that later steps rely on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from tensorkiln.errors import ModelError


class Names:
    """Hands out names that are not yet taken."""

    def __init__(self, taken: Iterable[str | None]) -> None:
        self.taken = set(taken)
        self._counts: Counter[str] = Counter()

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self.taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self.taken.add(name)
        return name


def all_graphs(model: ir.Model) -> Iterator[ir.Graph]:
    """The main graph, the bodies of local functions, and every graph nested in them."""
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        yield root
        yield from root.subgraphs()


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    return (node for graph in all_graphs(model) for node in graph)


def normalize(model: ir.Model) -> None:
    """Afterwards weights are no inputs, nodes are in order with names of their own, and every tensor has a source."""
    if "ai.onnx" in model.opset_imports:
        model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx"))
    # IR 3 demands that weights are listed as inputs too.
    model.ir_version = max(model.ir_version, 4)
    for graph in all_graphs(model):
        if any(value.is_initializer() for value in graph.inputs):
            graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    _name_nodes(model)
    for graph in all_graphs(model):
        _check_sources(graph)
    try:
        model.graph.sort()
    except ValueError as error:
        raise ModelError("The model's nodes form a cycle: one of them needs its own output.") from error


def _name_nodes(model: ir.Model) -> None:
    names = Names(node.name for node in all_nodes(model))
    seen = set()
    for position, node in enumerate(all_nodes(model)):
        if not node.name or node.name in seen:
            node.name = names.fresh(node.name or f"{node.op_type}_{position}")
        seen.add(node.name)


def _check_sources(graph: ir.Graph) -> None:
    def is_missing(value: ir.Value | None) -> bool:
        return value is not None and not (value.producer() or value.is_graph_input() or value.is_initializer())

    for node in graph:
        for value in filter(is_missing, node.inputs):
            raise ModelError(f"Node '{node.name}' reads '{value.name}', which no node, input or weight provides.")
    for value in filter(is_missing, graph.outputs):
        raise ModelError(f"No node, input or weight provides the output '{value.name}'.")
