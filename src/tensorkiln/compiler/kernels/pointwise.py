"""Kernels in which each lane computes one element: arithmetic, copies, gathers, scatters and small windows."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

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
    patch: tuple[int, ...] = ()  # neighbouring pixels for each lane, whose windows share their loads

    def __str__(self) -> str:
        patch = f" patch={'x'.join(map(str, self.patch))}" if self.patch else ""
        return f"{self.rows}{f'x{self.columns}' if self.inner_axes else ''} warps={self.warps}{patch}"


_LARGE_TILES = (Tile(1024, 4), Tile(512, 4), Tile(2048, 4), Tile(2048, 8))
_SMALL_TILES = (Tile(256, 4), Tile(128, 4), Tile(512, 4), Tile(256, 1))
_MOST_WIDE_TAPS = 16  # with more, eight elements a thread spill registers
_PATCHES = ((2, 4), (2, 7), (1, 7), (2, 5), (2, 2), (1, 5), (1, 4), (1, 3), (1, 2))


class Pointwise(Template[Tile]):
    def tactics(self) -> list[Tile]:
        return list(dict.fromkeys(map(self._in_whole_runs, self._tiles()))) if self.group.run > 1 else self._tiles()

    def _in_whole_runs(self, tile: Tile) -> Tile:
        length = sizes.known_factor(self.group.domain[self.group.order[-1]])
        columns = max(math.gcd(tile.rows, length, 64), self.group.run)
        return replace(tile, rows=max(tile.rows // columns, 1), columns=columns, inner_axes=1)

    def _tiles(self) -> list[Tile]:
        target, total = self.options.target, self.extent(self.group.order)
        if target.emulated:
            return [Tile(min(power_of_two(sizes.highest(total)), EMULATED_TILE), 4)]
        # Eight elements a thread make 16-byte accesses. Small tensors spread thinner, to reach every multiprocessor.
        share = sizes.typical(total) // target.multiprocessors
        flat = _LARGE_TILES if share > 512 and self._taps <= _MOST_WIDE_TAPS else _SMALL_TILES
        special = [*self._patch_tiles(share), *self._transposing_tiles(4096 if share > 4096 else 1024)]
        return [*special, *flat[: 1 if special and self.options.effort < 3 else self.options.effort + 1]]

    @property
    def _taps(self) -> int:
        root = self.group.root
        return (
            sizes.highest(sizes.product(root.inputs[0].shape[x] for x in root.op.axes))
            if isinstance(root.op, Reduce)
            else 1
        )

    def _patch_tiles(self, share: int) -> list[Tile]:
        if not isinstance(self.group.root.op, Reduce) or len(self.group.order) < 3:
            return []
        height, width = (sizes.known_factor(self.group.domain[axis]) for axis in self.group.order[-3:-1])
        patches = [(h, w) for h, w in _PATCHES if height % h == 0 and width % w == 0 and share >= 512 * h * w]
        # Four channels a thread leave registers for the patch. Two can be faster still for large windows.
        rows = (2048, 1024) if self.group.root.dtype.itemsize == 1 else (512, 256)
        return [Tile(count, 4, patch=patch) for patch in patches[: max(self.options.effort, 1)] for count in rows]

    def _transposing_tiles(self, elements: int) -> list[Tile]:
        """Tiles that are contiguous both ways, if some access runs along another axis than the innermost."""
        order = self.group.order
        if self.group.run > 1:
            return []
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
        steps = dict(zip(order[-1 - len(tile.patch) : -1], tile.patch, strict=True)) if tile.patch else {}
        extents = tuple(self.group.domain[axis] // steps.get(axis, 1) for axis in outer)
        across = sizes.ceil_div(self.extent(inner), tile.columns)
        programs = sizes.ceil_div(sizes.product(extents), tile.rows) * across
        program = self.program(indices, programs)
        row, _ = indices.tile("row", sizes.product(extents), program // across, tile.rows, ROWS if inner else FLAT)
        column = indices.tile("column", self.extent(inner), program % across, tile.columns, COLUMNS)[0] if inner else 0
        corner = list(self.position((inner, column)))
        for axis, at in zip(outer, indexing.unflatten(row, extents), strict=True):
            corner[axis] = at * steps.get(axis, 1)
        values.position = tuple(corner)
        if isinstance(self.group.root.op, Scatter):
            self._scatter(values, self.group.root.op)
        elif steps:
            self._patch(values, steps)
        else:
            values.store(self.group.stores)
        return values, row, programs

    def _patch(self, values: Values, steps: dict[int, int]) -> None:
        shifts = (dict(zip(steps, shift, strict=True)) for shift in np.ndindex(*steps.values()))
        positions = [tuple(at + shift.get(axis, 0) for axis, at in enumerate(values.position)) for shift in shifts]
        for position, value in zip(positions, values.windows(self.group.root, positions), strict=True):
            values.position, values.given[self.group.root] = position, value
            values.store(self.group.stores)

    def _scatter(self, values: Values, op: Scatter) -> None:
        ((root, region),) = self.group.stores
        _, updates, *chosen = root.inputs
        index, valid = values.resolve(chosen, root.shape, values.position, (), op.fault)
        # Every lane must take part, also where neither the index nor the update varies.
        lanes = values.indices.render(indexing.flatten(values.position, updates.shape)).tiles
        value = values.at(updates, values.position)
        value = replace(value, tiles=value.tiles | lanes)
        values.indices.store(
            region, index, value, values.indices.holds(valid), f"atomic_{op.function}" if op.function else "store"
        )
