"""Choose and launch the kernel that runs the steps of a recurrent layer. Its module describes the layouts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tensorkiln.compiler.graph import dtypes, ops
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.importer.launching import covering, launch
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Size

WEIGHTS_IN_REGISTERS = 1 << 14  # of one program
# Up to this batch, each sequence reads the weights for itself. Beyond it, tensor cores take 16 or more at once.
FEW_SEQUENCES = 4
ENOUGH_PROGRAMS, MOST_PROGRAMS = 128, 1024


@dataclass(frozen=True)
class Cell:
    kind: str
    clip: float
    activations: tuple[tuple[str, float, float], ...]  # name, alpha and beta

    def flat(self) -> tuple[Any, ...]:
        return (self.kind, self.clip, *(part for activation in self.activations for part in activation))


def recur(
    cells: Sequence[Cell],
    is_reversed: bool,
    projected: Tensor,
    weights: Tensor,
    states: Sequence[Tensor],
    lengths: Tensor | None,
    peepholes: Tensor | None,
) -> list[Tensor]:
    """All outputs, and the last h and c. With two cells, the second goes backward."""

    def one_way(at: int) -> list[Tensor]:
        own_weights, *own_states = (ops.narrow(each, 0, at, 1) for each in (weights, *states))
        own_peepholes = peepholes and ops.narrow(peepholes, 0, at, 1)
        inputs = ops.narrow(projected, 2, at, 1)
        return recur([cells[at]], at == 1, inputs, own_weights, own_states, lengths, own_peepholes)

    if cells[0] != cells[-1]:
        return [ops.concat(both, axis) for *both, axis in zip(one_way(0), one_way(1), (2, 0, 0), strict=True)]
    steps, batch, directions, _ = projected.shape
    hidden, width = map(sizes.highest, weights.shape[1:])
    slots, dtype = width // hidden, dtypes.computed_as(projected.dtype)
    turns = 2 if cells[0].kind == "gru_reset_first" else 1
    layer = (directions, hidden, slots, turns, int(is_reversed), lengths is not None, peepholes is not None)
    inputs = [projected, weights, *states, lengths or ops.constant([0]), peepholes or ops.constant([0], dtype)]
    results = [((steps, batch, directions, hidden), dtype), *[(states[0].shape, dtype)] * 2]
    arguments = [steps, batch, layer, cells[0].flat()]

    units = covering(hidden)
    if units * units * slots <= WEIGHTS_IN_REGISTERS:
        warps = covering(units * units * slots // 2048, 1, 8)
        grid = [batch, directions]
        return launch("recurrence.recur_alone", inputs, results, grid=grid, arguments=[*arguments, units], warps=warps)
    rows, columns, depth = _tile(batch if dtype == dtypes.FLOAT32 else 1, sizes.highest(directions), hidden, width)
    teams = sizes.ceil_div(batch, rows) * directions
    return launch(
        "recurrence.recur_together",
        inputs,
        [*results, ((2, *states[0].shape), dtype)],
        factors=[1],
        counters=1 + sizes.highest(teams),
        # Twice the tasks of a turn: while one half works, the other fetches its inputs and weights.
        grid=[sizes.minimum(2 * teams * sizes.ceil_div(width, columns), MOST_PROGRAMS)],
        arguments=[*arguments, rows, columns // slots, depth, "tf32x3"],
        warps=8 if rows == 1 else 4,
    )[:3]


def _tile(batch: Size, directions: int, hidden: int, width: int) -> tuple[int, int, int]:
    """The rows and columns of a task, and how much of the hidden state it takes at once."""
    usual = sizes.typical(batch)
    if usual <= FEW_SEQUENCES:
        depth = covering(hidden, most=1024)
        return 1, min(WEIGHTS_IN_REGISTERS // depth, 32), depth
    for rows, columns in [(64, 64), (32, 64), (32, 32)]:
        if rows <= usual and usual // rows * directions * width // columns >= ENOUGH_PROGRAMS:
            return rows, columns, 32
    return 16, 32, 64
