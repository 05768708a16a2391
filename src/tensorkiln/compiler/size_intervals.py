"""Parts a profile's ranges into intervals that each get their own kernels, and joins their programs into one."""

from __future__ import annotations

import functools
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from tensorkiln.compiler.graph.primitives import View
from tensorkiln.compiler.graph.tensor import Graph
from tensorkiln.errors import ModelError
from tensorkiln.plan import sizes
from tensorkiln.plan.program import If, Program, TensorSpec
from tensorkiln.plan.sizes import Atom, Size

Inputs = tuple[TensorSpec, ...]
Point = Mapping[str, int]  # a value for each open size

_LEAST_RATIO = 4  # of the work, between sizes that each get kernels
_MOST_TIMED_ELEMENTS = 1 << 28  # in one tensor. The GPU is full long before, so larger ones would only take longer.
# Where between two tuned sizes the larger one's kernels take over, on a log scale. That is before the middle, since
# small tiles and split sums lose more above their size than large tiles do below theirs.
_HANDOVER = 0.4


@dataclass(frozen=True)
class Interval:
    """It runs if its condition is not 0 and no earlier one has run."""

    condition: Size
    inputs: Inputs  # their symbols have the interval's own typical values and upper bounds
    graph: Graph


def find_intervals(
    inputs: Inputs, graph: Graph, tunable: Collection[str], import_for: Callable[[Inputs], Graph]
) -> list[Interval]:
    """From the least work to the most. `graph` is that of `inputs`, and only the `tunable` sizes leave their opt."""
    symbols = _symbols(spec.shape for spec in inputs)
    works = list(dict.fromkeys(sizes.product(spec.shape) for spec in inputs))
    usual = {x.name: x.typical for x in symbols}
    least = usual | {x.name: min(max(x.low, 1), x.typical) for x in symbols if x.name in tunable}
    most = _timeable(usual | {x.name: x.high for x in symbols if x.name in tunable}, usual, graph)

    # Which input sets a kernel's work is unknown, so a run leaves opt's kernels only if the inputs agree.
    conditions: list[tuple[Point, Size]] = []
    if _growing(works, least, usual):
        conditions.append((least, functools.reduce(sizes.minimum, (_is_near(x, least, usual) for x in works))))
    if growing := _growing(works, usual, most):
        conditions += [(usual, sizes.total(_is_near(x, usual, most) for x in growing)), (most, 1)]
    else:
        conditions.append((usual, 1))

    def interval(point: Point, condition: Size) -> Interval:
        wide = _moved(inputs, point, {x.name: x.high for x in symbols})
        narrow = _moved(inputs, point, {x.name: _highest_within(x, condition, symbols) for x in symbols})
        # Tighter bounds allow more tactics. But they can also decide an `If`, or let a Squeeze drop an axis.
        with suppress(ModelError):
            if narrow != wide and _has_same_outputs(own := import_for(narrow), narrow, graph):
                return Interval(condition, narrow, own)
        return Interval(condition, wide, graph if wide == inputs else import_for(wide))

    return [interval(point, condition) for point, condition in conditions]


def joined(conditions: Sequence[Size], programs: Sequence[Program], inputs: Inputs, outputs: Inputs) -> Program:
    """One run takes one interval, so they share their memory."""
    steps = programs[-1].steps
    for condition, program in reversed(list(zip(conditions, programs, strict=True))[:-1]):
        steps = (If(condition, program.steps, steps),)
    return Program(inputs, outputs, steps, max(x.arena_bytes for x in programs), max(x.counter_bytes for x in programs))


def _symbols(shapes: Iterable[sizes.Shape]) -> set[Atom]:
    return {atom for shape in shapes for size in shape for atom in sizes.variables(size)}


def _timeable(point: Point, usual: Point, graph: Graph) -> Point:
    """`point`, halved towards `usual` until its tensors are small enough to time."""
    counts = {tensor.size for tensor in graph.tensors() if not isinstance(tensor.op, View)}
    counts = {count for count in counts if isinstance(count, sizes.Expr)}
    from_data = {atom.name: atom.typical for count in counts for atom in sizes.variables(count)}
    while point != usual and any(sizes.evaluate(x, {**from_data, **point}) > _MOST_TIMED_ELEMENTS for x in counts):
        point = {name: max(size // 2, usual[name]) for name, size in point.items()}
    return point


def _growing(works: Sequence[Size], small: Point, large: Point) -> list[Size]:
    return [x for x in works if sizes.evaluate(x, large) >= _LEAST_RATIO * max(sizes.evaluate(x, small), 1)]


def _is_near(work: Size, small: Point, large: Point) -> Size:
    """Above 0 where `work` is served better by the kernels for `small` than by those for `large`."""
    below, above = (max(sizes.evaluate(work, point), 1) for point in (small, large))
    return sizes.maximum(int(below * (above / below) ** _HANDOVER) + 1 - work, 0)


def _highest_within(symbol: Atom, condition: Size, symbols: Collection[Atom]) -> int:
    """Conditions only fall as sizes grow, so the others are taken at their least."""
    others = {x.name: x.low for x in symbols}
    values = range(symbol.low + 1, symbol.high + 1)
    count = bisect_left(values, True, key=lambda value: not sizes.evaluate(condition, others | {symbol.name: value}))
    return symbol.low + max(count, 1)  # an open size stays open


def _moved(inputs: Inputs, point: Point, highest: Point) -> Inputs:
    symbols = _symbols(spec.shape for spec in inputs)
    moved = {x: sizes.symbol(x.name, x.low, point[x.name], highest[x.name]) for x in symbols}
    return tuple(replace(spec, shape=tuple(sizes.substitute(size, moved) for size in spec.shape)) for spec in inputs)


def _has_same_outputs(graph: Graph, inputs: Inputs, whole: Graph) -> bool:
    """Whether the shapes that `whole` gives, which the program states, hold for `graph`."""
    shapes = [x.shape for x in graph.outputs]
    own = {atom.name: sizes.of_atom(atom) for atom in _symbols([*shapes, *(spec.shape for spec in inputs)])}
    moved = {atom: own[atom.name] for atom in _symbols(x.shape for x in whole.outputs) if atom.name in own}
    return shapes == [tuple(sizes.substitute(size, moved) for size in x.shape) for x in whole.outputs]
