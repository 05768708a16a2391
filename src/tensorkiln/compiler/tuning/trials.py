"""The tactics of one kernel as plain data, for the process that times them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tensorkiln.plan import sizes
from tensorkiln.plan.program import Kernel, Pointer, TensorMap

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


def prepare(entrants: Sequence[tuple[Draft, Kernel]]) -> list[Entrant]:
    # A buffer that only some tactics have is their scratch memory.
    shared = set.intersection(*({x.buffer for x in draft.arguments if isinstance(x, Pointer)} for draft, _ in entrants))

    def slot(pointer: Pointer, parameter: str) -> Slot:
        buffer = pointer.buffer
        is_result = pointer.access != "read" and buffer in shared and buffer.space in ("arena", "output")
        nbytes = max(sizes.typical(buffer.nbytes), 0)
        element = parameter.removeprefix("*").removeprefix("tensordesc<").partition("[")[0]
        matrix = pointer.matrix(0, sizes.typical(pointer.rows)) if isinstance(pointer, TensorMap) else None
        return Slot((buffer.space, buffer.number), nbytes, element, is_result, matrix)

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
