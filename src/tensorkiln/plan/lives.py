"""When each buffer is in use."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping

from tensorkiln.plan.program import Buffer, If, Launch, Loop, Pointer, ReadSize, Step
from tensorkiln.plan.sizes import highest

Life = tuple[int, int]  # the first and the last step that need a buffer


def find_lives(steps: tuple[Step, ...]) -> dict[Buffer, Life]:
    lives: dict[Buffer, Life] = {}
    _trace(steps, itertools.count(), lives)
    return lives


def live_bytes(steps: tuple[Step, ...]) -> int:
    """The largest sum of the arena's buffers that are alive at once, which no packing can get below."""
    lives = find_lives(steps)
    return peak({x: max(highest(x.nbytes), 0) for x in lives if x.space == "arena"}, lives)


def peak(nbytes: Mapping[Buffer, int], lives: Mapping[Buffer, Life]) -> int:
    changes = Counter[int]()
    for buffer, count in nbytes.items():
        first, last = lives[buffer]
        changes[first] += count
        changes[last + 1] -= count
    return max(itertools.accumulate(changes[time] for time in sorted(changes)), default=0)


def _trace(steps: tuple[Step, ...], clock: Iterator[int], lives: dict[Buffer, Life]) -> None:
    def touch(buffer: Buffer, time: int) -> None:
        first, last = lives.get(buffer, (time, time))
        lives[buffer] = min(first, time), max(last, time)

    for step in steps:
        now = next(clock)
        match step:
            case Launch():
                for argument in step.arguments:
                    if isinstance(argument, Pointer):
                        touch(argument.buffer, now)
            case ReadSize():
                touch(step.buffer, now)
            case If():
                _trace(step.then + step.otherwise, clock, lives)
            case Loop():
                # Whatever a turn touches may be needed by the next.
                inner: dict[Buffer, Life] = {}
                _trace(step.body, clock, inner)
                for buffer, time in itertools.product(inner, (now, next(clock))):
                    touch(buffer, time)
