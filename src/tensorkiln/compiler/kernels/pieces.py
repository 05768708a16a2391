"""A product's tile in narrower pieces, for its epilogue."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.compiler.kernels.code import Code
from tensorkiln.plan.sizes import Size

THREADS_ACROSS = 4  # of a warp, in one row of a tensor core's result


def split(code: Code, tile: str, shape: tuple[int, int], columns: int) -> list[str]:
    """The tile in pieces of `columns`, from left to right. Each thread keeps its own registers."""
    pieces, (height, width) = [tile], shape
    while width > columns:
        width //= 2
        for piece in pieces:
            halves = f"tl.permute(tl.reshape({piece}, {height, 2, width}), (0, 2, 1))"
            code.line(f"{piece}_0, {piece}_1 = tl.split({halves})")
        pieces = [f"{piece}_{half}" for piece in pieces for half in (0, 1)]
    return pieces


@dataclass(frozen=True)
class Dealing:
    """An order of a tile's rows and columns that leaves each thread the sums which it will store.

    Tensor cores give a thread 2 of every 8 columns, and a warp 16 rows. To move 16 bytes at once, Triton gives a thread
    a run of columns, and a warp 8 rows. Where the two agree, no value goes through shared memory. The result is right
    for any layout.
    """

    piece: int  # columns
    warps: int

    def row(self, lane: Size) -> Size:
        warps = self.warps
        return lane // (16 * warps) * 16 * warps + lane // 8 % 2 * 8 * warps + lane // 16 % warps * 8 + lane % 8

    def column(self, lane: Size) -> Size:
        run = self.piece // THREADS_ACROSS
        return lane // self.piece * self.piece + lane // 2 % 4 * run + lane % self.piece // 8 * 2 + lane % 2

    def in_order(self, code: Code, tile: str, shape: tuple[int, int]) -> list[str]:
        """The pieces of a tile that was computed at `row` and `column`."""
        parts = (shape[0] // (16 * self.warps), self.warps, 2, 8, shape[1] // self.piece, self.piece // 8, 4, 2)
        code.line(f"{tile} = tl.reshape(tl.permute(tl.reshape({tile}, {parts}), (0, 2, 1, 3, 4, 6, 5, 7)), {shape})")
        return split(code, tile, shape, self.piece)

    def in_halves(self, code: Code, tile: str, shape: tuple[int, int]) -> list[str]:
        """The first and the second 8 of each 16 rows, of a tile whose columns alone were dealt."""
        parts = (shape[0] // 16, 2, 8, shape[1] // self.piece, self.piece // 8, 4, 2)
        ordered = f"tl.permute(tl.reshape({tile}, {parts}), (0, 2, 3, 5, 4, 6, 1))"
        code.line(f"{tile}_0, {tile}_1 = tl.split(tl.reshape({ordered}, {shape[0] // 2, shape[1], 2}))")
        return [f"{tile}_0", f"{tile}_1"]
