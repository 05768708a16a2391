"""Control flow, sizes that depend on data, and hand-written kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensorkiln.compiler.graph import constants, dtypes, indexing, maths, views
from tensorkiln.compiler.graph.primitives import Arrange, Constant, Custom, Gather, If, Iota, Loop, Op, ReadSize, Result
from tensorkiln.compiler.graph.tensor import Graph, Tensor, ancestors, current_scope, scope
from tensorkiln.errors import ModelError
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Shape, Size

Signature = tuple[Shape, np.dtype]
LoopBody = Callable[[Size, Sequence[Tensor]], tuple[Size, Sequence[Tensor], Sequence[Tensor]]]


def read_size(x: Tensor, low: int, high: int, what: str) -> Size:
    """The one element of `x` as a size. Unless it is known by now, the host will wait for it, and check its range."""
    x = maths.cast(views.reshape(x, ()), dtypes.INT64)
    if (value := constants.host_value(x)) is not None:
        return sizes.as_size(value.item())
    size = _new_symbol(low, max(high, low + 1))
    _effect(ReadSize(size, what), [_dense(x, dtypes.INT64)])
    return size


def check(fails: Tensor, message: str) -> None:
    """Make a run an error if the one bool in `fails` is true. The device finds out, so the host need not wait."""
    index = maths.cast(views.reshape(fails, ()), dtypes.INT32)
    lookup = Tensor(Gather(message), (constants.positions([1], 0), index), (), dtypes.INT64)
    current_scope().effects.append(stored(lookup))


def stored(x: Tensor) -> Tensor:
    """`x`, computed once into memory, and not again by each reader."""
    return _dense(x, dtypes.computed_as(x.dtype))


def custom(
    source: str,
    function: str,
    inputs: Sequence[Tensor],
    results: Sequence[tuple[Sequence[Size], Any]],
    grid: Sequence[Size],
    arguments: Sequence[Any] = (),
    warps: int = 4,
    input_types: Sequence[np.dtype] | None = None,
    counters: int = 0,
    factors: Sequence[int] = (),
) -> list[Tensor]:
    """Run a hand-written kernel; see `Custom`. Narrow floats arrive as FP32 by default, and bools as uint8.

    For scratch memory, ask for one more result.
    """
    signatures = tuple((tuple(shape), np.dtype(dtype)) for shape, dtype in results)
    x, y, z = (*grid, 1, 1)[:3]
    types = input_types or [dtypes.computed_as(tensor.dtype) for tensor in inputs]
    operands = tuple(_dense(tensor, dtype) for tensor, dtype in zip(inputs, types, strict=True))
    op = Custom(source, function, tuple(arguments), (x, y, z), warps, signatures, counters, tuple(factors))
    return _results(Tensor(op, operands, (), dtypes.BOOL), signatures)


def conditional(
    condition: Size, then: Callable[[], Sequence[Tensor]], otherwise: Callable[[], Sequence[Tensor]]
) -> list[Tensor]:
    """The results of one of two branches, which may use any tensor made so far."""
    if sizes.lowest(condition) > 0 or isinstance(condition, int):
        return list(then() if condition != 0 else otherwise())
    boundary = constants.constant(0).serial
    traced = []
    for branch in (then, otherwise):
        with scope(effects=[]) as inner:
            traced.append(Graph((), tuple(branch()), tuple(inner.effects)))
    signatures = [_either(a, b) for a, b in zip(traced[0].outputs, traced[1].outputs, strict=True)]
    captured, (first, second) = _close(traced, boundary)
    node = _effect(If(condition, first, second, tuple(shape for shape, _ in signatures)), captured)
    return _results(node, signatures)


def loop(trips: Size, first: Size, initial: Sequence[Tensor], body: LoopBody) -> list[Tensor]:
    """Run `body(iteration, carried)` at most `trips` times, while the condition is not 0: `first` at first.

    The body gives the next condition, the next carried values, whose shapes can't change, and values to stack.
    The results are the last carried values, then the stacks.
    """
    boundary = constants.constant(0).serial
    most = max(sizes.highest(trips), 2)
    iteration, count = _new_symbol(0, most - 1), _new_symbol(0, most)
    with scope(effects=[]) as inner:
        carried = tuple(constants.placeholder(x.shape, x.dtype) for x in initial)
        again, following, stacked = body(iteration, carried)
        following = [_shaped_like(new, old) for new, old in zip(following, carried, strict=True)]
        stacked = [_shaped_as_at_first(x, iteration) for x in stacked]
    if any(is_set_after(extent, iteration) for x in stacked for extent in x.shape):
        raise ModelError("the values that a loop stacks must have the same shape at every turn")
    captured, (graph,) = _close([Graph(carried, (*following, *stacked), tuple(inner.effects))], boundary)
    operands = [*map(stored, initial), *captured]
    node = _effect(Loop(graph, len(carried), trips, first, again, iteration, count), operands)
    length = sizes.maximum(trips, 0) if first == 1 and again == 1 else count
    return _results(node, [*((x.shape, x.dtype) for x in carried), *(((length, *x.shape), x.dtype) for x in stacked)])


def is_set_after(size: Size, iteration: Size, inclusive: bool = False) -> bool:
    """Whether it depends on a symbol that a loop's body sets, or with `inclusive` on the loop's `iteration`."""
    first = int(str(iteration)[1:]) + (not inclusive)
    return any(atom.name.startswith("#") and int(atom.name[1:]) >= first for atom in sizes.variables(size))


def _shaped_like(new: Tensor, old: Tensor) -> Tensor:
    if new.rank != old.rank:
        raise ModelError(f"a value that a loop carries changes its shape from {list(old.shape)} to {list(new.shape)}")
    for a, b in zip(old.shape, new.shape, strict=True):
        views.require_equal(a, b, "the sizes of a value that a loop carries, before and after a turn,")
    return views.assume_shape(new, old.shape)


def _shaped_as_at_first(x: Tensor, iteration: Size) -> Tensor:
    """A slice that moves with the turn has a size that would shrink past the end of its source."""
    shape = indexing.bind(x.shape, (iteration,), (0,))
    for now, first in zip(x.shape, shape, strict=True):
        views.require_equal(now, first, "the sizes of a value that a loop stacks, in this turn and the first,")
    return views.assume_shape(x, shape)


def _either(a: Tensor, b: Tensor) -> Signature:
    if a.rank != b.rank or a.dtype != b.dtype:
        raise ModelError(f"the branches give {a.dtype}{list(a.shape)} and {b.dtype}{list(b.shape)} for one result")
    shape = tuple(
        x if x == y else _new_symbol(max(0, min(map(sizes.lowest, (x, y)))), max(map(sizes.highest, (x, y))))
        for x, y in zip(a.shape, b.shape, strict=True)
    )
    return shape, a.dtype


def _close(graphs: Sequence[Graph], boundary: int) -> tuple[list[Tensor], list[Graph]]:
    """Make inputs of the tensors from before `boundary` that any of the graphs reads."""

    def is_outer(tensor: Tensor) -> bool:
        return tensor.serial < boundary and not isinstance(tensor.op, Constant | Iota)

    reached = [ancestors([*graph.inputs, *graph.outputs, *graph.effects], is_outer) for graph in graphs]
    captured = list(dict.fromkeys(tensor for tensors in reached for tensor in tensors if is_outer(tensor)))
    closed = []
    for graph, tensors in zip(graphs, reached, strict=True):
        new = {outer: constants.placeholder(outer.shape, outer.dtype) for outer in captured}
        for tensor in tensors:
            if tensor not in new:
                new[tensor] = replace(tensor, inputs=tuple(new[operand] for operand in tensor.inputs))
        parts = ((*graph.inputs, *captured), graph.outputs, graph.effects)
        closed.append(Graph(*(tuple(new[tensor] for tensor in part) for part in parts)))
    return list(map(stored, captured)), closed


def _new_symbol(low: int, high: int) -> Size:
    return sizes.symbol(f"#{next(current_scope().symbol_numbers)}", low, min(high, max(low, 256)), high)


def _dense(x: Tensor, dtype: np.dtype) -> Tensor:
    return Tensor(Arrange(tuple(range(x.rank)), dtype), (x,), x.shape, x.dtype)


def _effect(op: Op, inputs: Sequence[Tensor]) -> Tensor:
    current_scope().effects.append(Tensor(op, tuple(inputs), (), dtypes.BOOL))
    return current_scope().effects[-1]


def _results(node: Tensor, signatures: Sequence[Signature]) -> list[Tensor]:
    return [Tensor(Result(number), (node,), shape, dtype) for number, (shape, dtype) in enumerate(signatures)]
