"""Operators that go along one axis."""

from __future__ import annotations

from tensorkiln.compiler.graph import maths, ops
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.importer.arguments import along, axis_of, number, replaced
from tensorkiln.compiler.importer.registry import Site, operator
from tensorkiln.compiler.importer.scans import scan
from tensorkiln.errors import ModelError
from tensorkiln.plan.sizes import Size


def flipped(x: Tensor, axis: int) -> Tensor:
    return ops.narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def checked(indices: Tensor, limit: Size) -> Tensor:
    """The same indices. One outside 0 <= index < limit is the user's error when the engine runs."""
    return ops.gather(ops.positions([limit], 0), [ops.apply("where", indices < 0, limit, indices)])


@operator("CumSum", "CumProd")
def accumulate(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0, node: Site) -> Tensor:
    function = "add" if node.op_type == "CumSum" else "mul"
    at = axis_of(number(axis, "the axis"), x.rank)
    y = scan(function, flipped(x, at) if reverse else x, at)
    if exclusive:
        y = ops.view(y, y.shape, lambda *index: replaced(index, at, index[at] - 1), maths.identity(function, x.dtype))
    return flipped(y, at) if reverse else y


@operator("LogCumSumExp")
def log_cum_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    return scan("log_add", x, axis_of(axis, x.rank))


@operator("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    if {batch_axis, time_axis} != {0, 1}:
        raise ModelError(f"batch_axis and time_axis must be 0 and 1, but are {batch_axis} and {time_axis}")
    ops.require_equal(lengths.size, x.shape[batch_axis], "the number of lengths and the batch")
    lengths = along(checked(lengths, x.shape[time_axis] + 1), batch_axis, x.rank)
    index = [ops.positions(x.shape, axis) for axis in range(x.rank)]
    time = index[time_axis]
    index[time_axis] = ops.apply("where", time < lengths, lengths - 1 - time, time)
    return ops.gather(x, index, clamp=True)
