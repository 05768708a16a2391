"""The order of each tensor's axes in memory. Layouts follow the data: what a convolution makes stays channels-last."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tensorkiln.compiler import precision
from tensorkiln.compiler.graph import indexing
from tensorkiln.compiler.graph.primitives import (
    Arrange,
    Attention,
    Concat,
    Constant,
    Elementwise,
    Input,
    MatMul,
    Reduce,
    Result,
    View,
)
from tensorkiln.compiler.graph.tensor import Graph, Tensor
from tensorkiln.compiler.options import Options
from tensorkiln.plan import sizes

VECTOR_BYTES = 16
Order = tuple[int, ...]


@dataclass
class Layouts:
    order: dict[Tensor, Order] = field(default_factory=dict)
    dtype: dict[Tensor, np.dtype] = field(default_factory=dict)
    stored: set[Tensor] = field(default_factory=set)  # those that must be in memory


def assign_layouts(
    graph: Graph, input_types: Sequence[np.dtype], output_types: Sequence[np.dtype], options: Options
) -> tuple[Graph, Layouts]:
    """The graph with an Arrange for each output, and without those whose input is laid out well enough already."""
    arranged = (
        Tensor(Arrange(_row_major(x), dtype), (x,), x.shape, x.dtype, origins=())
        for x, dtype in zip(graph.outputs, output_types, strict=True)
    )
    graph = Graph(graph.inputs, tuple(arranged), graph.effects)
    types = precision.storage_types(graph, options) | dict(zip(graph.inputs, input_types, strict=True))
    outputs, users, layouts = set(graph.outputs), graph.users(), Layouts()

    def place(tensor: Tensor, original: Tensor) -> Tensor:
        if isinstance(tensor.op, Arrange):
            if original not in outputs and (source := _ready_source(tensor.inputs[0], tensor.op, layouts)):
                layouts.stored.add(source)
                return tensor.inputs[0]
            layouts.stored.add(tensor)
        layouts.order[tensor] = _asked_order(original, users[original]) or _natural_order(tensor, layouts)
        layouts.dtype[tensor] = types[original]
        return tensor

    return graph.rewritten(place), layouts


def rough_layouts(graph: Graph, options: Options) -> Layouts:
    """For a trial of fusion on a graph that passes are still working on. Every Arrange counts as a copy."""
    layouts = Layouts(dtype=precision.storage_types(graph, options))
    for tensor in graph.tensors():
        layouts.order[tensor] = _natural_order(tensor, layouts)
    layouts.stored = {tensor for tensor in layouts.order if isinstance(tensor.op, Arrange)}
    return layouts


def _row_major(tensor: Tensor) -> Order:
    return tuple(range(tensor.rank))


def _asked_order(tensor: Tensor, users: Sequence[Tensor | None]) -> Order | None:
    if isinstance(tensor.op, Elementwise | Concat | Reduce):
        return next(
            (
                user.op.order
                for user in users
                if user and isinstance(user.op, Arrange) and len(user.op.vector_axes) == 1
            ),
            None,
        )
    return None


def _natural_order(tensor: Tensor, layouts: Layouts) -> Order:
    match tensor.op:
        case Arrange(order):
            return order
        case MatMul(kind="conv"):
            return (1, 0, 2)  # the groups of a pixel are next to each other
        case Attention() if tensor.rank > 3:  # the heads of a token too
            return (0, tensor.rank - 2, *range(1, tensor.rank - 2), tensor.rank - 1)
        case Attention():
            return (*(axis for axis in layouts.order[tensor.inputs[0]] if axis != tensor.rank - 1), tensor.rank - 1)
        case View():
            source, index, _ = indexing.through_views(tensor, indexing.axes(tensor.shape))
            if source is tensor:  # padded with a fill of its own
                source, (index, _) = tensor.inputs[0], indexing.through_view(tensor, indexing.axes(tensor.shape))
            steps = indexing.mean_steps(_address(source, index, layouts), tensor.shape)
            return tuple(sorted(range(tensor.rank), key=lambda axis: -(steps[axis] or float("inf"))))
        case Elementwise() | Concat() | Reduce():
            # The largest operand leads, and among equals one that has a reason for its order.
            leader = max(
                tensor.inputs,
                key=lambda x: (not isinstance(x.op, Constant), sizes.typical(x.size), _is_permuted(x, layouts)),
            )
            return layouts.order[leader] if _spans(leader, tensor) else _row_major(tensor)
    return _row_major(tensor)


def _spans(operand: Tensor, tensor: Tensor) -> bool:
    return all(
        own != 1 or extent == 1 or isinstance(tensor.op, Concat)
        for own, extent in zip(operand.shape, tensor.shape, strict=True)
    )


def _is_permuted(tensor: Tensor, layouts: Layouts) -> bool:
    order = [axis for axis in layouts.order[tensor] if tensor.shape[axis] != 1]
    return order != sorted(order)


def _address(tensor: Tensor, index: indexing.Index, layouts: Layouts) -> sizes.Size:
    return indexing.address(index, indexing.dense_strides(tensor.shape, layouts.order[tensor]))


def _ready_source(tensor: Tensor, wanted: Arrange, layouts: Layouts) -> Tensor | None:
    """The tensor that, once stored, gives `tensor` as `wanted` by a view."""
    variables = indexing.axes(tensor.shape)
    source, index, bounds = indexing.through_views(tensor, variables)
    if isinstance(source.op, Constant | View) or layouts.dtype[source] != wanted.dtype or 0 in source.shape:
        return None
    address = _address(source, index, layouts)
    if not wanted.vector_axes:
        is_whole = isinstance(source.op, Input | Result | Arrange) and not bounds and source.size == tensor.size
        return (
            source
            if is_whole and address == indexing.address(variables, indexing.dense_strides(tensor.shape, wanted.order))
            else None
        )
    width = VECTOR_BYTES // wanted.dtype.itemsize
    return source if any(loads_vectors(tensor, axis, address, bounds, width) for axis in wanted.vector_axes) else None


def loads_vectors(tensor: Tensor, axis: int, address: sizes.Size, bounds: Sequence[indexing.Bound], width: int) -> bool:
    """Whether elements come in aligned runs along `axis`, as far as its length allows."""
    extent = tensor.shape[axis]
    if extent == 1:
        return sizes.highest(tensor.size) <= 1
    variable, width = indexing.axes(tensor.shape)[axis], np.gcd(width, sizes.known_factor(extent)).item()
    run = width if width > 1 else extent
    lane = sizes.index("lane", run)
    start, *positions = indexing.bind(
        [address - variable, *(position for position, _ in bounds)],
        (variable,),
        (sizes.index("run", extent // run) * run + lane,),
    )
    varies = any(sizes.as_atom(lane) in sizes.variables(size) for size in (start, *positions))
    return not varies and sizes.known_factor(start) % width == 0
