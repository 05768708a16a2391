"""Gives reductions shapes that keep a GPU busy."""

from __future__ import annotations

from tensorkiln.compiler.graph import maths, ops
from tensorkiln.compiler.graph.primitives import Elementwise, Reduce
from tensorkiln.compiler.graph.tensor import Graph, Tensor, ancestors
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.passes.patterns import is_reshape
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Shape

_PROGRAMS = 128  # enough to reach most multiprocessors
_ROWS_TOGETHER = 16  # in one program, where neighbours in memory are in different rows, as in a channels-last pool
# Elements for one program from which a second kernel pays; and from which the four more that a norm needs do.
_LONG, _LONG_IN_A_NORM = 1 << 15, 1 << 18
_LEAST_PART = 4096


def split_long_reductions(graph: Graph, options: Options) -> Graph:
    """A few, very long rows are reduced in parts, side by side, and then the parts."""
    in_norms: set[Tensor] = set()
    for tensor in filter(_is_long, graph.tensors()):
        behind = ancestors(tensor.inputs, lambda x: not isinstance(x.op, Elementwise))
        if earlier := [x for x in behind if x.op == tensor.op or (_is_row_reduction(x) and x.shape == tensor.shape)]:
            in_norms.update([tensor, *earlier])

    def rule(tensor: Tensor, original: Tensor) -> Tensor | None:
        if not isinstance(tensor.op, Reduce) or not _is_long(tensor):
            return None
        (x,), axes = tensor.inputs, tensor.op.axes
        programs, work = _programs_and_work(tensor, tensor.op)
        if original in in_norms and work < _LONG_IN_A_NORM:
            return None
        axis = max(axes, key=lambda axis: sizes.typical(x.shape[axis]))
        parts = min(2 * _PROGRAMS // programs, work // _LEAST_PART, sizes.typical(x.shape[axis]) // 2)
        return _in_parts(tensor, tensor.op, axis, parts) if parts > 1 else None

    return graph.rewritten(rule)


def _programs_and_work(tensor: Tensor, op: Reduce) -> tuple[int, int]:
    (x,), rows = tensor.inputs, max(sizes.typical(tensor.size), 1)
    programs = rows if op.axes == (x.rank - 1,) else -(-rows // _ROWS_TOGETHER)
    return programs, sizes.typical(x.size) // programs


def _is_long(tensor: Tensor) -> bool:
    if not isinstance(tensor.op, Reduce) or tensor.op.window:
        return False
    programs, work = _programs_and_work(tensor, tensor.op)
    return 2 * programs <= _PROGRAMS and work >= _LONG


def _is_row_reduction(tensor: Tensor) -> bool:
    return isinstance(tensor.op, Reduce) and not tensor.op.window


def _in_parts(tensor: Tensor, op: Reduce, axis: int, parts: int) -> Tensor:
    (x,) = tensor.inputs
    length = (
        sizes.ceil_div(x.shape[axis], parts * 8) * 8 if axis == x.rank - 1 else sizes.ceil_div(x.shape[axis], parts)
    )
    count = sizes.ceil_div(x.shape[axis], length) if isinstance(length, int) else parts
    divided = ops.view(
        x,
        (count, *x.shape[:axis], length, *x.shape[axis + 1 :]),
        lambda part, *at: (*at[:axis], part * length + at[axis], *at[axis + 1 :]),
        fill=maths.identity(op.function, x.dtype),
    )
    partial = ops.reduce(op.function, divided, [own + 1 for own in op.axes])
    return ops.reshape(ops.reduce(op.function, partial, [0]), tensor.shape)


def unflatten_rows(graph: Graph, options: Options) -> Graph:
    """Works on [n, groups, channels, *space] where a GroupNorm was written on [n, groups, all the rest].

    Kernels can then walk a row in the order that it has in memory.
    """
    users = graph.users()
    fine: dict[Tensor, Tensor] = {}  # the same elements, with the last axis in pieces

    def rule(tensor: Tensor, original: Tensor) -> Tensor | None:
        last = (tensor.rank - 1,)
        if is_reshape(tensor) and (pieces := _pieces(tensor)):
            if any(user and isinstance(user.op, Reduce) and user.op.axes == last for user in users[original]):
                fine[tensor] = ops.reshape(tensor.inputs[0], (*tensor.shape[:-1], *pieces))
            return None
        known = [fine[x] for x in tensor.inputs if x in fine]
        if not known or len({x.shape for x in known if sizes.product(x.shape[last[0] :]) != 1}) > 1:
            return None
        rank = max(x.rank for x in known)
        if isinstance(tensor.op, Reduce) and tensor.op.axes == last:
            result = ops.reduce(tensor.op.function, known[0], range(tensor.rank - 1, rank))
        elif isinstance(tensor.op, Elementwise) and all(x in fine or x.shape[-1] == 1 for x in tensor.inputs):
            inputs = tuple(fine.get(x, x) for x in tensor.inputs)
            inputs = tuple(ops.reshape(x, x.shape + (1,) * (rank - x.rank)) for x in inputs)
            result = Tensor(tensor.op, inputs, ops.broadcast_shapes(*(x.shape for x in inputs)), tensor.dtype)
        else:
            return None
        flat = ops.reshape(result, tensor.shape)
        fine[flat] = result
        return flat

    return graph.rewritten(rule)


def _pieces(reshape: Tensor) -> Shape:
    """The axes of an image that the last axis joins, if it joins channels with space."""
    source = reshape.inputs[0]
    if reshape.rank != 3 or source.rank < 3 or 0 in source.shape or source.shape[0] != reshape.shape[0]:
        return ()
    groups, channels = reshape.shape[1], source.shape[1]
    if not isinstance(groups, int) or not isinstance(channels, int) or channels % groups or channels == groups:
        return ()
    return (channels // groups, *source.shape[2:])
