"""The main loop of a matrix product."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln.compiler.graph import dtypes, indexing
from tensorkiln.compiler.graph.primitives import Bound
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.kernels.code import Value, type_name
from tensorkiln.compiler.kernels.indices import COLUMNS, ROWS, Span
from tensorkiln.compiler.kernels.operands import as_operand, load, load_padded, locate, region_of, tap_period
from tensorkiln.compiler.kernels.pieces import Dealing
from tensorkiln.compiler.kernels.values import Values
from tensorkiln.plan import sizes
from tensorkiln.plan.program import TensorMap
from tensorkiln.plan.sizes import Size

_MOST_TAPS = 31  # one bit each in an int32


@dataclass
class ProductTile:
    """Some rows and columns of the product that is the root of `values.group`."""

    values: Values
    batch: Size
    rows: Span
    columns: Span
    shape: tuple[int, int]
    dealing: Dealing | None = None  # of `rows` and `columns`
    pieces: Sequence[tuple[Span, Span]] = ()  # their rows and columns in order, if these were dealt
    weights: TensorMap | None = None  # [n, k], to load the right operand through

    def __post_init__(self) -> None:
        self.root = self.values.group.root
        self.values.position = (self.batch, self.rows[0], self.columns[0])

    def start(self) -> None:
        """Zero the sums."""
        code = self.values.code
        code.next_stage()
        self.total = code.here(code.fresh("total"), self.rows[1].tiles | self.columns[1].tiles)
        code.line(f"{self.total} = tl.zeros({self.shape}, {type_name(dtypes.computed_as(self.root.dtype))})")
        self.values.given[self.root] = self.total

    def add(self, a: Value, k: Span, bounds: Sequence[Bound] = ()) -> None:
        """Add `a` times the right operand's rows `k`."""
        b = self._load_right(k, bounds)
        precision = "tf32x3" if self.root.op.precision == "fp32" else "tf32"  # type: ignore[attr-defined]
        self.values.code.line(f'{self.total} = maths.dot({a}, {b}, {self.total}, "{precision}")')

    def _load_right(self, k: Span, bounds: Sequence[Bound]) -> Value:
        values, right, (column, columns) = self.values, self.root.inputs[-1], self.columns
        if not self.weights:
            return load(values, right, (self.batch, k[0], column), k[1].tiles | columns.tiles, bounds)
        corner, shape = zip(*map(values.indices.covered_by, (column, k[0])), strict=True)
        dtype = region_of(values.storage, right).dtype
        return values.code.let(
            "{0}.load([{1}, {2}]).T", values.code.tensor_map(self.weights, dtype, shape, "read"), *corner
        )

    def finish(self) -> list[Values]:
        """What to write the epilogue with, for each piece."""
        code = self.values.code
        if not self.dealing:
            return [self.values]
        results = []
        for name, (rows, columns) in zip(
            self.dealing.in_order(code, self.total.text, self.shape), self.pieces, strict=True
        ):
            results.append(piece := self.values.beside(self.values.group))
            piece.position = (self.batch, rows[0], columns[0])
            piece.given[self.root] = code.here(name, rows[1].tiles | columns[1].tiles)
        return results

    def multiply(self, step_depth: int, part: Size = 0, parts: int = 1) -> list[Values]:
        """The whole sum, or one of `parts` equal shares of it."""
        code, indices = self.values.code, self.values.indices
        depth = self.root.inputs[-1].shape[1]
        steps = sizes.ceil_div(depth, step_depth)
        first, last = (indices.render((part + n) * (steps // parts)) for n in (0, 1))
        self.start()
        with code.block(f"for step in range({first}, {last}):"):
            a = self.left_at(code.here("step"), step_depth)
            lane, lanes = indices.lanes(step_depth, ROWS)
            k = indices.variable("step", steps, code.here("step")) * step_depth + lane
            self.add(a, (k, lanes), [(k, depth)])
        return self.finish()

    def left_at(self, step: Value, depth: int) -> Value:
        code, indices, lefts = self.values.code, self.values.indices, self.root.inputs[:-1]
        lane, lanes = indices.lanes(depth, COLUMNS)
        counts = [sizes.ceil_div(left.shape[2], depth) for left in lefts]
        if len(lefts) == 1:
            return self.load_left(lefts[0], (indices.variable("step", counts[0], step) * depth + lane, lanes))
        tiles = self.rows[1].tiles | lanes.tiles
        chosen: list[Value] = []
        for left, count, start in zip(lefts, counts, itertools.accumulate(counts, initial=0), strict=False):
            own_step = code.let(f"{{0}} - {start}", step) if start else step
            k = indices.variable("step", count, own_step) * depth + lane
            region, address, bounds = locate(self.values.storage, left, (self.batch, self.rows[0], k))
            assert not bounds and left.shape[2] % depth == 0
            parts = [code.pointer(region.buffer, region.dtype, "read"), indices.spread(indices.render(address), tiles)]
            if chosen:
                parts = [
                    code.let("tl.where({0} < 0, {1}, {2})", own_step, *pair) for pair in zip(chosen, parts, strict=True)
                ]
            chosen = parts
        return indices.load_at(chosen[0], chosen[1], None, tiles)

    def load_left(self, left: Tensor, span: Span) -> Value:
        """This tile's rows of `left`, at the positions `span` of its depth."""
        indices, k, tiles = self.values.indices, span[0], self.rows[1].tiles | span[1].tiles
        if indexing.through_views(left, indexing.axes(left.shape))[0] in self.values.inlined:
            return self._compute_left(left, k, tiles)
        region, address, bounds = locate(self.values.storage, left, (self.batch, self.rows[0], k))
        inside = indices.all_of(
            [self._inside(left, k, bounds), indices.holds(indexing.undecided([(k, left.shape[2])]))]
        )
        pointer = self.values.code.pointer(region.buffer, region.dtype, "read")
        return load_padded(self.values, left, pointer, indices.render(address), inside, tiles)

    def _compute_left(self, left: Tensor, k: Size, tiles: frozenset[str]) -> Value:
        bounds = indexing.undecided([(k, left.shape[2])])
        value = self.values.at(left, (self.batch, self.rows[0], k), bounds)
        return as_operand(self.values, left, value, self.values.indices.holds(bounds), tiles)

    def _inside(self, left: Tensor, k: Size, bounds: tuple[Bound, ...]) -> Value | None:
        """Where a padded operand is not padding. For a conv this is looked up in one bit per tap, made up front."""
        code, indices = self.values.code, self.values.indices
        period, depth = tap_period(left), left.shape[2]
        if not bounds or period is None or not isinstance(depth, int) or depth % period or depth // period > _MOST_TAPS:
            return indices.holds(bounds)
        channel = sizes.index("channel", period)
        taps = [
            locate(self.values.storage, left, (self.batch, self.rows[0], start + channel))[2]
            for start in range(0, depth, period)
        ]
        if any(sizes.as_atom(channel) in sizes.variables(position) for tap in taps for position, _ in tap):
            return indices.holds(bounds)
        bits = self.values.literal(sum(1 << number for number, tap in enumerate(taps) if not tap), dtypes.INT32)
        for number, tap in enumerate(taps):
            if inside := indices.holds(tap):
                bits = code.let(f"{{0}} | ({{1}}.to(tl.int32) << {number})", bits, inside, stem="taps")
        tap_number = sizes.minimum(k // period, _MOST_TAPS)
        return code.let("({0} >> {1}) & 1 != 0", bits, indices.render(tap_number), stem="mask")
