"""The entry point around a hand-written Triton function."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from tensorkiln.compiler.graph import dtypes
from tensorkiln.compiler.graph.primitives import Custom
from tensorkiln.compiler.kernels.code import Draft, Value
from tensorkiln.compiler.kernels.template import Template
from tensorkiln.plan import sizes


class HandWritten(Template[str]):
    is_timed = False

    def tactics(self) -> list[str]:
        return ["as written"]

    def draft(self, tactic: str) -> Draft:
        node, values = self.group.root, self.start()
        assert isinstance(node.op, Custom)
        arguments: list[Value | str] = []
        for operand in node.inputs:
            region = self.storage.dense_region(operand)
            arguments.append(values.code.pointer(region.buffer, region.dtype, "read"))
        for region in self.storage.results[node]:
            arguments.append(values.code.pointer(region.buffer, region.dtype, "write"))
        if node.op.counters:
            arguments.append(values.code.pointer(self.storage.counters(node.op.counters), dtypes.INT32, "update"))
        for argument in node.op.arguments:
            arguments.append(
                values.indices.render(argument) if isinstance(argument, sizes.Expr) else _literal(argument)
            )
        values.code.line(f"{node.op.function}({', '.join(map(str, arguments))})")
        name = f"custom_{node.op.function.rpartition('.')[2]}"
        draft = values.code.finish(name, node.op.grid, node.op.warps, node.op.stages, preamble=f"{node.op.source}\n")
        return replace(draft, is_elastic=draft.is_elastic and isinstance(draft.grid[0], int))


def _literal(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"({''.join(f'{_literal(element)}, ' for element in value)})"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return repr(value.item() if isinstance(value, np.generic) else value)
