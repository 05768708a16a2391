"""Loop and Scan. Short loops of a known length are unrolled; the host drives the others."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorkiln.compiler.graph import ops
from tensorkiln.compiler.graph.tensor import Tensor, current_scope, scope
from tensorkiln.compiler.importer.arguments import axis_of, full, known_values, size_list
from tensorkiln.compiler.importer.operators.branches import require, tensors_only, truth
from tensorkiln.compiler.importer.operators.running import flipped
from tensorkiln.compiler.importer.registry import Site, Subgraph, operator
from tensorkiln.compiler.importer.stacking import Body, appended_values, driven
from tensorkiln.errors import ModelError
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Size

# A loop is unrolled if that takes this few turns and nodes. One that can't be driven, because what it carries is a
# sequence or changes its shape, is unrolled further.
UNROLLED_TURNS, UNROLLED_NODES, MOST_UNROLLED_TURNS = 16, 512, 1024
# Stacks are allocated at their longest. A trip count that is data, or that may be over STATED_TURNS and so only
# stands for "no limit", leaves room for STACKED_TURNS.
STACKED_TURNS, STATED_TURNS = 1024, 1 << 20
ENDLESS = 1 << 62


@operator("Loop")
def loop(
    limit: Tensor | None = None, first: Tensor | None = None, *initial: Any, body: Subgraph, node: Site
) -> list[Any]:
    trips, is_stated = _trips(limit, node)
    appended = appended_values(body.graph)
    is_bounded = not is_stated and (len(body.graph.outputs) > 1 + len(initial) or bool(appended))

    def turn(number: Size, carried: Sequence[Any]) -> tuple[Size, Sequence[Any], Sequence[Tensor]]:
        if is_bounded and not isinstance(number, int):
            message = (
                f"{node.name!r} reaches turn {{left}}, but a loop with no fixed trip count stacks at most {{right}}"
            )
            require(number + 1, sizes.minimum(number + 1, STACKED_TURNS), message)
        again, *results = body(ops.scalar(number), ops.constant(True), *carried)
        return truth(again, node), results[: len(initial)], results[len(initial) :]

    trips = sizes.minimum(trips, STACKED_TURNS + 1) if is_bounded else trips
    return _repeat(trips, 1 if first is None else truth(first, node), initial, turn, body, appended)


def _trips(limit: Tensor | None, node: Site) -> tuple[Size, bool]:
    """The most turns, and whether that is a bound to allocate for."""
    if limit is None:
        return ENDLESS, False
    limit = ops.apply("min", ops.apply("max", ops.reshape(limit, [1]), 0), ENDLESS)
    (trips,) = size_list(limit, f"the trip count of {node.name!r}", [(0, ENDLESS)])
    return trips, known_values(limit) is not None and sizes.highest(trips) <= STATED_TURNS


@operator("Scan")
def scan(
    *inputs: Any,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    directions: Sequence[int] = (),
    node: Site,
) -> list[Tensor]:
    def over_time(values: Sequence[Tensor]) -> list[Tensor]:
        states, sequences = values[:-num_scan_inputs], list(values[-num_scan_inputs:])
        for at, axis in enumerate(scan_input_axes):
            sequences[at] = ops.move_axis(sequences[at], axis_of(axis, sequences[at].rank), 0)
        for at, is_reversed in enumerate(scan_input_directions or directions):
            sequences[at] = flipped(sequences[at], 0) if is_reversed else sequences[at]
        results = _over_slices(states, sequences, lambda values: body(*values), body)
        for at, is_reversed in enumerate(scan_output_directions, len(states)):
            results[at] = flipped(results[at], 0) if is_reversed else results[at]
        for at, axis in enumerate(scan_output_axes, len(states)):
            results[at] = ops.move_axis(results[at], 0, axis_of(axis, results[at].rank))
        return results

    if node.opset >= 9:
        return over_time(inputs)
    if inputs[0] is not None:
        raise ModelError("the input sequence_lens of opset 8 is not supported")
    return _over_slices([], inputs[1:], over_time, body)  # everything has a batch axis in front


def _over_slices(
    states: Sequence[Tensor], sequences: Sequence[Tensor], step: Callable[[list[Tensor]], list[Tensor]], graph: Subgraph
) -> list[Tensor]:
    def turn(number: Size, carried: Sequence[Tensor]) -> tuple[Size, Sequence[Tensor], Sequence[Tensor]]:
        slices = [ops.view(x, x.shape[1:], lambda *index: (number, *index)) for x in sequences]
        results = step([*carried, *slices])
        return 1, results[: len(states)], results[len(states) :]

    length = sequences[0].shape[0]
    for other in sequences[1:]:
        length = ops.require_equal(length, other.shape[0], "the lengths of the scanned inputs")
    return _repeat(length, 1, states, turn, graph, {})


def _repeat(
    trips: Size, first: Size, initial: Sequence[Any], body: Body, graph: Subgraph, appended: Mapping[int, int]
) -> list[Any]:
    nodes = sum(1 for _ in graph.graph.all_nodes())
    short = max(1, min(UNROLLED_TURNS, UNROLLED_NODES // max(nodes, 1)))
    if appended and isinstance(trips, int) and trips <= MOST_UNROLLED_TURNS:
        short = MOST_UNROLLED_TURNS  # so that the sizes of what it appends stay known
    if (results := _unrolled(trips, first, initial, body, short)) is not None:
        return results
    try:
        return driven(trips, first, tensors_only(list(initial)), body, appended)
    except ModelError:
        if (results := _unrolled(trips, first, initial, body, MOST_UNROLLED_TURNS)) is None:
            raise
        return results


def _unrolled(trips: Size, again: Size, carried: Sequence[Any], body: Body, most: int) -> list[Any] | None:
    """None unless the loop is known to end within `most` turns."""
    if not isinstance(trips, int) or most < trips <= STACKED_TURNS:
        return None
    turns: list[Sequence[Tensor]] = []
    with scope(effects=[]) as inner:
        while len(turns) < trips and again != 0:
            if again != 1 or len(turns) == most:
                return None
            again, carried, stacked = body(len(turns), carried)
            turns.append([ops.with_rank(x, x.rank + 1) for x in stacked])
    if not turns:
        with scope(effects=[]):
            _, _, stacked = body(0, carried)
        return [*carried, *(full([0, *x.shape], 0, x.dtype) for x in stacked)]
    current_scope().effects.extend(inner.effects)
    return [*carried, *(ops.concat(parts, 0) for parts in zip(*turns, strict=True))]
