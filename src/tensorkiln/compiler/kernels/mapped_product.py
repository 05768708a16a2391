"""More tactics for large products of a plain matrix and a weight: tensor maps feed the loop, and no thread loads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from tensorkiln.compiler.graph import dtypes, indexing
from tensorkiln.compiler.graph.tensor import ancestors
from tensorkiln.compiler.kernels.code import Code, Draft, Value, type_name
from tensorkiln.compiler.kernels.indices import ROWS, Indices
from tensorkiln.compiler.kernels.mapped_indices import MappedIndices, Window, as_matrix
from tensorkiln.compiler.kernels.matmul import Product
from tensorkiln.compiler.kernels.matmul_tactics import Tiling
from tensorkiln.compiler.kernels.operands import locate
from tensorkiln.compiler.kernels.pieces import split
from tensorkiln.compiler.kernels.values import Values
from tensorkiln.plan import sizes
from tensorkiln.plan.program import TensorMap
from tensorkiln.plan.sizes import Size

_FIRST_ARCH = 100  # sm_90 has tensor maps too, but `team_product` does better with them
STEP_BYTES = 128  # of depth: the widest swizzle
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
    @property
    def is_large(self) -> bool:
        problem = self.problem()
        products = sizes.typical(problem.m * problem.n * problem.depth)
        return problem.fills(self.options.target) and products >= _LEAST_PRODUCTS

    @property
    def band(self) -> int:
        return _BAND if sizes.highest(self.right.buffer.nbytes) > self.options.target.l2_bytes // 4 else 1

    @property
    def residual_bytes(self) -> int:
        """What the epilogue reads for each element of the result, besides constants."""
        root = self.group.root
        outside = {x for member in self.group.live if member is not root for x in member.inputs}
        reached = ancestors(
            [x for x in outside if x not in self.group.members], lambda x: self.storage.region(x) is not None
        )
        regions = (self.storage.region(x) for x in reached if x.size == root.size)
        return sum(region.dtype.itemsize for region in regions if region)

    def tactics(self) -> list[Tiling]:
        options, problem = self.options, self.problem()
        is_deep = sizes.typical(problem.depth) * problem.itemsize >= 2 * STEP_BYTES
        if options.gpu is None or options.target.arch < _FIRST_ARCH or not self.is_large or not is_deep:
            return super().tactics()
        useful = [tiling for tiling in self.mapped_tactics() if tiling.n <= sizes.highest(problem.n)]
        return [*super().tactics(), *useful[: _TIMED[options.effort]]]

    def mapped_tactics(self) -> list[MappedTiling]:
        """All that can compute this product, whatever its size."""
        if not self.left_matrix or not self.right_matrix:
            return []
        target, problem = self.options.target, self.problem()
        tilings = []
        for m, n, warps, stages, lasting, most_registers in _TILES:
            loop_bytes = (m + n) * STEP_BYTES * stages
            # A lasting program loads its next tile during the epilogue. Others have the loop's memory to spare.
            room = target.shared_bytes // lasting - loop_bytes - 1024 if lasting else loop_bytes
            room -= m * n * self.residual_bytes
            pieces = [x for x in (128, 64, 32) if self.run <= x < n and m * x * problem.stored_bytes <= room]
            if pieces:
                k = STEP_BYTES // problem.itemsize
                tiling = MappedTiling(m, n, k, warps, stages, lasting=lasting, piece=pieces[0], band=self.band)
                tilings.append(replace(tiling, most_registers=most_registers))
        return tilings

    @cached_property
    def left_matrix(self) -> TensorMap | None:
        """[m, k], if it is a plain matrix in the arena."""
        left, *others, _ = self.group.root.inputs
        row, k = indexing.axes(left.shape[1:])
        region, address, padding = locate(self.storage, left, (0, row, k))
        is_plain = not others and not padding and region.buffer.space == "arena"
        return as_matrix(region, address, (row, k), left.shape[1:]) if is_plain else None

    @cached_property
    def right_matrix(self) -> TensorMap | None:
        """[n, k], if it is one plain matrix of narrow weights."""
        right = self.group.root.inputs[-1]
        k, column = indexing.axes(right.shape[1:])
        region, address, padding = locate(self.storage, right, (0, k, column))
        is_plain = (
            right.shape[0] == 1 and not padding and region.buffer.space == "weight" and region.dtype.itemsize <= 2
        )
        return as_matrix(region, address, (column, k), right.shape[:0:-1]) if is_plain else None

    def map_left(self, code: Code, tactic: Tiling) -> Value:
        assert self.left_matrix
        return code.tensor_map(self.left_matrix, self.right.dtype, (tactic.m, tactic.k), "read")

    def map_right(self, code: Code, tactic: Tiling) -> Value:
        assert self.right_matrix
        return code.tensor_map(self.right_matrix, self.right.dtype, (tactic.n, tactic.k), "read")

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
        down, across = self._place(indices, tactic, number)
        total = self._sum(values.code, tactic, indices.render(down * tactic.m), indices.render(across * tactic.n))
        self._write_epilogue(values, indices, tactic, total, down, across)

    def _write_epilogue(
        self, values: Values, indices: MappedIndices, tactic: MappedTiling, total: str, down: Size, across: Size
    ) -> None:
        (_, m, n), corner = self.group.domain, (indices.render(down * tactic.m), indices.render(across * tactic.n))
        values.code.stop_hoisting()
        row, rows = indices.tile("m", m, down, tactic.m, ROWS)
        for place, piece in self._each_piece(indices, tactic, split(values.code, total, tactic.shape, tactic.piece)):
            column, columns = indices.column_piece(n, across, tactic.n, place, tactic.piece)
            tiles = rows.tiles | columns.tiles
            indices.window = Window((row, column), (m, n), corner, tactic.shape, tactic.piece, place, tiles)
            values.position, values.given[self.group.root] = (0, row, column), values.code.here(piece, tiles)
            self.store(values, is_last=not isinstance(place, int) or (place + 1) * tactic.piece == tactic.n)

    def _each_piece(self, indices: Indices, tactic: MappedTiling, pieces: list[str]) -> Iterator[tuple[Size, str]]:
        """Each piece's place, and the variable that holds it while its epilogue is written."""
        return enumerate(pieces)

    def _place(self, indices: Indices, tactic: MappedTiling, number: Size) -> tuple[Size, Size]:
        """A tile's row and column. Tiles go down a band of rows, and then across."""
        _, downs, columns = self._counts(tactic)
        first, within = number // (tactic.band * columns) * tactic.band, number % (tactic.band * columns)
        height = sizes.maximum(sizes.minimum(downs - first, tactic.band), 1) if tactic.band > 1 else 1
        down, across = indices.render(first + within % height), indices.render(within // height)
        swept = self.swept(indices, indices.variable("down", downs, down), downs)
        return swept, indices.variable("across", columns, across)

    def _sum(self, code: Code, tactic: MappedTiling, row: Value, column: Value) -> str:
        """Maps read zeros past a matrix's edges, so nothing is masked."""
        total, a, b = code.fresh("total"), self.map_left(code, tactic), self.map_right(code, tactic)
        code.line(f"""
            {total} = tl.zeros({tactic.shape}, {type_name(dtypes.computed_as(self.group.root.dtype))})
            for step in range({sizes.ceil_div(self.problem().depth, tactic.k)}):
                k = step * {tactic.k}
                {total} = maths.dot({a}.load([{row}, k]), {b}.load([{column}, k]).T, {total}, "tf32")
        """)
        return total
