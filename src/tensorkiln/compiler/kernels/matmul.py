"""The tensor-core kernel for matrix products and convolutions, which reach it as products of sliding-window views."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

import numpy as np

from tensorkiln.compiler.graph import dtypes, indexing
from tensorkiln.compiler.graph.primitives import Bound, Index, MatMul
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.kernels import matmul_tactics
from tensorkiln.compiler.kernels.code import Draft, Value, type_name
from tensorkiln.compiler.kernels.indices import COLUMNS, ROWS
from tensorkiln.compiler.kernels.matmul_tactics import Problem, Tiling
from tensorkiln.compiler.kernels.template import Template
from tensorkiln.compiler.kernels.values import Values
from tensorkiln.compiler.storage import Region
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Size

_MOST_TAPS = 31  # one bit each in an int32


class Product(Template[Tiling]):
    """[batch, m, k] @ [batch, k, n]. Several left operands stand side by side along k."""

    def tactics(self) -> list[Tiling]:
        *lefts, right = self.group.root.inputs
        batch, m, n = self.group.domain
        region, _, _ = self.locate(right, indexing.axes(right.shape))
        depths = tuple(left.shape[2] for left in lefts)
        stored_bytes = sum(region.dtype.itemsize for _, region in self.group.stores)
        problem = Problem(
            batch,
            m,
            n,
            depths,
            self._period(lefts[0]),
            region.dtype.itemsize,
            stored_bytes,
            self.op.precision == "fp32",
        )
        return matmul_tactics.candidates(problem, self.options)

    @property
    def op(self) -> MatMul:
        assert isinstance(self.group.root.op, MatMul)
        return self.group.root.op

    def locate(self, operand: Tensor, index: Index) -> tuple[Region, Size, tuple[Bound, ...]]:
        """An operand is a view of memory, zero outside its bounds: nothing stands between loads and tensor cores."""
        source, index, bounds = indexing.through_views(operand, index)
        region = self.storage.region(source)
        assert region is not None, operand
        return region, region.address(index), bounds

    def _period(self, left: Tensor) -> int | None:
        """For how many steps along k a padded operand stays inside or outside its bounds: a conv's channels."""
        index = indexing.axes(left.shape)
        atoms = [
            atom.operands
            for position, _ in self.locate(left, index)[2]
            for atom in indexing.atoms(position)
            if atom.kind == "div" and atom.operands[0] == index[2]
        ]
        return min((divisor for _, divisor in atoms if isinstance(divisor, int)), default=None)

    def draft(self, tactic: Tiling) -> Draft:
        values = self.start()
        tile = _Tile(self, values, tactic)
        values.given[self.group.root] = total = tile.multiply()
        if not tactic.early_loads:
            values.code.stop_hoisting()
        if tactic.splits == 1:
            values.store(self.group.stores)
        else:
            tile.finish_last_part(total)
        return values.code.finish(self.op.kind, [tile.count, tactic.splits], tactic.warps, tactic.stages)


@dataclass
class _Tile:
    """One program's share of the product."""

    product: Product
    values: Values
    tiling: Tiling

    def __post_init__(self) -> None:
        indices, tiling = self.values.indices, self.tiling
        batches, m, n = self.product.group.domain
        # Neighbouring programs share their rows, which so come from memory once.
        counts = (batches, sizes.ceil_div(m, tiling.m), sizes.ceil_div(n, tiling.n))
        self.count = sizes.product(counts)
        self.number, self.part = indices.program(self.count), indices.program(tiling.splits, axis=1)
        self.batch, down, across = indexing.unflatten(self.number, counts)
        self.row, self.rows = indices.tile("m", m, down, tiling.m, ROWS)
        self.column, self.columns = indices.tile("n", n, across, tiling.n, COLUMNS)
        self.values.position = (self.batch, self.row, self.column)

    @property
    def _total_type(self) -> np.dtype:
        return dtypes.computed_as(self.product.group.root.dtype)

    def multiply(self) -> Value:
        code, indices, tiling = self.values.code, self.values.indices, self.tiling
        *lefts, right = self.product.group.root.inputs
        steps = sizes.ceil_div(right.shape[1], tiling.k)
        first, last = (indices.render((self.part + n) * (steps // tiling.splits)) for n in (0, 1))
        code.next_stage()
        code.line(f"total = tl.zeros(({tiling.m}, {tiling.n}), {type_name(self._total_type)})")
        with code.block(f"for step in range({first}, {last}):"):
            a = self._load_left(lefts, code.here("step"))
            lane, lanes = indices.lanes(tiling.k, ROWS)
            k = indices.variable("step", steps, code.here("step")) * tiling.k + lane
            region, address, bounds = self.product.locate(right, (self.batch, k, self.column))
            inside = indices.holds(bounds + indexing.undecided([(k, right.shape[1])]))
            pointer = code.pointer(region.buffer, region.dtype, "read")
            b = indices.load_at(pointer, indices.render(address), inside, lanes.tiles | self.columns.tiles)
            code.line(
                f'total = maths.dot({a}, {b}, total, "{"tf32x3" if self.product.op.precision == "fp32" else "tf32"}")'
            )
        return code.here("total", self.rows.tiles | self.columns.tiles)

    def _load_left(self, lefts: list[Tensor], step: Value) -> Value:
        code, indices, depth = self.values.code, self.values.indices, self.tiling.k
        lane, lanes = indices.lanes(depth, COLUMNS)
        tiles = self.rows.tiles | lanes.tiles
        counts = [sizes.ceil_div(left.shape[2], depth) for left in lefts]
        chosen: list[Value] = []
        for left, count, start in zip(lefts, counts, itertools.accumulate(counts, initial=0), strict=False):
            own_step = code.let(f"{{0}} - {start}", step) if start else step
            k = indices.variable("step", count, own_step) * depth + lane
            region, address, bounds = self.product.locate(left, (self.batch, self.row, k))
            inside = indices.all_of(
                [self._inside(left, k, bounds), indices.holds(indexing.undecided([(k, left.shape[2])]))]
            )
            assert inside is None or len(lefts) == 1
            parts = [code.pointer(region.buffer, region.dtype, "read"), indices.spread(indices.render(address), tiles)]
            if chosen:
                parts = [
                    code.let("tl.where({0} < 0, {1}, {2})", own_step, *pair) for pair in zip(chosen, parts, strict=True)
                ]
            chosen = parts
        return indices.load_at(chosen[0], chosen[1], inside, tiles)

    def _inside(self, left: Tensor, k: Size, bounds: tuple[Bound, ...]) -> Value | None:
        """Where a padded operand is not padding. For a conv this is looked up in one bit per tap, made up front."""
        code, indices = self.values.code, self.values.indices
        period, depth = self.product._period(left), left.shape[2]
        if not bounds or period is None or not isinstance(depth, int) or depth % period or depth // period > _MOST_TAPS:
            return indices.holds(bounds)
        channel = sizes.index("channel", period)
        taps = [
            self.product.locate(left, (self.batch, self.row, start + channel))[2] for start in range(0, depth, period)
        ]
        if any(sizes.as_atom(channel) in sizes.variables(position) for tap in taps for position, _ in tap):
            return indices.holds(bounds)
        always = Value(f"tl.full((), {sum(1 << number for number, tap in enumerate(taps) if not tap)}, tl.int32)")
        bits = code.let("{0}", always)
        for number, tap in enumerate(taps):
            if inside := indices.holds(tap):
                bits = code.let(f"{{0}} | ({{1}}.to(tl.int32) << {number})", bits, inside, stem="taps")
        tap_number = sizes.minimum(k // period, _MOST_TAPS)
        return code.let("({0} >> {1}) & 1 != 0", bits, indices.render(tap_number), stem="mask")

    def finish_last_part(self, total: Value) -> None:
        """The last program to arrive adds all parts in a fixed order, so every run gives the same bits."""
        values, tiling, storage = self.values, self.tiling, self.product.storage
        code, indices, domain = values.code, values.indices, self.product.group.domain
        parts = storage.allocate((tiling.splits, *domain), self._total_type)
        indices.store(parts, (self.part, *values.position), total)
        counter = code.pointer(storage.counters(self.count), dtypes.INT32, "update")
        arrived = f"{counter} + {indices.render(self.number)}"
        code.line("tl.debug_barrier()")
        with code.block(f'if tl.atomic_add({arrived}, 1, sem="acq_rel") == {tiling.splits - 1}:'):
            if not tiling.early_loads:
                code.stop_hoisting()
            pointer = replace(code.pointer(parts.buffer, parts.dtype, "read"), level=code.here("").level)
            loaded = [
                indices.load_at(
                    pointer, indices.render(parts.address((part, *values.position))), None, total.tiles, ".cg"
                )
                for part in range(tiling.splits)
            ]
            values.given[self.product.group.root] = code.let(
                " + ".join(f"{{{n}}}" for n in range(tiling.splits)), *loaded
            )
            values.store(self.product.group.stores)
            code.line(f"tl.store({arrived}, 0)")
