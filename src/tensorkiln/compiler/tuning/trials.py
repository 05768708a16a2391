"""The tactics of one kernel, or whole graphs, as plain data, for the process that times them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tensorkiln.compiler.arena import place_buffers
from tensorkiln.plan import sizes
from tensorkiln.plan.program import Buffer, Kernel, Launch, Pointer, TensorMap
from tensorkiln.plan.sizes import Size

if TYPE_CHECKING:
    from tensorkiln.compiler.kernels.code import Draft


@dataclass(frozen=True)
class Slot:
    """Stands for a buffer, at the sizes that the engine is tuned for."""

    name: tuple[str, int]
    nbytes: int
    element: str  # Triton's name for the type
    is_result: bool
    matrix: tuple[int, int, int, int] | None  # of a tensor map, with the buffer at address 0


@dataclass(frozen=True)
class Entrant:
    kernel: Kernel
    grid: tuple[int, ...]
    arguments: tuple[Slot | int, ...]


@dataclass(frozen=True)
class Rehearsal:
    """Whole graphs that do the same work. The arena is one slot, and the counters are another."""

    graphs: list[tuple[Launch, ...]]
    kernels: list[Kernel]
    slots: list[Slot]


def slot_name(buffer: Buffer) -> tuple[str, int]:
    """For a buffer that has its place in a whole graph."""
    return buffer.space, 0 if buffer.space in ("arena", "counters") else buffer.number


def prepare_graphs(graphs: Sequence[Sequence[tuple[Draft, Kernel]]]) -> Rehearsal:
    kernels: dict[Kernel, int] = {}
    slots: dict[tuple[str, int], Slot] = {}
    placed = []
    for graph in graphs:
        launches: list[Any] = []
        for draft, kernel in graph:
            x, y, z = map(sizes.typical, draft.grid)
            number = kernels.setdefault(kernel, len(kernels))
            launches.append(Launch(number, (x, y, z), tuple(map(_at_typical_sizes, draft.arguments))))
        launches = list(place_buffers(tuple(launches))[0])
        placed.append(tuple(launches))
        for launch, (draft, _) in zip(launches, graph, strict=True):
            named = list(zip(launch.arguments, draft.parameters, strict=True))
            for pointer, parameter in named[: -3 if draft.prefetches else None]:
                if isinstance(pointer, Pointer):
                    name, end = slot_name(pointer.buffer), pointer.buffer.offset + sizes.typical(pointer.buffer.nbytes)
                    slot = slots.get(name, Slot(name, 0, _element(parameter), False, None))
                    slots[name] = replace(slot, nbytes=max(slot.nbytes, end))
    return Rehearsal(placed, list(kernels), list(slots.values()))


def _at_typical_sizes(argument: Pointer | Size) -> Pointer | int:
    if not isinstance(argument, Pointer):
        return sizes.typical(argument)
    if isinstance(argument, TensorMap):
        argument = replace(argument, rows=sizes.typical(argument.rows))
    return replace(argument, buffer=replace(argument.buffer, nbytes=max(sizes.typical(argument.buffer.nbytes), 0)))


def _element(parameter: str) -> str:
    return parameter.removeprefix("*").removeprefix("tensordesc<").partition("[")[0]


def prepare(entrants: Sequence[tuple[Draft, Kernel]]) -> list[Entrant]:
    # A buffer that only some tactics have is their scratch memory.
    shared = set.intersection(*({x.buffer for x in draft.arguments if isinstance(x, Pointer)} for draft, _ in entrants))

    def slot(pointer: Pointer, parameter: str) -> Slot:
        buffer = pointer.buffer
        is_result = pointer.access != "read" and buffer in shared and buffer.space in ("arena", "output")
        nbytes = max(sizes.typical(buffer.nbytes), 0)
        matrix = pointer.matrix(0, sizes.typical(pointer.rows)) if isinstance(pointer, TensorMap) else None
        return Slot((buffer.space, buffer.number), nbytes, _element(parameter), is_result, matrix)

    return [
        Entrant(
            kernel,
            tuple(map(sizes.typical, draft.grid)),
            tuple(
                slot(x, parameter) if isinstance(x, Pointer) else sizes.typical(x)
                for x, parameter in zip(draft.arguments, draft.parameters, strict=True)
            ),
        )
        for draft, kernel in entrants
    ]
