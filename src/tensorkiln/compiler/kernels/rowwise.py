"""Kernels for the statistics of a folded norm, where no product computes them on the side."""

from __future__ import annotations

from tensorkiln.compiler.kernels.code import Draft
from tensorkiln.compiler.kernels.indices import COLUMNS, ROWS
from tensorkiln.compiler.kernels.reduction import Rows
from tensorkiln.compiler.kernels.template import Template
from tensorkiln.plan import sizes


class Rowwise(Template[Rows]):
    def tactics(self) -> list[Rows]:
        return [Rows(1024 if self.options.target.emulated else 32, self.group.run, 4)]

    def draft(self, tactic: Rows) -> Draft:
        values, last = self.start(), len(self.group.domain) - 1
        indices, kept, length = values.indices, range(last), self.group.domain[last]
        across = length // tactic.depth
        programs = sizes.ceil_div(self.extent(kept), tactic.rows) * across
        program = indices.program(programs)
        row, _ = indices.tile("row", self.extent(kept), program // across, tactic.rows, ROWS)
        column, _ = indices.tile("column", length, program % across, tactic.depth, COLUMNS)
        values.position = self.position((kept, row), ([last], column))
        values.code.start_next()
        values.store(self.group.stores)
        return values.code.finish("statistics", [programs], tactic.warps)
