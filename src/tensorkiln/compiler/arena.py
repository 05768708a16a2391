"""Places a program's activations in one block of memory, sharing bytes between tensors that are never alive at once."""

from __future__ import annotations

from dataclasses import replace

from tensorkiln.plan import sizes
from tensorkiln.plan.lives import Life, find_lives, peak
from tensorkiln.plan.program import Buffer, Launch, Pointer, ReadSize, Step, map_steps

ALIGNMENT = 256
_MOST_TRIES = 8


def place_buffers(steps: tuple[Step, ...]) -> tuple[tuple[Step, ...], int, int]:
    """The steps with each buffer's offset filled in, the arena's bytes and the counters' bytes."""
    lives = find_lives(steps)
    offsets = _pack({buffer: life for buffer, life in lives.items() if buffer.space == "arena"})
    arena_bytes = _end(offsets)
    counter_bytes = 0
    for buffer in lives:
        if buffer.space == "counters":
            offsets[buffer], counter_bytes = counter_bytes, counter_bytes + _capacity(buffer)
    placed = {buffer: replace(buffer, offset=offset, capacity=_capacity(buffer)) for buffer, offset in offsets.items()}
    return _with_buffers(steps, placed), arena_bytes, counter_bytes


def _capacity(buffer: Buffer) -> int:
    return -(-max(sizes.highest(buffer.nbytes), 0) // ALIGNMENT) * ALIGNMENT


def _pack(lives: dict[Buffer, Life]) -> dict[Buffer, int]:
    """Largest first, which nearly always leaves no waste. Where it does, those that stick out go first in a new try."""
    capacities, neighbours = {buffer: _capacity(buffer) for buffer in lives}, _neighbours(lives)
    order = sorted(lives, key=lambda buffer: -capacities[buffer])
    least, packings = peak(capacities, lives), []
    for _ in range(_MOST_TRIES):
        offsets = _first_fit(order, capacities, neighbours)
        packings.append(offsets)
        outside = {buffer for buffer in order if offsets[buffer] + capacities[buffer] > least}
        if not outside:
            break
        order = [x for x in reversed(order) if x in outside] + [x for x in order if x not in outside]
    return min(packings, key=_end)


def _end(offsets: dict[Buffer, int]) -> int:
    return max((offset + _capacity(buffer) for buffer, offset in offsets.items()), default=0)


def _neighbours(lives: dict[Buffer, Life]) -> dict[Buffer, list[Buffer]]:
    """For each, those that it lives beside."""
    neighbours: dict[Buffer, list[Buffer]] = {buffer: [] for buffer in lives}
    alive: list[Buffer] = []
    for buffer in sorted(lives, key=lives.__getitem__):
        alive = [other for other in alive if lives[other][1] >= lives[buffer][0]]
        for other in alive:
            neighbours[buffer].append(other)
            neighbours[other].append(buffer)
        alive.append(buffer)
    return neighbours


def _first_fit(
    order: list[Buffer], capacities: dict[Buffer, int], neighbours: dict[Buffer, list[Buffer]]
) -> dict[Buffer, int]:
    """Each in the lowest gap among its neighbours."""
    offsets: dict[Buffer, int] = {}
    for buffer in order:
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
