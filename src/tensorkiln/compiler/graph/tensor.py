"""Tensors, graphs of them, and the scope in which a graph is being built."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tensorkiln.compiler.graph.primitives import Constant, Op
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Shape, Size

_serials = itertools.count()


@dataclass(frozen=True)
class Scope:
    origins: tuple[str, ...] = ()  # the model's nodes that new tensors stand for
    effects: list[Tensor] = field(default_factory=list)
    symbol_numbers: Iterator[int] = field(default_factory=itertools.count)


_scope: ContextVar[Scope] = ContextVar("scope")


def current_scope() -> Scope:
    return _scope.get(None) or Scope()


@contextmanager
def scope(**changes: Any) -> Iterator[Scope]:
    """Build inside the current scope with some of its fields changed. `effects=[]` begins a graph."""
    token = _scope.set(replace(current_scope(), **changes))
    try:
        yield _scope.get()
    finally:
        _scope.reset(token)


def origins_of(tensors: Iterable[Tensor]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for tensor in tensors for name in tensor.origins))


def _operator(function: str, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def apply(self: Tensor, other: Any) -> Tensor:
        from tensorkiln.compiler.graph.maths import apply

        return apply(function, other, self) if reflected else apply(function, self, other)

    return apply


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """An operation and its result. Serials rise along every edge, so sorting by them gives an order to run in."""

    op: Op
    inputs: tuple[Tensor, ...]
    shape: Shape
    dtype: np.dtype
    origins: tuple[str, ...] = field(default_factory=lambda: current_scope().origins)
    serial: int = field(default_factory=lambda: next(_serials), init=False)

    __array_ufunc__ = None  # so that `array * tensor` comes to us

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __lt__, __gt__ = _operator("less"), _operator("less", reflected=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", reflected=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")

    def __neg__(self) -> Tensor:
        return self * -1

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return sizes.product(self.shape)

    @property
    def value(self) -> np.ndarray | None:
        """The numbers in a constant; None for anything else, and for a constant that holds open sizes."""
        return self.op.value if isinstance(self.op, Constant) and self.op.value.dtype != object else None

    def __repr__(self) -> str:
        operands = ", ".join(f"%{tensor.serial}" for tensor in self.inputs)
        label = getattr(self.op, "function", None) or type(self.op).__name__
        return f"%{self.serial} = {label}({operands}) {self.dtype}{list(self.shape)}"


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    effects: tuple[Tensor, ...] = ()  # what binds or checks sizes, and so must run although no tensor reads it

    def tensors(self) -> list[Tensor]:
        """All that the graph needs, in an order to run in."""
        return ancestors((*self.inputs, *self.outputs, *self.effects))

    def users(self) -> dict[Tensor, list[Tensor | None]]:
        """The distinct readers of each tensor. None stands for the graph's caller."""
        users: dict[Tensor, list[Tensor | None]] = {}
        for tensor in self.tensors():
            users[tensor] = []
            for operand in dict.fromkeys(tensor.inputs):
                users[operand].append(tensor)
        for output in dict.fromkeys(self.outputs):
            users[output].append(None)
        return users

    def rewritten(self, rule: Callable[[Tensor, Tensor], Tensor | None]) -> Graph:
        """A new graph, where `rule(tensor, original)` may replace each tensor, whose inputs are already new."""
        new: dict[Tensor, Tensor] = {}
        for original in self.tensors():
            tensor = replace(original, inputs=tuple(new[operand] for operand in original.inputs))
            with scope(origins=original.origins):
                new[original] = rule(tensor, original) or tensor
        return Graph(*(tuple(new[tensor] for tensor in part) for part in (self.inputs, self.outputs, self.effects)))


def ancestors(roots: Sequence[Tensor], stop: Callable[[Tensor], bool] = lambda tensor: False) -> list[Tensor]:
    """`roots` and all that they read, in an order to run in, without looking behind tensors where `stop` holds."""
    seen, pending = set(roots), list(roots)
    while pending:
        tensor = pending.pop()
        for operand in () if stop(tensor) else tensor.inputs:
            if operand not in seen:
                seen.add(operand)
                pending.append(operand)
    return sorted(seen, key=lambda tensor: tensor.serial)
