"""LSTM, GRU and RNN: one matrix product for the inputs of all steps, and then one kernel for all the steps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tensorkiln.compiler.graph import dtypes, ops
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.importer.arguments import choice, fixed, full
from tensorkiln.compiler.importer.operators.running import checked
from tensorkiln.compiler.importer.recurrence import Cell, recur
from tensorkiln.compiler.importer.registry import operator
from tensorkiln.errors import ModelError

# The defaults of each activation's alpha and beta, as far as it takes them.
ACTIVATIONS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(["sigmoid", "tanh", "relu", "softsign", "softplus"], ()),
    "affine": (1.0, 0.0),
    "elu": (1.0,),
    "hardsigmoid": (0.2, 0.5),
    "leakyrelu": (0.01,),
    "scaledtanh": (1.0, 1.0),
    "thresholdedrelu": (1.0,),
}


@dataclass(frozen=True)
class Attributes:
    """Those that the three operators share."""

    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    activations: Sequence[str] = ()
    clip: float = 0.0
    direction: str = "forward"
    hidden_size: int | None = None
    layout: int = 0

    def cells(self, kind: str, defaults: list[str]) -> list[Cell]:
        """One for each direction."""
        choice("direction", self.direction, ["forward", "reverse", "bidirectional"])
        count = len(defaults) * (2 if self.direction == "bidirectional" else 1)
        names = [name.lower() for name in self.activations or defaults * 2][:count]
        if len(names) < count:
            raise ModelError(f"it needs {count} activations, but has {len(names)}")
        given = [iter(self.activation_alpha), iter(self.activation_beta)]
        functions = []
        for name in names:
            own = ACTIVATIONS[choice("activation", name, ACTIVATIONS)]
            alpha, beta, *_ = *(float(next(each, default)) for each, default in zip(given, own, strict=False)), 0.0, 0.0
            functions.append((name, alpha, beta))
        clip = float(self.clip) if 0 < self.clip < math.inf else 0.0
        return [Cell(kind, clip, tuple(functions[at : at + len(defaults)])) for at in range(0, count, len(defaults))]


@operator("RNN")
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:
    shared = Attributes(**attributes)
    w, r, input_bias, state_bias = _by_gate(x, w, r, b, 1)
    return _layer(shared, shared.cells("rnn", ["tanh"]), x, w, r, input_bias + state_bias, lengths, h)[:2]


@operator("GRU")
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    def for_input(gates: Tensor) -> Tensor:
        return ops.pad(gates, [0, 0, 0, 0], [0, 1, 0, 0])

    def for_state(gates: Tensor) -> Tensor:
        """The candidate's part from the state gets a fourth gate, since the reset applies to it alone."""
        candidate = ops.pad(ops.narrow(gates, 1, 2, 1), [0, 1, 0, 0], [0, 0, 0, 0])
        return ops.concat([ops.narrow(gates, 1, 0, 2), candidate], 1)

    shared = Attributes(**attributes)
    cells = shared.cells("gru" if linear_before_reset else "gru_reset_first", ["sigmoid", "tanh"])
    w, r, input_bias, state_bias = _by_gate(x, w, r, b, 3)
    bias = for_input(input_bias) + for_state(state_bias)
    return _layer(shared, cells, x, for_input(w), for_state(r), bias, lengths, h)[:2]


@operator("LSTM")
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    shared = Attributes(**attributes)
    cells = shared.cells("lstm_coupled" if input_forget else "lstm", ["sigmoid", "tanh", "tanh"])
    w, r, input_bias, state_bias = _by_gate(x, w, r, b, 4)
    return _layer(shared, cells, x, w, r, input_bias + state_bias, lengths, h, c, peepholes)


def _by_gate(x: Tensor, w: Tensor, r: Tensor, b: Tensor | None, gates: int) -> list[Tensor]:
    """Both weights and both biases, as [directions, gates, hidden, depth]."""
    directions, hidden = r.shape[0], fixed(r.shape[2], "the hidden size")
    b = full([directions, 2 * gates * hidden], 0, x.dtype) if b is None else b
    b = ops.reshape(b, [directions, 2 * gates, hidden, 1])
    weights = [ops.reshape(each, [directions, gates, hidden, each.shape[2]]) for each in (w, r)]
    return [*weights, ops.narrow(b, 1, 0, gates), ops.narrow(b, 1, gates, gates)]


def _layer(
    shared: Attributes,
    cells: list[Cell],
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor,
    lengths: Tensor | None,
    h: Tensor | None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
) -> list[Tensor]:
    def swapped(tensor: Tensor) -> Tensor:
        return ops.move_axis(tensor, 0, 1) if shared.layout else tensor

    def state(given: Tensor | None) -> Tensor:
        if given is None:
            return full([directions, batch, hidden], 0, x.dtype)
        for actual, expected in zip(swapped(given).shape, (directions, batch, hidden), strict=True):
            ops.require_equal(actual, expected, "the sizes of the initial state and those that the layer implies")
        return ops.assume_shape(swapped(given), [directions, batch, hidden])

    steps, batch, depth = (x := swapped(x)).shape
    directions, gates, hidden, _ = r.shape
    ops.require_equal(directions, len(cells), "the directions of the weights and of the node")
    ops.require_equal(hidden, shared.hidden_size or hidden, "the hidden sizes of the weights and of the node")
    # A unit's gates lie side by side, so that a tile of columns holds whole units.
    width = directions * hidden * gates
    w, bias = (ops.reshape(ops.transpose(each, [3, 0, 2, 1]), [each.shape[3], width]) for each in (w, bias))
    projected = ops.matmul(ops.reshape(x, [steps * batch, depth]), w) + bias
    if lengths is not None:
        lengths = checked(ops.cast(ops.reshape(lengths, [batch]), dtypes.INT64), steps + 1)
    y, *states = recur(
        cells,
        shared.direction == "reverse",
        ops.reshape(projected, [steps, batch, directions, hidden * gates]),
        ops.reshape(ops.transpose(r, [0, 3, 2, 1]), [directions, hidden, hidden * gates]),
        [state(h), state(c)],
        lengths,
        None if peepholes is None else ops.reshape(peepholes, [directions, 3, hidden]),
    )
    if lengths is not None:
        states = [ops.apply("where", ops.reshape(lengths, [batch, 1]) > 0, each, 0) for each in states]
    results = [ops.transpose(y, [1, 0, 2, 3] if shared.layout else [0, 2, 1, 3]), *map(swapped, states)]
    return [ops.cast(each, x.dtype) for each in results]
