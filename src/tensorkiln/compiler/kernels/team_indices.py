"""Memory accesses in a kernel of teams, where each tile needs a layout and each copy a place in shared memory."""

from __future__ import annotations

import numpy as np

from tensorkiln.compiler.kernels.code import Code, Value
from tensorkiln.compiler.kernels.indices import COLUMNS, Indices
from tensorkiln.compiler.kernels.mapped_indices import MappedIndices
from tensorkiln.plan.program import TensorMap
from tensorkiln.plan.sizes import Size


class LaidOutIndices(Indices):
    layout = "teams.SUMS"  # of the lanes that are made next

    def _lane_text(self, block: int, orientation: str) -> str:
        return f"teams.lanes({block}, {int(orientation == COLUMNS)}, {self.layout})"


class FetcherIndices(LaidOutIndices):
    """A load becomes the copy of a step's left operand into the ring."""

    def __init__(self, code: Code, itemsize: int, depth: int) -> None:
        super().__init__(code)
        self.layout = f"teams.copy_layout({itemsize}, {depth})"

    def _read(self, pointer: Value, offset: Value, mask: Value | None, cache: str) -> Value:
        self.code.line(f"teams.gather_left(ring, stage, {pointer} + {offset}, {mask})")
        return Value("None")


class TeamIndices(LaidOutIndices, MappedIndices):
    """Matrices come in through inlets, and leave through outlets or through the room of an inlet's used piece."""

    def __init__(self, code: Code) -> None:
        super().__init__(code)
        self.inlets: dict[Value, int] = {}  # the maps that are read, with the bytes of an element
        self.outlets: dict[Value, int] = {}
        self._received: dict[str, tuple[np.dtype, Size]] = {}  # inlets with room for a piece of this type and place

    def load_column(self, pointer: Value, offset: Value) -> Value:
        return self.load_at(pointer, offset, None)

    def _write(self, call: str, arguments: str) -> None:
        self.code.line(f"teams.{call}({arguments})")

    def _load_piece(self, matrix: TensorMap, dtype: np.dtype) -> Value:
        window, piece = self.window, self.code.fresh("x")
        name = self.code.tensor_map(matrix, dtype, (window.shape[0], window.width), "read")
        inlet = f"inlets[{_place(name, dtype, self.inlets)}]"
        self.code.line(f"{piece} = teams.receive({inlet}, role, lap, {self.render(window.place)})")
        self._received[inlet] = dtype, window.place
        return self.code.here(piece, window.tiles)

    def _store_piece(self, name: Value, dtype: np.dtype, corner: str, value: str) -> None:
        for inlet, room in self._received.items():
            if room == (dtype, self.window.place):
                del self._received[inlet]
                place = self.render(self.window.place)
                return self.code.line(f"teams.send_back({name}, {inlet}, role, {place}, {corner}, {value})")
        self.code.line(f"teams.send({name}, outlets[{_place(name, dtype, self.outlets)}], role, {corner}, {value})")


def _place(name: Value, dtype: np.dtype, maps: dict[Value, int]) -> int:
    """The map's number among `maps`, which it joins if it is new."""
    maps[name] = dtype.itemsize
    return list(maps).index(name)
