"""One CUDA graph for all shapes. Its kernels read the open sizes from memory, and its spare programs end at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tensorkiln.plan.program import Launch, Pointer, TensorMap
from tensorkiln.plan.schedule import Run, Sizes
from tensorkiln.plan.sizes import Size, highest, symbol_name, typical
from tensorkiln.runtime.cuda.driver import call, cu
from tensorkiln.runtime.cuda.kernels import LoadedKernel
from tensorkiln.runtime.cuda.memory import DeviceMemory
from tensorkiln.runtime.cuda.replay import Locate, Replay

LEAST_LAUNCHES = 8  # fewer are queued as quickly one by one
_MOST_PROGRAMS = 2048  # in an open grid, since spare ones take time too
_CELL_BYTES = 4


def is_elastic(run: Run) -> bool:
    return (
        run.steady
        and len(run.launches) >= LEAST_LAUNCHES
        and all(
            x.is_elastic and (isinstance(x.grid[0], int) or highest(x.grid[0]) <= _MOST_PROGRAMS) for x in run.launches
        )
    )


class ElasticReplay:
    """The GPU's context must be current throughout."""

    def __init__(self, run: Run, kernels: Sequence[LoadedKernel], locate: Locate) -> None:
        self._memory = DeviceMemory(kernels[0].gpu, len(run.symbols) * _CELL_BYTES)
        self._cells = {name: self._memory.address + n * _CELL_BYTES for n, name in enumerate(run.symbols)}
        self._replay = Replay(Run(tuple(map(self._stretched, run.launches)), (), True), kernels, locate)
        self._replay.resize({})
        self._replay.graph().upload()

    def launch(self, sizes: Sizes, addresses: list[int], stream: int) -> None:
        for name, cell in self._cells.items():
            call(cu.cuMemsetD32Async, cell, sizes[name] & 0xFFFFFFFF, 1, stream)
        self._replay.launch(addresses, stream, directly=False)

    def _stretched(self, launch: Launch) -> Launch:
        x, y, z = map(highest, launch.grid)
        return replace(launch, grid=(x, y, z), arguments=tuple(map(self._fixed, launch.arguments)))

    def _fixed(self, argument: Pointer | Size) -> Pointer | int:
        if isinstance(argument, Pointer):
            return replace(argument, rows=highest(argument.rows)) if isinstance(argument, TensorMap) else argument
        name = symbol_name(argument)
        return -self._cells[name] if name else typical(argument)
