"""Lets a large kernel start where the last one on its operand ended, since that part is still in L2."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tensorkiln.compiler.kernels.code import BACKWARDS, Draft
from tensorkiln.compiler.kernels.template import Template
from tensorkiln.plan.program import Buffer, Pointer
from tensorkiln.plan.sizes import typical


def with_directions(drafts: Mapping[Template[Any], Draft]) -> dict[Template[Any], Draft]:
    """`drafts` come in running order."""
    went_forwards: dict[Buffer, bool] = {}
    result = dict(drafts)
    for template, draft in drafts.items():
        if BACKWARDS in draft.arguments:
            pointers = [x for x in draft.arguments if isinstance(x, Pointer) and x.buffer.space != "weight"]
            read = (x.buffer for x in pointers if x.access == "read" and x.buffer in went_forwards)
            largest = max(read, key=lambda buffer: typical(buffer.nbytes), default=None)
            backwards = largest is not None and went_forwards[largest]
            went_forwards |= {x.buffer: not backwards for x in pointers}
            arguments = tuple(int(backwards) if x == BACKWARDS else x for x in draft.arguments)
            result[template] = replace(draft, arguments=arguments)
    return result
