"""More tactics for large convolutions with few filters, whose time goes into fetching each pixel once for every tap.

A program takes the same pixels of several neighbouring lines of the result, so one line of input serves them all.
"""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.compiler.graph import indexing
from tensorkiln.compiler.graph.primitives import Lines
from tensorkiln.compiler.kernels import matmul_tactics
from tensorkiln.compiler.kernels.code import Value, power_of_two
from tensorkiln.compiler.kernels.indices import COLUMNS, ROWS, Indices, Order, Span
from tensorkiln.compiler.kernels.matmul_tactics import Tiling
from tensorkiln.compiler.kernels.product_tile import ProductTile
from tensorkiln.compiler.kernels.team_product import TeamProduct
from tensorkiln.compiler.kernels.values import Values
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Size

_MOST_FILTERS = 64
_STEP_BYTES = 64
_TIMED = (0, 1, 3, 4)  # by effort
_STACKS = ((4, 2), (4, 3), (2, 2), (3, 2))  # (lines, stages)


@dataclass(frozen=True)
class Stack(Tiling):
    lines: int = 2

    def __str__(self) -> str:
        return f"{super().__str__()} lines={self.lines}"


class StackedConv(TeamProduct):
    @property
    def lines(self) -> Lines:
        assert self.op.lines
        return self.op.lines

    def tactics(self) -> list[Tiling]:
        options, (_, m, n) = self.options, self.group.domain
        is_large = sizes.typical(m) >= 256 * options.target.multiprocessors and sizes.highest(n) <= _MOST_FILTERS
        stacks = self.stacks()[: _TIMED[options.effort]] if options.gpu is not None and is_large else []
        return [*super().tactics(), *stacks]

    def stacks(self) -> list[Stack]:
        """All that can compute this convolution, whatever its size."""
        problem = self.problem()
        n = min(max(power_of_two(sizes.highest(problem.n)), 16), _MOST_FILTERS)
        k = matmul_tactics.step_depth(problem, _STEP_BYTES)
        if problem.itemsize > 2 or problem.run > 1 or problem.depth % (self.lines.taps * k) != 0:
            return []
        stacks = [
            Stack(64, n, k, 4, stages, lines=lines) for lines, stages in _STACKS if self.lines.height % lines == 0
        ]
        return [matmul_tactics.dealt(stack, problem, self.options.target) for stack in stacks]

    def _counts(self, tactic: Tiling) -> tuple[Size, Size, Size]:
        batches, downs, across = super()._counts(tactic)
        if isinstance(tactic, Stack):
            downs = sizes.ceil_div(self.group.domain[1] // tactic.lines, tactic.m)
        return batches, downs, across

    def _rows(self, indices: Indices, tactic: Tiling, down: Size, order: Order | None = None) -> list[Span]:
        if not isinstance(tactic, Stack):
            return super()._rows(indices, tactic, down, order)
        m, height, length = self.group.domain[1], self.lines.height, self.lines.length
        pixel, pixels = indices.tile("m", m // tactic.lines, down, tactic.m, ROWS, order)
        extents = (m // (height * length), height // tactic.lines, length)
        # As variables of their own, so that a row's parts can be told apart again.
        image, stack, within = (
            indices.variable("at", extent, indices.render(at))
            for at, extent in zip(indexing.unflatten(pixel, extents), extents, strict=True)
        )
        first = (image * height + stack * tactic.lines) * length + within
        return [(first + line * length, pixels) for line in range(tactic.lines)]

    def multiply(self, tiles: list[ProductTile], tactic: Tiling, part: Size) -> list[Values]:
        if not isinstance(tactic, Stack):
            return super().multiply(tiles, tactic, part)
        code, indices, left = tiles[0].values.code, tiles[0].values.indices, self.group.root.inputs[0]
        steps = left.shape[2] // (self.lines.taps * tactic.k)
        for tile in tiles:
            tile.start()
        with code.block(f"for step in range({steps}):"):
            step = indices.variable("step", steps, code.here("step"))
            (across, across_lanes), (down, down_lanes) = (indices.lanes(tactic.k, way) for way in (COLUMNS, ROWS))
            loaded: dict[int, Value] = {}  # by the line of input
            for tap in range(self.lines.taps):
                start = (tap * steps + step) * tactic.k
                for number, tile in enumerate(tiles):
                    line = number * self.lines.stride + tap
                    if line not in loaded:
                        loaded[line] = tile.load_left(left, (start + across, across_lanes))
                    tile.add(loaded[line], (start + down, down_lanes))
        return [piece for tile in tiles for piece in tile.finish()]
