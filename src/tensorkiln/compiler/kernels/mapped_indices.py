"""Memory accesses through tensor maps, with which the GPU's copy engine (TMA) moves whole tiles of a plain matrix."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.compiler.graph import dtypes
from tensorkiln.compiler.kernels.code import Code, Value, is_wide, type_name
from tensorkiln.compiler.kernels.indices import Indices, Span
from tensorkiln.compiler.kernels.pieces import split
from tensorkiln.compiler.storage import Region
from tensorkiln.plan import sizes
from tensorkiln.plan.program import TensorMap
from tensorkiln.plan.sizes import Size

_ALIGNMENT = 16  # bytes, of the start and the end of each row


def as_matrix(region: Region, address: Size, position: Sequence[Size], shape: Sequence[Size]) -> TensorMap | None:
    """A map to read with, if `address` is that of the variables `position` in a matrix with aligned, dense rows."""
    (row, column), (rows, columns), itemsize = position, shape, region.dtype.itemsize
    stride = dict(sizes.terms(address)).get((sizes.as_atom(row),), 0)  # type: ignore[arg-type]
    offset = address - row * stride - column
    if not isinstance(offset, int) or not isinstance(columns, int) or stride < columns or is_wide(rows):
        return None
    if any(count * itemsize % _ALIGNMENT for count in (offset, columns, stride)):
        return None
    return TensorMap(region.buffer, "read", offset * itemsize, rows, columns, stride)


@dataclass(frozen=True)
class Window:
    """The part of a matrix that one piece of a tile covers."""

    position: tuple[Size, Size]  # index variables
    extents: tuple[Size, Size]  # of the matrix
    corner: tuple[Value, Value]  # of the tile
    shape: tuple[int, int]  # of the tile
    width: int  # of each piece
    place: Size  # among the pieces
    tiles: frozenset[str]


class MappedIndices(Indices):
    """Accesses to just the `window` of a matrix in the arena go through a map, and all others through pointers."""

    window = Window((0, 0), (0, 0), (Value("0"), Value("0")), (0, 0), 0, 0, frozenset())  # covers nothing

    def __init__(self, code: Code) -> None:
        super().__init__(code)
        self.has_stored = False
        self._loaded: dict[TensorMap, list[str]] = {}

    def cover(self, rows: Span, columns: Span, extents: tuple[Size, Size]) -> None:
        """Make the window a whole tile."""
        (top, height), (left, width) = self.covered_by(rows[0]), self.covered_by(columns[0])
        tiles = rows[1].tiles | columns[1].tiles
        self.window = Window((rows[0], columns[0]), extents, (top, left), (height, width), width, 0, tiles)

    def load(self, region: Region, index: Sequence[Size], condition: Value | None) -> Value:
        if not condition and (matrix := self._matrix(region, index)):
            self.forward(region, index, self._load_piece(matrix, region.dtype))
        return super().load(region, index, condition)

    def _load_piece(self, matrix: TensorMap, dtype: np.dtype) -> Value:
        code, window = self.code, self.window
        if matrix not in self._loaded:  # the whole tile at once, since each load is waited for
            name, tile = code.tensor_map(matrix, dtype, window.shape, "read"), code.fresh("x")
            code.line("{} = {}.load([{}, {}])".format(tile, name, *window.corner))
            self._loaded[matrix] = split(code, tile, window.shape, window.width)
        assert isinstance(window.place, int)
        return code.here(self._loaded[matrix][window.place], window.tiles)

    def store(
        self, region: Region, index: Sequence[Size], value: Value, condition: Value | None = None, call: str = "store"
    ) -> None:
        is_whole = not condition and call == "store" and value.tiles == self.window.tiles
        if is_whole and (matrix := self._matrix(region, index)):
            window = self.window
            name = self.code.tensor_map(matrix, region.dtype, (window.shape[0], window.width), region.access)
            corner = f"{window.corner[0]}, {window.corner[1]} + {self.render(window.place * window.width)}"
            self._store_piece(name, region.dtype, corner, f"maths.cast({value}, {type_name(region.dtype)})")
            self.has_stored = True
        else:
            super().store(region, index, value, condition, call)

    def _store_piece(self, name: Value, dtype: np.dtype, corner: str, value: str) -> None:
        self.code.line(f"{name}.store([{corner}], {value})")

    def _matrix(self, region: Region, index: Sequence[Size]) -> TensorMap | None:
        # The maps of inputs and outputs would have to be made again for each run.
        if (
            not self.window.tiles
            or region.buffer.space != "arena"
            or region.dtype == dtypes.BOOL
            or region.dtype.itemsize > 4
        ):
            return None
        return as_matrix(region, region.address(tuple(index)), self.window.position, self.window.extents)
