"""Lets each product fetch the next one's weights into L2, so that small kernels don't wait for memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tensorkiln.compiler.kernels.code import Draft
from tensorkiln.compiler.kernels.template import Template
from tensorkiln.plan.program import Pointer, Target
from tensorkiln.plan.sizes import highest

_GRANULE = 16


def with_prefetches(drafts: Mapping[Template[Any], Draft], target: Target) -> dict[Template[Any], Draft]:
    """`drafts` come in running order. The last fetches for the first, of the next run."""
    fetching = [template for template, draft in drafts.items() if draft.prefetch_slots]
    largest = [max(_weights(drafts[template]), key=lambda x: highest(x.buffer.nbytes)) for template in fetching]
    result = dict(drafts)
    if sum(highest(x.buffer.nbytes) for x in largest) <= target.l2_bytes // 4:  # they stay in L2 anyway
        return result
    for template, ahead in zip(fetching, largest[1:] + largest[:1], strict=True):
        draft = drafts[template]
        arguments, (pointer, count) = list(draft.arguments), draft.prefetch_slots  # type: ignore[misc]
        nbytes = min(highest(ahead.buffer.nbytes), target.l2_bytes // 4)
        arguments[pointer], arguments[count] = ahead, nbytes // _GRANULE * _GRANULE
        result[template] = replace(draft, arguments=tuple(arguments))
    return result


def _weights(draft: Draft) -> list[Pointer]:
    return [x for x in draft.arguments if isinstance(x, Pointer) and x.buffer.space == "weight"]
