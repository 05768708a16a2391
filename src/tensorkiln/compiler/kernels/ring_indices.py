"""Memory accesses in kernels that keep their operands in rings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tensorkiln.compiler.graph import dtypes, indexing
from tensorkiln.compiler.kernels.code import Value, type_name
from tensorkiln.compiler.kernels.indices import COLUMNS, ROWS, Span
from tensorkiln.compiler.kernels.team_indices import LaidOutIndices
from tensorkiln.compiler.storage import Region
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Size


class RingIndices(LaidOutIndices):
    def run(self, stem: str, extent: Size, start: Size, length: int, orientation: str) -> Span:
        """`length` positions from `start` on. Unlike a `tile`, all of them may lie past the end."""
        lanes = self.lanes(length, orientation)[1]
        positions = self.code.let("{0} + {1}", self.render(start), lanes, stem=stem)
        if not sizes.known_le(start + length, extent):
            self.mask_past(lanes, positions, extent)
        return self.variable(stem, extent, positions), positions


class CopyIndices(RingIndices):
    """While there is a `destination`, a load becomes a copy into a ring."""

    destination: str | None = None  # a buffer and its stage

    def _read(self, pointer: Value, offset: Value, mask: Value | None, cache: str) -> Value:
        if not self.destination:
            return super()._read(pointer, offset, mask, cache)
        self.code.line(f"rings.copy({self.destination}, {pointer} + {offset}, {mask})")
        return Value("None")

    @contextmanager
    def fetching(self, layout: str) -> Iterator[None]:
        """For copies among ordinary loads."""
        before, self.layout = self.layout, layout
        yield
        self.layout, self.destination = before, None


class ResultIndices(RingIndices):
    """Tiles are laid out as tensor cores leave them. A whole one of results is dealt again, to store vectors."""

    layout = "rings.SUMS"

    def cover(self, extents: Sequence[Size], start: Size, shape: tuple[int, int]) -> tuple[Span, Span]:
        """The rows and columns of the tile of results."""
        self._extents, self._start, self._shape = extents, start, shape
        self._covered = self._spans()
        return self._covered

    def _spans(self) -> tuple[Span, Span]:
        (queries, width), (rows, columns) = self._extents, self._shape
        return self.run("query", queries, self._start, rows, ROWS), self.run("column", width, 0, columns, COLUMNS)

    def store(
        self, region: Region, index: Sequence[Size], value: Value, condition: Value | None = None, call: str = "store"
    ) -> None:
        (row, rows), (column, columns) = self._covered
        if not condition and value.tiles == rows.tiles | columns.tiles and region.dtype != dtypes.BOOL:
            itemsize = min(region.dtype.itemsize, 4)
            self.layout = f"rings.vector_layout({itemsize}, {self._shape[1]})"
            (new_row, rows), (new_column, columns) = self._spans()
            self.layout = ResultIndices.layout
            index = indexing.bind(index, (row, column), (new_row, new_column))
            name = self.code.fresh("vectors")
            self.code.line(f"{name} = rings.as_vectors(maths.cast({value}, {type_name(region.dtype)}), {itemsize})")
            value = self.code.here(name, rows.tiles | columns.tiles)
        super().store(region, index, value, condition, call)
