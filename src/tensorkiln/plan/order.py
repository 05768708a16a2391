"""Which launches must wait for which. CUDA graphs and the emulator both follow this."""

from __future__ import annotations

import random
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensorkiln.plan.program import Launch, Pointer
from tensorkiln.plan.sizes import highest


@dataclass(frozen=True)
class _History:
    """What last happened to a stretch of bytes. Sets of launches are bit masks."""

    writers: int = 0
    readers: int = 0  # since those writers
    filled: int | None = None  # the buffer that the writers fill side by side
    before_fill: int = 0  # what each of them waits for


class _Space:
    """One allocation, as stretches that each have one history."""

    def __init__(self) -> None:
        self._starts = [0]
        self._histories = [_History()]

    def touch(self, pointer: Pointer, launch: int) -> int:
        """Record an access, and give the launches that it must wait for."""
        buffer = pointer.buffer
        first = self._cut(buffer.offset)
        last = self._cut(buffer.offset + max(buffer.capacity, highest(buffer.nbytes)))
        touched = self._histories[first:last]
        if not touched:
            return 0
        waits = 0
        if pointer.access == "read":
            self._histories[first:last] = [replace(past, readers=past.readers | launch) for past in touched]
            for past in touched:
                waits |= past.writers
            return waits
        filled = buffer.number if pointer.access == "fill" else None
        writers = launch
        for past in touched:
            if filled is not None and past.filled == filled and not past.readers:
                writers |= past.writers
                waits |= past.before_fill
            else:
                waits |= past.writers | past.readers
        self._histories[first:last] = [_History(writers, 0, filled, waits)]
        del self._starts[first + 1 : last]
        return waits

    def _cut(self, offset: int) -> int:
        """The place of the stretch that begins at `offset`."""
        place = bisect_right(self._starts, offset) - 1
        if self._starts[place] != offset:
            place += 1
            self._starts.insert(place, offset)
            self._histories.insert(place, self._histories[place - 1])
        return place


def dependencies(launches: Sequence[Launch]) -> list[list[int]]:
    """For each launch, the earlier ones that it waits for, without those that another of them implies."""
    spaces: dict[tuple[str, int], _Space] = defaultdict(_Space)
    ancestors: list[int] = []  # each launch's own bit too
    edges = []
    for place, launch in enumerate(launches):
        itself = 1 << place
        waits = 0
        pointers = [argument for argument in launch.arguments if isinstance(argument, Pointer)]
        for pointer in sorted(pointers, key=lambda pointer: pointer.access != "read"):
            space, number = pointer.buffer.space, pointer.buffer.number
            if space in ("arena", "counters", "output"):  # any kernel may set the status, and the rest never change
                waits |= spaces[space, number if space == "output" else 0].touch(pointer, itself)
        direct = []
        implied = itself
        while remaining := waits & ~implied:
            direct.append(remaining.bit_length() - 1)
            implied |= ancestors[direct[-1]]
        ancestors.append(implied)
        edges.append(direct[::-1])
    return edges


def random_order(edges: Sequence[Sequence[int]], generator: random.Random) -> list[int]:
    """An order in which everything comes after what it waits for."""
    followers: list[list[int]] = [[] for _ in edges]
    for place, earlier in enumerate(edges):
        for predecessor in earlier:
            followers[predecessor].append(place)
    waiting = [len(earlier) for earlier in edges]
    ready = [place for place, count in enumerate(waiting) if not count]
    order = []
    while ready:
        order.append(ready.pop(generator.randrange(len(ready))))
        for follower in followers[order[-1]]:
            waiting[follower] -= 1
            if not waiting[follower]:
                ready.append(follower)
    return order
