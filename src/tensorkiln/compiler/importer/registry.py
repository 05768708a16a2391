"""The table of operators, and how their functions are called.

A function takes the node's inputs by position, None standing for one left out, and its attributes by keyword. With a
keyword `node`, it gets a `Site` too. It gives one result, or a list or tuple of them.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import onnx_ir as ir

from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.errors import ModelError

Operator = Callable[..., Any]
OperatorTable = Mapping[tuple[str, str], Operator]
F = TypeVar("F", bound=Operator)

# By domain and name.
OPERATORS: dict[tuple[str, str], Operator] = {}


@dataclass(frozen=True)
class TensorList:
    """An ONNX sequence, whose length is known when the engine is built."""

    items: tuple[Tensor, ...]


@dataclass(frozen=True)
class Site:
    """What a function may need to know about its node."""

    name: str
    op_type: str
    opset: int
    used: tuple[bool, ...]  # for each output, whether anything reads it

    def wants(self, output: int) -> bool:
        return output < len(self.used) and self.used[output]


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute. Each call imports it anew, on the given inputs, and it sees the enclosing graphs' tensors."""

    graph: ir.Graph
    run: Callable[[ir.Graph, Sequence[Any]], list[Any]]

    def __call__(self, *inputs: Any) -> list[Any]:
        return self.run(self.graph, inputs)


def operator(*names: str, domain: str = "") -> Callable[[F], F]:
    def register(function: F) -> F:
        for name in names:
            assert (domain, name) not in OPERATORS, f"{name} is defined twice"
            OPERATORS[domain, name] = function
        return function

    return register


def call(function: Operator, site: Site, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[Any]:
    signature = _signature(function)
    parameters = signature.parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in attributes:
            if name not in parameters or name == "node":
                raise ModelError(f"the attribute '{name}' is not supported")
    keywords = {**attributes, "node": site} if "node" in parameters else attributes
    try:
        signature.bind(*inputs, **keywords)
    except TypeError as error:
        raise ModelError(f"its inputs and attributes don't fit the operator: {error}") from None
    results = function(*inputs, **keywords)
    return list(results) if isinstance(results, list | tuple) else [results]


@cache
def _signature(function: Operator) -> inspect.Signature:
    return inspect.signature(function)
