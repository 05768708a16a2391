"""The value of a tensor at an index, as Triton code: loaded if an earlier kernel stored it, else computed in place."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensorkiln.compiler.fusion import Group
from tensorkiln.compiler.graph import constants, dtypes, indexing
from tensorkiln.compiler.graph.functions import FUNCTIONS
from tensorkiln.compiler.graph.primitives import (
    Arrange,
    Bound,
    Concat,
    Constant,
    Elementwise,
    Gather,
    Index,
    Iota,
    MatMul,
    Reduce,
    RowStatistic,
    RunMoment,
    View,
)
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.kernels import statistics
from tensorkiln.compiler.kernels.code import Code, Value, number_text, type_name
from tensorkiln.compiler.kernels.indices import Indices
from tensorkiln.compiler.storage import Region, Storage
from tensorkiln.plan import sizes
from tensorkiln.plan.program import Target
from tensorkiln.plan.sizes import Size

Bounds = tuple[Bound, ...]


class Values:
    """Writes one group's kernel. A template says which `position` in the group's domain each lane is at."""

    def __init__(self, group: Group, storage: Storage, target: Target) -> None:
        self.group, self.storage = group, storage
        self.code = Code(target)
        self.indices = Indices(self.code)
        self.position: Index = ()
        self.given: dict[Tensor, Value] = {}  # members that the template computes itself
        self.inlined: set[Tensor] = set()  # stored by a kernel that this one stands in for

    def beside(self, group: Group) -> Values:
        """For another group in the same kernel."""
        other = copy.copy(self)
        other.group, other.position, other.given = group, (), {}
        return other

    def index_of(self, member: Tensor) -> Index:
        return indexing.bind(self.group.members[member], indexing.axes(self.group.domain), self.position)

    def member(self, tensor: Tensor) -> Value:
        """A tensor of this group, at the current position."""
        if tensor in self.given:
            return self.given[tensor]
        key = (tensor, self.position)
        if found := self.code.recall(key):
            return found
        inside = [operand for operand in tensor.inputs if operand in self.group.members]
        if isinstance(tensor.op, RowStatistic):
            value = statistics.row_statistic(self, tensor, tensor.op)
        elif not inside:
            value = self._compute(tensor, self.index_of(tensor), ())
        elif isinstance(tensor.op, Elementwise):
            index = self.index_of(tensor)
            operands = [self.member(x) if x in inside else self.broadcast(x, index, ()) for x in tensor.inputs]
            value = self.apply(tensor, operands)
        else:  # a view or an Arrange, which only moves the value
            value = self.member(inside[0])
        return self.code.remember(key, value)

    def store(self, stores: Iterable[tuple[Tensor, Region]]) -> None:
        # All loads come before the first store, which the compiler would not dare move them over.
        for region, index, value in [(region, *self._placed(tensor)) for tensor, region in stores]:
            self.indices.store(region, index, value)

    def _placed(self, member: Tensor) -> tuple[Index, Value]:
        if isinstance(member.op, RunMoment):
            return statistics.run_moment(self, member, member.op)
        return self.index_of(member), self.member(member)

    def at(self, tensor: Tensor, index: Index, bounds: Bounds = ()) -> Value:
        """Any tensor from outside the group. The index need be in range only where `bounds` hold."""
        key = (tensor, index, bounds)
        if found := self.code.recall(key):
            return found
        if 0 in tensor.shape:
            return self.literal(0, tensor.dtype)
        region = None if tensor in self.inlined else self.storage.region(tensor)
        if region is None:
            value = self._compute(tensor, index, bounds)
        elif isinstance(tensor.op, RowStatistic) and isinstance(self.group.root.op, MatMul):
            value = statistics.load_beside_tile(self, region, index, self.indices.holds(bounds))
        else:
            value = self.indices.load(region, index, self.indices.holds(bounds))
        return self.code.remember(key, value)

    def broadcast(self, tensor: Tensor, index: Index, bounds: Bounds = ()) -> Value:
        return self.at(tensor, indexing.broadcast_index(index, tensor.shape), bounds)

    def literal(self, number: Any, dtype: np.dtype) -> Value:
        dtype = dtypes.computed_as(dtype)
        return self.code.let(f"tl.full((), {number_text(number, dtype)}, {type_name(dtype)})", stem="c")

    def across(self, value: Value, tiles: frozenset[str]) -> Value:
        """`value`, repeated along those of `tiles` that it lacks."""
        if tiles <= value.tiles:
            return value
        zeros = self.indices.spread(self.literal(0, dtypes.INT32), tiles)
        return self.code.let("tl.broadcast({0}, {1})[0]", value, zeros)

    def _compute(self, tensor: Tensor, index: Index, bounds: Bounds) -> Value:
        match tensor.op:
            case Elementwise():
                # A lone element is always in range. Without a mask, it is loaded once and not by every lane.
                operands = [self.broadcast(x, index, () if x.size == 1 else bounds) for x in tensor.inputs]
                return self.apply(tensor, operands)
            case Arrange():
                return self.at(tensor.inputs[0], index, bounds)
            case View(fill=fill):
                inner, own = indexing.through_view(tensor, index)
                return self._within(own, tensor.inputs[0], inner, bounds, fill)
            case Concat(axis):
                return self._concat(tensor, axis, index, bounds)
            case Gather(fault):
                source, *chosen = tensor.inputs
                at, valid = self.resolve(chosen, source.shape, index, bounds, fault)
                return replace(self.at(source, at, bounds + valid), zero_outside=False)
            case Reduce():
                return self.windows(tensor, [index], bounds)[0]
            case Iota(value):
                return self._size(indexing.bind([value], indexing.axes(tensor.shape), index)[0], tensor.dtype)
            case Constant(value) if value.dtype == object:
                return self._size_table(tensor, value, index)
            case Constant():
                return self.literal(constants.uniform_value(tensor), tensor.dtype)
        raise AssertionError(f"{tensor} is neither stored nor inlined")

    def apply(self, tensor: Tensor, operands: list[Value]) -> Value:
        assert isinstance(tensor.op, Elementwise)
        template = FUNCTIONS[tensor.op.function].triton.replace("{type}", type_name(tensor.dtype))
        if tensor.op.function == "cast" and dtypes.computed_as(tensor.dtype) != tensor.dtype:
            template = f"maths.cast({template}, tl.float32)"
        return self.code.let(template, *operands)

    def _within(self, own: Bounds, source: Tensor, index: Index, bounds: Bounds, fill: float) -> Value:
        if indexing.never_hold(own):
            return self.literal(fill, source.dtype)
        value = self.at(source, index, tuple(dict.fromkeys(bounds + own)))
        inside = self.indices.holds(own)
        if inside is None or (fill == 0 and value.zero_outside):
            return value
        return self.code.let("tl.where({0}, {1}, {2})", inside, value, self.literal(fill, source.dtype))

    def _concat(self, tensor: Tensor, axis: int, index: Index, bounds: Bounds) -> Value:
        result, start = None, sizes.as_size(0)
        for part in tensor.inputs:
            position = index[axis] - start
            own = indexing.undecided([(position, part.shape[axis])])
            start += part.shape[axis]
            if not indexing.never_hold(own):
                value = self.at(part, (*index[:axis], position, *index[axis + 1 :]), bounds + own)
                inside = self.indices.holds(own)
                result = self.code.let("tl.where({0}, {1}, {2})", inside, value, result) if result and inside else value
        return result or self.literal(0, tensor.dtype)

    def windows(self, tensor: Tensor, indices: Sequence[Index], bounds: Bounds = ()) -> list[Value]:
        """A small reduction at several indices. They go tap by tap, so that what they share is soon done with."""
        assert isinstance(tensor.op, Reduce)
        (source,), axes, combine = tensor.inputs, tensor.op.axes, FUNCTIONS[tensor.op.function].triton
        if tensor.op.function == "max" and tensor.dtype == dtypes.INT8 and self.code.is_hopper_or_later:
            combine = "maths.larger_int8({0}, {1})"
        results: list[Value] = []
        for taps in np.ndindex(*(sizes.highest(source.shape[axis]) for axis in axes)):
            chosen = dict(zip(axes, taps, strict=True))
            terms = (
                self.at(source, tuple(chosen.get(axis, at) for axis, at in enumerate(index)), bounds)
                for index in indices
            )
            results = (
                [self.code.let(combine, *pair) for pair in zip(results, terms, strict=True)] if results else list(terms)
            )
        return results

    def resolve(
        self, chosen: list[Tensor], shape: sizes.Shape, index: Index, bounds: Bounds, fault: str | None
    ) -> tuple[Index, Bounds]:
        """Indices from data as an index that is safe to use, and the bounds that guard an empty source."""
        resolved: list[Size] = []
        for tensor, extent in zip(chosen, shape, strict=True):
            inner, at, padded = indexing.through_views(tensor, indexing.broadcast_index(index, tensor.shape))
            if isinstance(inner.op, Iota) and not padded and not indexing.undecided([(inner.op.value, extent)]):
                resolved += indexing.bind([inner.op.value], indexing.axes(inner.shape), at)
            else:
                resolved.append(self._checked(self.broadcast(tensor, index, bounds), extent, bounds, fault))
        return tuple(resolved), indexing.undecided((0, extent) for extent in shape)

    def _checked(self, value: Value, extent: Size, bounds: Bounds, fault: str | None) -> Size:
        let, limit = self.code.let, self.indices.render(extent)
        value = let("{0}.to(tl.int64)", value)
        if fault:
            value = let("tl.where({0} < 0, {0} + {1}, {0})", value, limit)
            bad = self.indices.all_of([let("({0} < 0) | ({0} >= {1})", value, limit), self.indices.holds(bounds)])
            status, code = self.storage.status(fault)
            self.indices.store(status, (), self.literal(code, dtypes.INT32), bad)
        safe = let("tl.maximum(tl.minimum({0}, {1} - 1), 0)", value, limit)
        return self.indices.variable(
            "at", extent, safe if sizes.highest(extent) >= 2**30 else let("{0}.to(tl.int32)", safe)
        )

    def _size(self, size: Size, dtype: np.dtype) -> Value:
        if isinstance(size, int):
            return self.literal(size, dtype)
        return self.code.let(f"tl.cast({{0}}, {type_name(dtypes.computed_as(dtype))})", self.indices.render(size))

    def _size_table(self, tensor: Tensor, table: np.ndarray, index: Index) -> Value:
        position = indexing.flatten(index, tensor.shape)
        if isinstance(position, int):
            return self._size(table.flat[position % table.size], tensor.dtype)
        result, *others = (self._size(sizes.as_size(size), tensor.dtype) for size in table.flat)
        for number, value in enumerate(others, 1):
            result = self.code.let(
                f"tl.where({{0}} == {number}, {{1}}, {{2}})", self.indices.render(position), value, result
            )
        return result
