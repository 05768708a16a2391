"""Products that also do the work of the kernel before them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from tensorkiln.compiler.kernels import matmul_tactics
from tensorkiln.compiler.kernels.matmul import Product
from tensorkiln.compiler.kernels.matmul_tactics import Tiling
from tensorkiln.compiler.kernels.product_tile import ProductTile
from tensorkiln.compiler.kernels.template import Template
from tensorkiln.compiler.kernels.values import Values
from tensorkiln.plan.sizes import Size


@dataclass(eq=False)
class _Merged(Product):
    producer: Template[Any]
    consumer: Product

    @property
    def parts(self) -> tuple[Template[Any], ...]:
        return self.producer, self.consumer


class WithPrologue(_Merged):
    """A product that computes its left operand, such as a squeeze-and-excite's scaling, while it loads it."""

    def start(self) -> Values:
        values = super().start()
        values.inlined = {member for member, _ in self.producer.group.stores}
        return values

    def tactics(self) -> list[Tiling]:
        """Each tile across the columns computes the operand again, so the widest come first."""
        tactics = sorted((tiling for tiling in super().tactics() if not tiling.lasting), key=lambda tiling: -tiling.n)
        return tactics[: 1 + len(tactics) // 2]


class Pair(_Merged):
    """A product whose epilogue reads another of its shape, such as an 8-bit shortcut, whose scale is its own."""

    producer: Product

    def tactics(self) -> list[Tiling]:
        """The first tile is held in registers beside the second's sums."""
        wide = replace(self, options=replace(self.options, effort=3))
        tactics = [x for x in Product.tactics(wide) if x.splits == 1 and not x.lasting and x.m * x.n <= 2048 * x.warps]
        return tactics[: 2 * self.options.effort + 1]

    def multiply(self, tiles: list[ProductTile], tactic: Tiling, part: Size) -> list[Values]:
        values, ((member, region),) = tiles[0].values, self.producer.group.stores
        depth = matmul_tactics.step_depth(self.producer.problem(), tactic.k * self.right.dtype.itemsize)
        pieces = replace(tiles[0], values=values.beside(self.producer.group)).multiply(depth)
        values.code.stop_hoisting()
        for piece in pieces:
            values.indices.forward(region, piece.index_of(member), piece.member(member))
        return super().multiply(tiles, tactic, part)
