"""Neighbouring kernels that could be one. Whether that is faster depends on the sizes, so the tuner times both ways."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tensorkiln.compiler.graph import indexing
from tensorkiln.compiler.graph.primitives import Scatter
from tensorkiln.compiler.kernels.chain import WIDEST_HELD, Chain, Link
from tensorkiln.compiler.kernels.code import Draft
from tensorkiln.compiler.kernels.matmul import Product
from tensorkiln.compiler.kernels.merged_products import Pair, WithPrologue
from tensorkiln.compiler.kernels.operands import locate
from tensorkiln.compiler.kernels.pointwise import Pointwise
from tensorkiln.compiler.kernels.pooled_conv import PooledConv
from tensorkiln.compiler.kernels.pooling import find_pooled
from tensorkiln.compiler.kernels.stacked_conv import StackedConv
from tensorkiln.compiler.kernels.template import Template
from tensorkiln.plan import sizes
from tensorkiln.plan.program import Buffer, If, Loop, Pointer, walk

_LEAST_CHAINED_ROWS = 32  # per multiprocessor: a chain has only its rows to spread over the GPU
_LEAST_GAIN = 0.02  # of the parts' time; less is noise


def find_merges(steps: Sequence[Any], draft_of: Callable[[Template[Any]], Draft]) -> list[Template[Any]]:
    """Templates that can each stand for their `parts`."""
    everything = [step for step in walk(tuple(steps)) if isinstance(step, Template)]
    readers = Counter(buffer for template in everything for buffer in _read_by(draft_of(template)))
    merges: list[Template[Any]] = []
    for before, step, after in zip([None, *everything], everything, [*everything[1:], None], strict=False):
        if isinstance(step, Product):
            merges += _chains(before, step, after, readers)
            if isinstance(before, Pointwise) and _is_prologue(before, step, readers):
                merges.append(WithPrologue(step.group, step.storage, step.options, before, step))
            if isinstance(before, Product) and _is_pair(before, step, readers, draft_of(step)):
                merges.append(Pair(step.group, step.storage, step.options, before, step))
        elif isinstance(step, Pointwise) and isinstance(before, StackedConv) and _has_one_reader(before, readers):
            pooled = find_pooled(before, step.group)
            if pooled:
                merges.append(PooledConv(before.group, step.storage, step.options, before, step, pooled))
    return [merge for merge in merges if merge.tactics_by_name and is_safe(merge, draft_of(merge))]


def with_best_merges(
    steps: Sequence[Any], merges: Sequence[Template[Any]], times: Mapping[Template[Any], float]
) -> tuple[Any, ...]:
    """The steps, with those merges that together save the most time."""
    ending: dict[Template[Any], list[Template[Any]]] = {}
    for merge in merges:
        if all(template in times for template in (merge, *merge.parts)):
            ending.setdefault(merge.parts[-1], []).append(merge)

    def choose(run: Sequence[Any]) -> tuple[Any, ...]:
        # For each prefix: the time saved, where its last step starts, and that step.
        best: list[tuple[float, int, Any]] = [(0.0, 0, None)]
        for end, step in enumerate(run, 1):
            if isinstance(step, If):
                step = replace(step, then=choose(step.then), otherwise=choose(step.otherwise))
            elif isinstance(step, Loop):
                step = replace(step, body=choose(step.body))
            options = [(best[-1][0], end - 1, step)]
            for merge in ending.get(step, ()) if isinstance(step, Template) else ():
                start = end - len(merge.parts)
                if start >= 0 and tuple(run[start:end]) == merge.parts:
                    gain = sum(times[part] for part in merge.parts) * (1 - _LEAST_GAIN) - times[merge]
                    options.append((best[start][0] + gain, start, merge))
            best.append(max(options, key=lambda option: option[0]))
        chosen, end = [], len(run)
        while end:
            _, end, step = best[end]
            chosen.append(step)
        return tuple(reversed(chosen))

    return choose(steps)


def _read_by(draft: Draft) -> set[Buffer]:
    pointers = (x for x in draft.arguments if isinstance(x, Pointer) and x.buffer.space in ("arena", "output"))
    return {x.buffer for x in pointers if x.access in ("read", "update")}


def is_safe(merge: Template[Any], draft: Draft) -> bool:
    """No part may load what an earlier one has made, since other programs may not have stored it yet."""
    made = {region.buffer for part in merge.parts[:-1] for _, region in part.group.stores}
    return made.isdisjoint(_read_by(draft))


def _chains(before: Any, middle: Product, after: Any, readers: Mapping[Buffer, int]) -> Iterator[Chain]:
    batch, m, n = middle.group.domain
    lefts = middle.group.root.inputs[:-1]
    # Deeper ones leave room for one program on a multiprocessor, and seldom win.
    deepest = WIDEST_HELD if middle.options.effort > 2 else WIDEST_HELD // 2
    is_held = all(isinstance(left.shape[2], int) and left.shape[2] <= deepest for left in lefts)
    is_long = sizes.typical(m) >= _LEAST_CHAINED_ROWS * middle.options.target.multiprocessors
    # In 8 bits a chain saves half the bytes, and its epilogues take longer. It has not been seen to win.
    if batch != 1 or not isinstance(n, int) or not is_held or not is_long or middle.right.dtype.itemsize != 2:
        return

    def is_narrow(product: Any) -> bool:
        if not isinstance(product, Product) or product.group.domain[:2] != (1, m):
            return False
        width = product.group.domain[2]
        return isinstance(width, int) and width <= min(n, WIDEST_HELD) and product.right.dtype.itemsize == 2

    head = _link(before, middle, readers) if is_narrow(before) else None
    link = _link(middle, after, readers) if is_narrow(after) and len(after.group.root.inputs) == 2 else None
    tail = (link, after) if link else None
    for first, last in itertools.product(dict.fromkeys([head, None]), dict.fromkeys([tail, None])):
        if first or last:
            yield Chain(middle.group, middle.storage, middle.options, middle, first, last)


def _link(producer: Product, consumer: Product, readers: Mapping[Buffer, int]) -> Link | None:
    index = indexing.axes(producer.group.domain)
    for left, (member, region) in itertools.product(consumer.group.root.inputs[:-1], producer.group.stores):
        if left.shape == producer.group.domain and sum(other is member for other, _ in producer.group.stores) == 1:
            source, address, bounds = locate(consumer.storage, left, index)
            if (
                source.buffer == region.buffer
                and not bounds
                and address == region.address(producer.group.members[member])
            ):
                return Link(producer, member, left, region.buffer.space != "arena" or readers[region.buffer] > 1)
    return None


def _is_prologue(producer: Pointwise, consumer: Product, readers: Mapping[Buffer, int]) -> bool:
    if (
        isinstance(producer.group.root.op, Scatter)
        or not _has_one_reader(producer, readers)
        or len(consumer.group.root.inputs) != 2
    ):
        return False
    member, left = producer.group.stores[0][0], consumer.group.root.inputs[0]
    source = indexing.through_views(left, indexing.axes(left.shape))[0]
    return source is member and left.size == member.size


def _is_pair(producer: Product, consumer: Product, readers: Mapping[Buffer, int], draft: Draft) -> bool:
    is_alike = producer.group.domain == consumer.group.domain
    return is_alike and _has_one_reader(producer, readers) and producer.group.stores[0][1].buffer in _read_by(draft)


def _has_one_reader(producer: Template[Any], readers: Mapping[Buffer, int]) -> bool:
    """Whether it stores one tensor, for one kernel."""
    buffers = [region.buffer for _, region in producer.group.stores]
    return len(buffers) == 1 and buffers[0].space == "arena" and readers[buffers[0]] == 1
