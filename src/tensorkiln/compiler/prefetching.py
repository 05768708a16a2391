"""Lets each product fetch the next one's weights into L2, so that small kernels don't wait for memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tensorkiln.compiler.kernels.code import Draft
from tensorkiln.compiler.kernels.template import Template
from tensorkiln.plan.program import Pointer, Target
from tensorkiln.plan.sizes import ceil_div, highest, maximum, product

_GRANULE, _LEAST_SHARE = 16, 1024


def with_prefetches(drafts: Mapping[Template[Any], Draft], target: Target) -> dict[Template[Any], Draft]:
    """`drafts` come in running order. The last fetches for the first, of the next run."""
    fetching = [template for template, draft in drafts.items() if draft.prefetches]
    largest = [max(_weights(drafts[template]), key=lambda x: highest(x.buffer.nbytes)) for template in fetching]
    result = dict(drafts)
    if sum(highest(x.buffer.nbytes) for x in largest) <= target.l2_bytes // 4:  # they stay in L2 anyway
        return result
    for template, ahead in zip(fetching, largest[1:] + largest[:1], strict=True):
        draft = drafts[template]
        nbytes = min(highest(ahead.buffer.nbytes), target.l2_bytes // 4) // _GRANULE * _GRANULE
        share = ceil_div(nbytes, maximum(product(draft.grid), 1) * _LEAST_SHARE) * _LEAST_SHARE
        result[template] = replace(draft, arguments=(*draft.arguments[:-3], ahead, nbytes, share))
    return result


def _weights(draft: Draft) -> list[Pointer]:
    buffers = (x.buffer for x in draft.arguments if isinstance(x, Pointer))
    return [Pointer(buffer, "read") for buffer in buffers if buffer.space == "weight"]
