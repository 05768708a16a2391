"""Two or three products in one kernel, where each row of one feeds only the same row of the next.

A program takes some rows all the way. The `head` gives all its columns at once, and they stay on the chip as the
`middle`'s left operand. The middle, the widest, goes a chunk of columns at a time, and each chunk is one step of the
`tail`'s sum. A bottleneck's 3x3 conv, its expansion and the next block's reduction are such a chain.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from tensorkiln.compiler.graph.tensor import Tensor
from tensorkiln.compiler.kernels import matmul_tactics
from tensorkiln.compiler.kernels.code import Draft, Value, power_of_two
from tensorkiln.compiler.kernels.indices import COLUMNS, ROWS, Span
from tensorkiln.compiler.kernels.mapped_indices import MappedIndices
from tensorkiln.compiler.kernels.mapped_product import MappedProduct
from tensorkiln.compiler.kernels.matmul import Product
from tensorkiln.compiler.kernels.operands import as_operand, load
from tensorkiln.compiler.kernels.product_tile import ProductTile
from tensorkiln.compiler.kernels.template import Template
from tensorkiln.compiler.kernels.values import Values
from tensorkiln.plan import sizes
from tensorkiln.plan.program import TensorMap

WIDEST_HELD = 256  # columns that fit in registers
_FIRST_MAPPING_ARCH = 90


@dataclass(frozen=True)
class Link:
    """One of `producer`'s stores is the whole of a left operand of the product after it."""

    producer: Product
    member: Tensor
    left: Tensor
    is_needed_later: bool

    def pass_on(self, tile: ProductTile) -> Value:
        """Finish the producer's tile, and give it as an operand."""
        values = tile.values
        stores = [store for store in self.producer.group.stores if self.is_needed_later or store[0] is not self.member]
        value = as_operand(
            values, self.left, values.member(self.member), values.indices.mask(tile.columns[1].tiles), tile.total.tiles
        )
        values.store(stores)
        return value


@dataclass(frozen=True)
class Chunks:
    rows: int
    chunk: int
    warps: int
    stages: int  # of the loop over chunks
    most_registers: int | None = None
    mapped: bool = False  # whether weights, and the middle's results and residuals, move through tensor maps

    def weights_of(self, product: Product) -> TensorMap | None:
        return product.right_matrix if self.mapped and isinstance(product, MappedProduct) else None

    def __str__(self) -> str:
        limit = f" registers={self.most_registers}" if self.most_registers else ""
        return "tma " * self.mapped + f"{self.rows}x{self.chunk} warps={self.warps} stages={self.stages}{limit}"


_TACTICS = (
    Chunks(128, 32, 8, 3, 128),
    Chunks(128, 64, 4, 2),
    Chunks(128, 64, 8, 3),
    Chunks(64, 64, 4, 3),
    Chunks(64, 32, 4, 3, 168),
    Chunks(128, 32, 8, 4),
    Chunks(128, 64, 8, 3, 128),
    Chunks(64, 64, 4, 2),
    Chunks(128, 64, 8, 2),
    Chunks(64, 32, 4, 3),
)


_TIMED = (2, 2, 5, 10)  # by effort


@dataclass(eq=False)
class Chain(Template[Chunks]):
    middle: Product
    head: Link | None
    tail: tuple[Link, Product] | None

    @property
    def parts(self) -> tuple[Product, ...]:
        return (*([self.head.producer] if self.head else []), self.middle, *(self.tail[1:] if self.tail else []))

    def tactics(self) -> list[Chunks]:
        widest = max(self._width(part.group.domain[2]) for part in self.parts if part is not self.middle)
        tactics = [
            replace(tactic, chunk=min(tactic.chunk, self._width(self.group.domain[2])))
            for tactic in _TACTICS
            if tactic.chunk >= self.middle.run
            and tactic.rows * (widest + tactic.chunk) / (32 * tactic.warps) <= 0.65 * (tactic.most_registers or 255)
        ]
        tactics = list(dict.fromkeys(tactics))
        mapped = [replace(tactic, mapped=True) for tactic in tactics if self.options.target.arch >= _FIRST_MAPPING_ARCH]
        return [*tactics[: _TIMED[self.options.effort]], *mapped[: _TIMED[self.options.effort] - 1]]

    def draft(self, tactic: Chunks) -> Draft:
        values = self.start()
        if tactic.mapped:
            values.indices = MappedIndices(values.code)
        code, indices, (_, m, n) = values.code, values.indices, self.group.domain
        programs, chunks = sizes.ceil_div(m, tactic.rows), sizes.ceil_div(n, tactic.chunk)
        rows = indices.tile("m", m, self.program(indices, programs), tactic.rows, ROWS)
        code.prefetch_for_next(self.middle.right)
        held = self._held_operands(values, rows, tactic)
        code.stop_hoisting()
        if self.tail:
            last = self._whole_tile(self.tail[1], values, rows, tactic)
            last.start()
        with code.block(f"for chunk in tl.range(0, {chunks}, num_stages={tactic.stages}):"):
            chunk = indices.variable("chunk", chunks, code.here("chunk"))
            columns, shape = indices.tile("n", n, chunk, tactic.chunk, COLUMNS), (tactic.rows, tactic.chunk)
            tile = ProductTile(values, 0, rows, columns, shape, weights=tactic.weights_of(self.middle))
            if isinstance(indices, MappedIndices):
                indices.cover(rows, columns, (m, n))
            tile.start()
            depths = [left.shape[2] for left in self.group.root.inputs[:-1]]
            for a, depth, start in zip(held, depths, itertools.accumulate(depths, initial=0), strict=False):
                k, positions = indices.tile("k", depth, 0, self._width(depth), ROWS)
                tile.add(a, (start + k, positions))
            if self.tail:
                last.add(self.tail[0].pass_on(tile), indices.tile("k", n, chunk, tactic.chunk, ROWS))
            else:
                values.store(self.group.stores)
        if self.tail:
            code.next_stage()
            code.stop_hoisting()
            last.values.store(last.values.group.stores)
        if isinstance(indices, MappedIndices) and indices.has_stored:
            code.line("maths.wait_for_tile_stores()")
        draft = code.finish(f"{self.middle.op.kind}_chain", [programs], tactic.warps, stages=3)
        return replace(draft, most_registers=tactic.most_registers)

    def _held_operands(self, values: Values, rows: Span, tactic: Chunks) -> list[Value]:
        indices, lefts = values.indices, self.group.root.inputs[:-1]
        held = {}
        if self.head:
            first = self._whole_tile(self.head.producer, values, rows, tactic)
            first.multiply(matmul_tactics.step_depth(self.head.producer.problem(), 128))
            values.code.stop_hoisting()
            held[self.head.left] = self.head.pass_on(first)
        for left in lefts:
            if left not in held:
                k, positions = indices.tile("k", left.shape[2], 0, self._width(left.shape[2]), COLUMNS)
                held[left] = load(values, left, (0, rows[0], k), rows[1].tiles | positions.tiles)
        return [held[left] for left in lefts]

    def _whole_tile(self, product: Product, values: Values, rows: Span, tactic: Chunks) -> ProductTile:
        n = product.group.domain[2]
        columns = values.indices.tile("n", n, 0, self._width(n), COLUMNS)
        shape, weights = (tactic.rows, self._width(n)), tactic.weights_of(product)
        return ProductTile(values.beside(product.group), 0, rows, columns, shape, weights=weights)

    def _width(self, extent: sizes.Size) -> int:
        return max(power_of_two(sizes.highest(extent)), 32 // self.middle.right.dtype.itemsize)
