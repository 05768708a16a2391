"""Places a program's activations in one block of memory, sharing bytes between tensors that are never alive at once."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from tensorkiln.plan import sizes
from tensorkiln.plan.program import Buffer, If, Launch, Loop, Pointer, ReadSize, Step, map_steps

ALIGNMENT = 256


def place_buffers(steps: tuple[Step, ...]) -> tuple[tuple[Step, ...], int, int]:
    """The steps with each buffer's offset filled in, the arena's bytes and the counters' bytes."""
    lives: dict[Buffer, tuple[int, int]] = {}
    _trace(steps, itertools.count(), lives)
    offsets = _pack({buffer: life for buffer, life in lives.items() if buffer.space == "arena"})
    arena_bytes = max((offset + _capacity(buffer) for buffer, offset in offsets.items()), default=0)
    counter_bytes = 0
    for buffer in lives:
        if buffer.space == "counters":
            offsets[buffer], counter_bytes = counter_bytes, counter_bytes + _capacity(buffer)
    placed = {buffer: replace(buffer, offset=offset, capacity=_capacity(buffer)) for buffer, offset in offsets.items()}
    return _with_buffers(steps, placed), arena_bytes, counter_bytes


def _capacity(buffer: Buffer) -> int:
    return -(-max(sizes.highest(buffer.nbytes), 0) // ALIGNMENT) * ALIGNMENT


def _trace(steps: tuple[Step, ...], clock: Iterator[int], lives: dict[Buffer, tuple[int, int]]) -> None:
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
                inner: dict[Buffer, tuple[int, int]] = {}
                _trace(step.body, clock, inner)
                for buffer, time in itertools.product(inner, (now, next(clock))):
                    touch(buffer, time)


def _pack(lives: dict[Buffer, tuple[int, int]]) -> dict[Buffer, int]:
    """Largest first, each in the lowest gap among those that it lives beside."""
    neighbours: dict[Buffer, list[Buffer]] = {buffer: [] for buffer in lives}
    alive: list[Buffer] = []
    for buffer in sorted(lives, key=lives.__getitem__):
        alive = [other for other in alive if lives[other][1] >= lives[buffer][0]]
        for other in alive:
            neighbours[buffer].append(other)
            neighbours[other].append(buffer)
        alive.append(buffer)
    capacities = {buffer: _capacity(buffer) for buffer in lives}
    offsets: dict[Buffer, int] = {}
    for buffer in sorted(lives, key=lambda buffer: -capacities[buffer]):
        offset = 0
        for start, end in sorted((offsets[x], offsets[x] + capacities[x]) for x in neighbours[buffer] if x in offsets):
            if offset + capacities[buffer] <= start:
                break
            offset = max(offset, end)
        offsets[buffer] = offset
    return offsets


def _with_buffers(steps: tuple[Step, ...], placed: dict[Buffer, Buffer]) -> tuple[Step, ...]:
    def convert(step: Step) -> Step:
        match step:
            case Launch():
                arguments = (
                    replace(x, buffer=placed.get(x.buffer, x.buffer)) if isinstance(x, Pointer) else x
                    for x in step.arguments
                )
                return replace(step, arguments=tuple(arguments))
            case ReadSize():
                return replace(step, buffer=placed.get(step.buffer, step.buffer))
        return step

    return map_steps(steps, convert)
