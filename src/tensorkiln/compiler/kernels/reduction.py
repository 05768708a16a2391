"""Kernels that reduce rows, perhaps several times over, and compute on with the results: softmax, norms, pools."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tensorkiln.compiler.graph import dtypes, indexing, maths
from tensorkiln.compiler.graph.primitives import Reduce
from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.kernels.code import Draft, Value, number_text, power_of_two, type_name
from tensorkiln.compiler.kernels.indices import COLUMNS, ROWS, Indices, Span
from tensorkiln.compiler.kernels.template import EMULATED_TILE, Template
from tensorkiln.compiler.kernels.values import Values
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Size

_COMBINERS = {"add": "maths.add", "mul": "maths.mul", "max": "maths.maximum", "min": "maths.minimum"}
_WARP_ELEMENTS, _MOST_CHUNKS = 256, 8
_LONGEST_HELD_ROW = 8192  # in registers, so that it is read only once


@dataclass(frozen=True)
class Rows:
    rows: int
    depth: int  # elements of a row at a time
    warps: int
    chunks: int = 1  # of `depth` elements each, that together hold a row

    def __str__(self) -> str:
        return f"{self.rows}x{self.depth} warps={self.warps}" + f" chunks={self.chunks}" * (self.chunks > 1)


def in_chunks(length: Size) -> list[Rows]:
    """A row that is no power of two, without idle lanes. No chunk is wider than a warp, so warps exchange nothing."""
    if not isinstance(length, int):
        return []
    depth = math.gcd(length, _WARP_ELEMENTS)
    if depth < 32 or not 3 <= length // depth <= _MOST_CHUNKS:
        return []
    return [Rows(rows * _WARP_ELEMENTS // depth, depth, 4, length // depth) for rows in (4, 8)]


class _TileIndices(Indices):
    """Loads a vector, such as a norm's gain, for each row. Loaded once, it would have to pass through shared memory."""

    rows: frozenset[str] = frozenset()

    def load_at(
        self,
        pointer: Value,
        offset: Value,
        condition: Value | None,
        tiles: frozenset[str] = frozenset(),
        cache: str = "",
    ) -> Value:
        return super().load_at(pointer, offset, condition, tiles | self.rows if offset.tiles else tiles, cache)


class Reduction(Template[Rows]):
    @property
    def _axes(self) -> tuple[list[int], list[int]]:
        """Those kept and those reduced, each from outermost to innermost."""
        assert isinstance(self.group.root.op, Reduce)
        order, reduced = self.group.order, self.group.root.op.axes
        return [axis for axis in order if axis not in reduced], [axis for axis in order if axis in reduced]

    def tactics(self) -> list[Rows]:
        kept, reduced = self._axes
        most_rows, length = (power_of_two(sizes.highest(self.extent(axes))) for axes in (kept, reduced))
        if self.options.target.emulated:
            depth = min(length, EMULATED_TILE)
            return [Rows(min(most_rows, EMULATED_TILE // depth), depth, 4)]
        share = power_of_two(sizes.typical(self.extent(kept)) // self.options.target.multiprocessors)
        usual = power_of_two(sizes.typical(self.extent(reduced)))
        if self.group.order[-1] in reduced:
            depth = length if length <= min(_LONGEST_HELD_ROW, 4 * usual) else min(usual, 4096)
            shapes = [(max(1, min(elements // depth, share)), depth) for elements in (2048, 1024, 4096, 8192)]
        else:  # neighbours in memory are in different rows
            widths = (64, 128, 32, 256) if share >= 64 else (16, 32, 8, 64)
            shapes = [(rows, min(usual, 4096 // rows)) for rows in widths]
        tactics = [
            Rows(min(rows, most_rows), depth, max(1, min(16, rows * depth // per_warp)))
            for per_warp in (512, 256, 1024)
            for rows, depth in shapes
        ]
        if self.group.order[-1] not in reduced and share >= 512:  # a lone warp exchanges nothing through memory
            tactics.insert(1, Rows(128, min(usual, 16), 1))
        if self.group.order[-1] in reduced and share >= 16:
            tactics[1:1] = in_chunks(self.extent(reduced))
        return list(dict.fromkeys(tactics))[: 1 + 2 * self.options.effort]

    def draft(self, tactic: Rows) -> Draft:
        values = self.start()
        values.indices = indices = _TileIndices(values.code)
        kept, reduced = self._axes
        programs = sizes.ceil_div(self.extent(kept), tactic.rows)
        if self.group.order[-1] in reduced and sizes.typical(programs) > 4 * self.options.target.multiprocessors:
            values.code.start_next()  # the large product after such a norm is slow to start
        program = self.program(indices, programs)
        row, rows = indices.tile("row", self.extent(kept), program, tactic.rows, ROWS)
        indices.rows = rows.tiles
        held, length = [], self.extent(reduced)
        if sizes.highest(length) <= tactic.chunks * tactic.depth and sizes.lowest(length) > 0:
            held = [indices.tile("k", length, chunk, tactic.depth, COLUMNS) for chunk in range(tactic.chunks)]
        sweep = _Sweep(self, values, tactic, row, rows.tiles, held)
        for tensor in self.group.members:
            if isinstance(tensor.op, Reduce) and tensor in self.group.live:
                values.given[tensor] = sweep.reduce(tensor, tensor.op.function)
        along = {sizes.as_atom(indexing.axes(self.group.domain)[axis]) for axis in reduced}
        long = [store for store in self.group.stores if self._is_long(store[0], along)]
        values.position = self.position((kept, row))
        values.store(store for store in self.group.stores if store not in long)
        if tactic.chunks > 1:
            values.code.stop_hoisting()  # registers are better spent on more rows at a time
        for _ in sweep.over_row() if long else ():
            values.store(long)
        return values.code.finish("reduction", [programs], tactic.warps)

    def _is_long(self, member: Tensor, along: set[sizes.Atom | None]) -> bool:
        """Whether it has a value for each element of a row."""
        if None in along:  # an axis of size 0 or 1 has no variable
            return member.size != self.group.root.size
        return any(not along.isdisjoint(sizes.variables(position)) for position in self.group.members[member])


@dataclass
class _Sweep:
    template: Reduction
    values: Values
    tactic: Rows
    row: Size
    row_tiles: frozenset[str]
    held: list[Span]  # the positions in each chunk of a row, where it fits in registers

    def over_row(self) -> Iterator[Value]:
        """Gives the positions for each copy of some code that, together, runs for all of a row."""
        kept, reduced = self.template._axes
        code, indices, length = self.values.code, self.values.indices, self.template.extent(reduced)
        for k, positions in self.held:
            self.values.position = self.template.position((kept, self.row), (reduced, k))
            yield positions
        if self.held:
            return
        steps, name = sizes.ceil_div(length, self.tactic.depth), code.fresh("step")
        with code.block(f"for {name} in range({indices.render(steps)}):"):
            if sizes.lowest(length) <= 0:
                code.stop_hoisting()  # an empty row has nothing to load
            k, positions = indices.tile(
                "k", length, indices.variable("step", steps, code.here(name)), self.tactic.depth, COLUMNS
            )
            self.values.position = self.template.position((kept, self.row), (reduced, k))
            yield positions

    def reduce(self, tensor: Tensor, function: str) -> Value:
        values, code, (source,) = self.values, self.values.code, tensor.inputs
        dtype, combiner, total = dtypes.computed_as(tensor.dtype), _COMBINERS[function], code.fresh("total")
        identity = number_text(maths.identity(function, dtype), dtype)
        shape = f"({self.tactic.rows}, {self.tactic.depth})"
        if not self.held:
            code.line(f"{total} = tl.full({shape}, {identity}, {type_name(dtype)})")
        for chunk, positions in enumerate(self.over_row()):
            value = values.member(source) if source in values.group.members else values.at(source, values.position)
            if inside := values.indices.mask(positions.tiles):
                value = code.let(
                    "tl.where({0}, {1}, {2})", inside, value, values.literal(maths.identity(function, dtype), dtype)
                )
            code.line(
                f"{total} = tl.broadcast_to({value}, {shape})"
                if self.held and not chunk
                else f"{total} = {combiner}({total}, {value})"
            )
        result = code.fresh("reduced")
        code.line(f"{result} = tl.reduce({total}, 1, {combiner})[:, None]")
        return code.here(result, self.row_tiles)
