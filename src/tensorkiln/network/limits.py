"""Limits far above real use, so that a small broken file can't take hours or all the memory."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cache

import onnx
import onnx_ir as ir

from tensorkiln.errors import ModelError

MOST_NODES = 2_000_000
DEEPEST_CALLS = 64
DEEPEST_GRAPHS = 16  # with the libraries of Python 3.10, a build for the CPU takes minutes at 24
MOST_ELEMENTS = 1 << 40
MOST_PIECES = 1 << 16

TOO_DEEP = f"has branches or loops that are nested more than {DEEPEST_GRAPHS} deep"


def refuse_deep_graphs(proto: onnx.ModelProto) -> None:
    level = [proto.graph, *proto.functions]
    for _ in range(DEEPEST_GRAPHS + 1):
        attributes = (attribute for graph in level for node in graph.node for attribute in node.attribute)
        level = [graph for each in attributes for graph in ([each.g] if each.HasField("g") else each.graphs)]
    if level:
        raise ModelError(f"The model {TOO_DEEP}.")


def refuse_overgrown(model: ir.Model) -> None:
    """A few functions that each call the next twice would take forever to inline."""

    @cache
    def count(graph: ir.Graph, depth: int) -> int:
        if depth > DEEPEST_CALLS:
            raise ModelError(f"The model's functions are nested more than {DEEPEST_CALLS} deep, or call themselves.")
        called = (model.functions.get(node.op_identifier()) for node in graph.all_nodes())
        return sum(1 if function is None else 1 + count(function.graph, depth + 1) for function in called)

    if (total := count(model.graph, 0)) > MOST_NODES:
        raise ModelError(
            f"Expected up to {MOST_NODES:,} nodes, but with its functions inlined the model has {total:,}."
        )


def refuse_huge(what: str, shape: Iterable[int]) -> None:
    if (count := math.prod(shape)) > MOST_ELEMENTS:
        raise ModelError(f"{what} has {count:,} elements, and a tensor may have up to {MOST_ELEMENTS:,}")
