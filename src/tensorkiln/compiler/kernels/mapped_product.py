"""More tactics for large products of a plain matrix and a weight: tensor maps feed the loop, and no thread loads."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tensorkiln.compiler.graph import dtypes, indexing
from tensorkiln.compiler.kernels.code import Draft, Value, type_name
from tensorkiln.compiler.kernels.indices import ROWS
from tensorkiln.compiler.kernels.mapped_indices import MappedIndices, Window, as_matrix
from tensorkiln.compiler.kernels.matmul import Product
from tensorkiln.compiler.kernels.matmul_tactics import Tiling
from tensorkiln.compiler.kernels.pieces import split
from tensorkiln.compiler.kernels.product_tile import locate
from tensorkiln.compiler.kernels.values import Values
from tensorkiln.plan import sizes
from tensorkiln.plan.program import TensorMap
from tensorkiln.plan.sizes import Size

_FIRST_ARCH = 90
_STEP_BYTES = 128  # of depth: the widest swizzle
_LEAST_PRODUCTS = 1 << 31  # multiplications; smaller problems would not repay the time to compile
_BAND = 8  # rows of tiles that go through a large weight together
_TIMED = (0, 2, 5, 7)  # by effort
# (m, n, warps, stages, lasting programs on each multiprocessor, most registers)
_TILES = (
    (128, 256, 8, 4, 1, None), (128, 128, 4, 3, 0, None), (128, 128, 4, 3, 2, None), (128, 128, 8, 3, 0, 128),
    (128, 128, 8, 5, 1, None), (128, 256, 8, 3, 1, None), (256, 128, 8, 4, 1, None),
)  # fmt: skip


@dataclass(frozen=True)
class MappedTiling(Tiling):
    band: int = 1
    most_registers: int | None = None

    def __str__(self) -> str:
        limit = f" registers={self.most_registers}" if self.most_registers else ""
        return f"tma {super().__str__()}" + f" band={self.band}" * (self.band > 1) + limit


class MappedProduct(Product):
    def tactics(self) -> list[Tiling]:
        options, problem = self.options, self.problem()
        area = sizes.typical(problem.m * problem.n)
        is_large = (
            area >= options.target.multiprocessors * 128 * 128
            and area * sizes.typical(problem.depth) >= _LEAST_PRODUCTS
            and sizes.typical(problem.depth) * problem.itemsize >= 2 * _STEP_BYTES
        )
        if options.gpu is None or options.target.arch < _FIRST_ARCH or not is_large:
            return super().tactics()
        useful = [tiling for tiling in self.mapped_tactics() if tiling.n <= sizes.highest(problem.n)]
        return [*super().tactics(), *useful[: _TIMED[options.effort]]]

    def mapped_tactics(self) -> list[MappedTiling]:
        """All that can compute this product, whatever its size."""
        if not self._operands():
            return []
        target, problem, root = self.options.target, self.problem(), self.group.root
        band = _BAND if sizes.highest(self.right.buffer.nbytes) > target.l2_bytes // 4 else 1
        outside = {x for member in self.group.live if member is not root for x in member.inputs}
        residuals = sum(x not in self.group.members and x.size == root.size for x in outside)
        tilings = []
        for m, n, warps, stages, lasting, most_registers in _TILES:
            loop_bytes = (m + n) * _STEP_BYTES * stages
            # A lasting program loads its next tile during the epilogue. Others have the loop's memory to spare.
            room = target.shared_bytes // lasting - loop_bytes - 1024 if lasting else loop_bytes
            room -= m * n * 2 * residuals
            pieces = [x for x in (128, 64, 32) if self.run <= x < n and m * x * problem.stored_bytes <= room]
            if pieces:
                k = _STEP_BYTES // problem.itemsize
                tiling = MappedTiling(m, n, k, warps, stages, lasting=lasting, piece=pieces[0], band=band)
                tilings.append(replace(tiling, most_registers=most_registers))
        return tilings

    def _operands(self) -> tuple[TensorMap, TensorMap] | None:
        """[m, k] and [n, k], if both are plain matrices."""
        (left, *others, right), (batch, m, n) = self.group.root.inputs, self.group.domain
        if others or batch != 1 or self.right.buffer.space != "weight" or self.right.dtype.itemsize > 2:
            return None
        depth = left.shape[2]
        row, column, k = indexing.axes((m, n, depth))
        region, address, padding = locate(self.storage, left, (0, row, k))
        _, right_address, right_padding = locate(self.storage, right, (0, k, column))
        a = as_matrix(region, address, (row, k), (m, depth))
        b = as_matrix(self.right, right_address, (column, k), (n, depth))
        return (a, b) if a and b and not padding and not right_padding and region.buffer.space == "arena" else None

    def draft(self, tactic: Tiling) -> Draft:
        if not isinstance(tactic, MappedTiling):
            return super().draft(tactic)
        values = self.start()
        code, tiles = values.code, sizes.product(self._counts(tactic))
        values.indices = indices = MappedIndices(code)
        code.prefetch_for_next(self.right)
        if tactic.lasting:
            stride = tactic.lasting * self.options.target.multiprocessors
            programs = sizes.minimum(tiles, stride)
            # Flattened with the loop over depth, so that one pipeline runs on from tile to tile.
            with code.block(
                f"for tile in tl.range(tl.program_id(0), {indices.render(tiles)}, {stride}, flatten=True):"
            ):
                self._write_mapped_tile(values, indices, tactic, indices.variable("tile", tiles, code.here("tile")))
        else:
            programs = tiles
            self._write_mapped_tile(values, indices, tactic, indices.program(tiles))
        if indices.has_stored:
            code.line("maths.wait_for_tile_stores()")
        draft = code.finish(self.op.kind, [programs], tactic.warps, tactic.stages)
        return replace(draft, most_registers=tactic.most_registers)

    def _write_mapped_tile(self, values: Values, indices: MappedIndices, tactic: MappedTiling, number: Size) -> None:
        code, (_, m, n) = values.code, self.group.domain
        down, across = self._place(indices, tactic, number)
        corner, shape = (indices.render(down * tactic.m), indices.render(across * tactic.n)), (tactic.m, tactic.n)
        total = self._sum(values, tactic, *corner)
        code.stop_hoisting()
        row, rows = indices.tile("m", m, down, tactic.m, ROWS)
        pieces = zip(
            split(code, total, shape, tactic.piece),
            indices.column_pieces(n, across, tactic.n, tactic.piece),
            strict=True,
        )
        for place, (piece, (column, columns)) in enumerate(pieces):
            tiles = rows.tiles | columns.tiles
            indices.window = Window((row, column), (m, n), corner, shape, tactic.piece, place, tiles)
            values.position, values.given[self.group.root] = (0, row, column), code.here(piece, tiles)
            self.store(values, is_last=(place + 1) * tactic.piece == tactic.n)

    def _place(self, indices: MappedIndices, tactic: MappedTiling, number: Size) -> tuple[Size, Size]:
        """A tile's row and column. Tiles go down a band of rows, and then across."""
        _, downs, columns = self._counts(tactic)
        first, within = number // (tactic.band * columns) * tactic.band, number % (tactic.band * columns)
        height = sizes.maximum(sizes.minimum(downs - first, tactic.band), 1) if tactic.band > 1 else 1
        down, across = indices.render(first + within % height), indices.render(within // height)
        return indices.variable("down", downs, down), indices.variable("across", columns, across)

    def _sum(self, values: Values, tactic: MappedTiling, row: Value, column: Value) -> str:
        """Maps read zeros past a matrix's edges, so nothing is masked."""
        code, operands, total = values.code, self._operands(), values.code.fresh("total")
        assert operands
        left = self.group.root.inputs[0]
        dtype = locate(self.storage, left, indexing.axes(left.shape))[0].dtype
        a = code.tensor_map(operands[0], dtype, (tactic.m, tactic.k), "read")
        b = code.tensor_map(operands[1], self.right.dtype, (tactic.n, tactic.k), "read")
        code.line(f"""
            {total} = tl.zeros({tactic.m, tactic.n}, {type_name(dtypes.computed_as(self.group.root.dtype))})
            for step in range({sizes.ceil_div(operands[0].columns, tactic.k)}):
                k = step * {tactic.k}
                {total} = maths.dot({a}.load([{row}, k]), {b}.load([{column}, k]).T, {total}, "tf32")
        """)
        return total
