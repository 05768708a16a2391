"""Kernels in which each lane computes one element: arithmetic, copies, gathers, scatters and small windows."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.compiler.graph import indexing
from tensorkiln.compiler.graph.primitives import Reduce, Scatter
from tensorkiln.compiler.kernels.code import Draft, power_of_two
from tensorkiln.compiler.kernels.indices import COLUMNS, FLAT, ROWS
from tensorkiln.compiler.kernels.template import EMULATED_TILE, Template
from tensorkiln.compiler.kernels.values import Values
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Size


@dataclass(frozen=True)
class Tile:
    """`rows` by `columns` elements. The innermost `inner_axes` make the columns; with none, the tile is flat."""

    rows: int
    warps: int
    columns: int = 1
    inner_axes: int = 0

    def __str__(self) -> str:
        return f"{self.rows}{f'x{self.columns}' if self.inner_axes else ''} warps={self.warps}"


class Pointwise(Template[Tile]):
    def tactics(self) -> list[Tile]:
        target, total = self.options.target, self.extent(self.group.order)
        if target.emulated:
            return [Tile(min(power_of_two(sizes.highest(total)), EMULATED_TILE), 4)]
        # Eight elements a thread make 16-byte accesses. Small tensors spread thinner, to reach every multiprocessor.
        share = power_of_two(sizes.typical(total) // target.multiprocessors)
        flat = (
            [Tile(1024, 4), Tile(2048, 4), Tile(512, 4), Tile(2048, 8)]
            if share > 512
            else [Tile(256, 4), Tile(256, 1), Tile(512, 4)]
        )
        crossed = self._transposing_tiles(4096 if share > 4096 else 1024)
        return [*crossed, *flat][: len(crossed) + self.options.effort + 1]

    def _transposing_tiles(self, elements: int) -> list[Tile]:
        """Tiles that are contiguous both ways, if some access runs along another axis than the innermost."""
        order = self.group.order
        values, flat = self._write(Tile(1024, 4))[:2]
        shape = tuple(self.group.domain[axis] for axis in order)
        variables = indexing.axes(shape)
        for address in values.indices.accesses if len(order) > 1 else ():
            (spread,) = indexing.bind([address], (flat,), (indexing.flatten(variables, shape),))
            steps = indexing.mean_steps(spread, shape)
            fastest = min(range(len(order)), key=lambda axis: (steps[axis] or float("inf"), -axis))
            if steps[-1] > 2 and fastest < len(order) - 1:
                columns = min(power_of_two(sizes.highest(self.extent(order[fastest + 1 :]))), 64)
                return [
                    Tile(count // columns, 4, columns, len(order) - 1 - fastest) for count in (elements, elements // 2)
                ]
        return []

    def draft(self, tactic: Tile) -> Draft:
        values, _, programs = self._write(tactic)
        root = self.group.root.op
        name = "scatter" if isinstance(root, Scatter) else "window" if isinstance(root, Reduce) else "pointwise"
        return values.code.finish(name, [programs], tactic.warps)

    def _write(self, tile: Tile) -> tuple[Values, Size, Size]:
        values = self.start()
        indices, order = values.indices, self.group.order
        outer, inner = order[: len(order) - tile.inner_axes], order[len(order) - tile.inner_axes :]
        across = sizes.ceil_div(self.extent(inner), tile.columns)
        programs = sizes.ceil_div(self.extent(outer), tile.rows) * across
        program = indices.program(programs)
        row, _ = indices.tile("row", self.extent(outer), program // across, tile.rows, ROWS if inner else FLAT)
        column = indices.tile("column", self.extent(inner), program % across, tile.columns, COLUMNS)[0] if inner else 0
        values.position = self.position((outer, row), (inner, column))
        if isinstance(self.group.root.op, Scatter):
            self._scatter(values, self.group.root.op)
        else:
            values.store(self.group.stores)
        return values, row, programs

    def _scatter(self, values: Values, op: Scatter) -> None:
        ((root, region),) = self.group.stores
        _, updates, *chosen = root.inputs
        index, valid = values.resolve(chosen, root.shape, values.position, (), op.fault)
        # Every lane must take part, also where neither the index nor the update varies.
        lanes = values.indices.render(indexing.flatten(values.position, updates.shape)).tiles
        value = values.at(updates, values.position)
        value = type(value)(value.text, value.level, value.tiles | lanes)
        values.indices.store(
            region, index, value, values.indices.holds(valid), f"atomic_{op.function}" if op.function else "store"
        )
