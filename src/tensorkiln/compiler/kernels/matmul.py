"""The tensor-core kernel for matrix products and convolutions, which reach it as products of sliding-window views."""

from __future__ import annotations

import itertools
from dataclasses import replace

from tensorkiln.compiler.graph import dtypes, indexing
from tensorkiln.compiler.graph.primitives import MatMul, RowStatistic, RunMoment
from tensorkiln.compiler.kernels import matmul_tactics
from tensorkiln.compiler.kernels.code import Draft
from tensorkiln.compiler.kernels.indices import COLUMNS, ROWS, Indices, Order, Span
from tensorkiln.compiler.kernels.matmul_tactics import Problem, Tiling
from tensorkiln.compiler.kernels.operands import region_of, tap_period
from tensorkiln.compiler.kernels.pieces import Dealing
from tensorkiln.compiler.kernels.product_tile import ProductTile
from tensorkiln.compiler.kernels.template import Template
from tensorkiln.compiler.kernels.values import Values
from tensorkiln.compiler.storage import Region
from tensorkiln.plan import sizes
from tensorkiln.plan.sizes import Size


class Product(Template[Tiling]):
    """[batch, m, k] @ [batch, k, n]. Several left operands stand side by side along k."""

    @property
    def op(self) -> MatMul:
        assert isinstance(self.group.root.op, MatMul)
        return self.group.root.op

    @property
    def right(self) -> Region:
        return region_of(self.storage, self.group.root.inputs[-1])

    @property
    def run(self) -> int:
        return self.group.run

    def problem(self) -> Problem:
        lefts, (batch, m, n) = self.group.root.inputs[:-1], self.group.domain
        widths = [
            region.dtype.itemsize for x, region in self.group.stores if not isinstance(x.op, RunMoment | RowStatistic)
        ]
        return Problem(
            batch,
            m,
            n,
            depths=tuple(left.shape[2] for left in lefts),
            period=tap_period(lefts[0]),
            itemsize=self.right.dtype.itemsize,
            stored_bytes=sum(widths),
            narrowest_store=min(widths, default=4),
            has_weights=self.right.buffer.space == "weight",
            run=self.run,
            triple=self.op.precision == "fp32",
        )

    def tactics(self) -> list[Tiling]:
        return matmul_tactics.candidates(self.problem(), self.options)

    def draft(self, tactic: Tiling) -> Draft:
        values = self.start()
        code, indices, counts = values.code, values.indices, self._counts(tactic)
        if tactic.lasting:
            code.prefetch_for_next(self.right)
            _, downs, across = counts
            teams = max(tactic.lasting * self.options.target.multiprocessors // sizes.highest(across), 1)
            programs = sizes.minimum(downs, teams) * across
            number = indices.program(programs)
            start, end = indices.render(number // across), indices.render(downs)
            with code.block(f"for down in tl.range({start}, {end}, {teams}, num_stages={tactic.stages}):"):
                down = self.swept(indices, indices.variable("down", downs, code.here("down")), downs)
                self._write_tile(values, tactic, down * across + number % across)
        else:
            programs = sizes.product(counts)
            self._write_tile(values, tactic, self.program(indices, programs))
        return code.finish(self.op.kind, [programs, tactic.splits], tactic.warps, tactic.stages)

    def _counts(self, tactic: Tiling) -> tuple[Size, Size, Size]:
        """Of tiles. Neighbours share their rows, which so come from memory once."""
        batches, m, n = self.group.domain
        return batches, sizes.ceil_div(m, tactic.m), sizes.ceil_div(n, tactic.n)

    def _write_tile(self, values: Values, tactic: Tiling, number: Size) -> None:
        tiles, part = self._tiles(values, tactic, number), values.indices.program(tactic.splits, axis=1)
        pieces = self.multiply(tiles, tactic, part)
        if not tactic.lasting:  # any earlier, both would hold up this kernel's own loads
            values.code.prefetch_for_next(self.right, at_start=False)
            self.hand_over(values.code, sizes.product(self._counts(tactic)))
        if not tactic.early_loads:
            values.code.stop_hoisting()
        if tactic.splits > 1:
            return self._finish_last_part(tiles[0], tactic, number, part)
        for piece, (member, _) in itertools.product(pieces, self.group.stores):
            if not isinstance(member.op, RunMoment):
                piece.member(member)  # so that no piece's loads wait for another's stores
        for piece in pieces:
            self.store(piece, is_last=piece is pieces[-1])

    def store(self, piece: Values, is_last: bool = True) -> None:
        """All pieces have the same statistics of rows. They go last, since their stores need an exchange."""
        of_rows = [store for store in self.group.stores if isinstance(store[0].op, RowStatistic)]
        others = [store for store in self.group.stores if store not in of_rows]
        piece.store(others + of_rows if is_last else others)

    def _tiles(self, values: Values, tactic: Tiling, number: Size) -> list[ProductTile]:
        indices, n = values.indices, self.group.domain[2]
        batch, down, across = indexing.unflatten(number, self._counts(tactic))
        dealing = Dealing(tactic.piece, tactic.warps) if tactic.piece else None
        columns = indices.tile("n", n, across, tactic.n, COLUMNS, dealing.column if dealing else None)
        tiles = [
            ProductTile(values.beside(self.group), batch, rows, columns, tactic.shape, dealing)
            for rows in self._rows(indices, tactic, down, dealing.row if dealing else None)
        ]
        if dealing:
            pieces = [
                indices.column_piece(n, across, tactic.n, x, tactic.piece) for x in range(tactic.n // tactic.piece)
            ]
            for tile, rows in zip(tiles, self._rows(indices, tactic, down), strict=True):
                tile.pieces = [(rows, piece) for piece in pieces]
        return tiles

    def _rows(self, indices: Indices, tactic: Tiling, down: Size, order: Order | None = None) -> list[Span]:
        """For each of a program's tiles."""
        return [indices.tile("m", self.group.domain[1], down, tactic.m, ROWS, order)]

    def multiply(self, tiles: list[ProductTile], tactic: Tiling, part: Size) -> list[Values]:
        """Gives the pieces of the result."""
        return tiles[0].multiply(tactic.k, part, tactic.splits)

    def _finish_last_part(self, tile: ProductTile, tactic: Tiling, number: Size, part: Size) -> None:
        """The last program to arrive adds all parts in a fixed order, so every run gives the same bits."""
        values, root = tile.values, self.group.root
        code, indices = values.code, values.indices
        parts = self.storage.allocate((tactic.splits, *root.shape), dtypes.computed_as(root.dtype))
        indices.store(parts, (part, *values.position), tile.total)
        counters = self.storage.counters(sizes.product(self._counts(tactic)))
        arrived = f"{code.pointer(counters, dtypes.INT32, 'update')} + {indices.render(number)}"
        code.line("tl.debug_barrier()")
        with code.block(f'if tl.atomic_add({arrived}, 1, sem="acq_rel") == {tactic.splits - 1}:'):
            if not tactic.early_loads:
                code.stop_hoisting()
            pointer = replace(code.pointer(parts.buffer, parts.dtype, "read"), level=code.here("").level)
            offsets = (indices.render(parts.address((each, *values.position))) for each in range(tactic.splits))
            loaded = [indices.load_at(pointer, offset, None, tile.total.tiles, ".cg") for offset in offsets]
            values.given[root] = code.let(" + ".join(f"{{{n}}}" for n in range(tactic.splits)), *loaded)
            self.store(values)
            code.line(f"tl.store({arrived}, 0)")
