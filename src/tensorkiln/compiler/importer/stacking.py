"""Loops that the host drives, whose turns give values of sizes that data decides, or append them to a carried one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from tensorkiln.compiler.graph import dtypes, ops
from tensorkiln.compiler.graph.control import is_set_after
from tensorkiln.compiler.graph.tensor import Tensor, current_scope
from tensorkiln.compiler.importer.arguments import axis_of, full, replaced
from tensorkiln.compiler.importer.operators.gathers import take
from tensorkiln.compiler.importer.scans import true_positions
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Size

# Given the turn and the carried values: whether to go on, the next carried values, and those to stack.
Body = Callable[[Size, Sequence[Any]], tuple[Size, Sequence[Any], Sequence[Tensor]]]


def appended_values(body: ir.Graph) -> dict[int, int]:
    """By place, the axes of the carried values that a Loop's body uses only as in `all = concat(all, new)`."""
    found = {}
    for place, (before, after) in enumerate(zip(body.inputs[2:], body.outputs[1:], strict=False)):
        node = _sole_reader(before)
        while node is not None and node.op_type in ("Identity", "Cast") and _keeps_type(node):
            node = _sole_reader(before := node.outputs[0])
        if node is None or node.op_type != "Concat" or (node.inputs[0], node.outputs[0]) != (before, after):
            continue
        if node.graph is body and len(node.inputs) > 1 and not after.uses() and body.outputs.count(after) == 1:
            found[place] = node.attributes.get_int("axis", 0)
    return found


def _sole_reader(value: ir.Value) -> ir.Node | None:
    uses = list(value.uses())
    return uses[0].node if len(uses) == 1 and not value.is_graph_output() and not uses[0].node.domain else None


def _keeps_type(node: ir.Node) -> bool:
    """A carried value ends a turn with the type that it began with, so only a second cast could change it."""
    source = node.inputs[0]
    return node.op_type == "Identity" or (source is not None and source.is_graph_input())


def driven(
    trips: Size, first: Size, initial: Sequence[Tensor], body: Body, appended: Mapping[int, int]
) -> list[Tensor]:
    """As `ops.loop`. Appended values are stacked instead. A size that varies is padded to its bound, and stacked."""
    kept = [place for place in range(len(initial)) if place not in appended]
    padded_axes: list[list[int]] = []

    def turn(number: Size, carried: Sequence[Tensor]) -> tuple[Size, Sequence[Tensor], Sequence[Tensor]]:
        # A concat drops an empty vector, which leaves only what is new.
        given = {place: full([0], 0, initial[place].dtype) for place in appended}
        given.update(zip(kept, carried, strict=True))
        again, following, stacked = body(number, [given[place] for place in range(len(initial))])
        pieces = [
            ops.move_axis(following[place], axis_of(axis, following[place].rank), 0) for place, axis in appended.items()
        ]
        stacks, extents = [], []
        for place, x in enumerate([*pieces, *stacked]):
            is_piece = place < len(pieces)
            axes = [axis for axis, extent in enumerate(x.shape) if is_set_after(extent, number, inclusive=is_piece)]
            room = [sizes.highest(extent) - extent if axis in axes else 0 for axis, extent in enumerate(x.shape)]
            stacks.append(ops.pad(x, [0] * x.rank, room))
            extents += [ops.scalar(x.shape[axis]) for axis in axes]
            padded_axes.append(axes)
        return again, [following[place] for place in kept], [*stacks, *extents]

    results = iter(ops.loop(trips, first, [initial[place] for place in kept], turn))
    last = {place: next(results) for place in kept}
    stacks = [next(results) for _ in padded_axes]
    lengths = [{axis + 1: next(results) for axis in axes} for axes in padded_axes]
    for (place, axis), stack, own in zip(appended.items(), stacks, lengths, strict=False):
        last[place] = _joined(initial[place], stack, own, axis % (stack.rank - 1))
    scanned = map(_trimmed, stacks[len(appended) :], lengths[len(appended) :])
    return [*(last[place] for place in sorted(last)), *scanned]


def _trimmed(stack: Tensor, lengths: Mapping[int, Tensor], known: Sequence[Size] = ()) -> Tensor:
    """Without the padding. `lengths` has, by axis, the size at each turn, and `known` may say what that must be."""
    what = f"a size of the values that {current_scope().origins[0]!r} collects"
    for axis, each in lengths.items():
        longest = ops.apply("max", ops.reduce("max", each, [0]), 0)
        length = known[axis] if known else ops.read_size(longest, 0, sizes.highest(stack.shape[axis]), what)
        misfits = ops.reduce("add", ops.cast(ops.apply("equal", each, length) ^ True, dtypes.INT32), [0])
        ops.check(misfits > 0, f"{what} differs between turns")
        stack = ops.view(stack, replaced(stack.shape, axis, length), lambda *index: index, fill=0)
    return stack


def _joined(initial: Tensor, stack: Tensor, lengths: Mapping[int, Tensor], axis: int) -> Tensor:
    """From a stack of [turns, the axis to append along, the other axes]."""
    known = () if initial.shape == (0,) else (0, *ops.move_axis(initial, axis, 0).shape)
    stack = _trimmed(stack, {other: each for other, each in lengths.items() if other != 1}, known)
    turns, longest, *rest = stack.shape
    rows = ops.reshape(stack, [turns * longest, *rest])
    if 1 in lengths:
        is_given = ops.positions([1, longest], 1) < ops.reshape(lengths[1], [turns, 1])
        places = true_positions(ops.reshape(is_given, [turns * longest]), "the length of what a loop appends")
        rows = take(rows, places, 0, clamp=True)
    return ops.concat([initial, ops.move_axis(rows, 0, axis)], axis)
