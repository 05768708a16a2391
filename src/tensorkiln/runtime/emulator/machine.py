"""The emulator's side in the worker: one run of a plan, on host memory."""

from __future__ import annotations

import itertools
import math
import random
import time
from collections import OrderedDict
from dataclasses import replace

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.plan.dtypes import numpy_dtype
from tensorkiln.plan.order import dependencies, random_order
from tensorkiln.plan.program import Buffer, Launch, Plan, Pointer, TensorMap
from tensorkiln.plan.schedule import Run, at_most, follow, grid_of, schedule
from tensorkiln.plan.signature import Binding, Dimensions
from tensorkiln.plan.sizes import evaluate, highest, symbol_name
from tensorkiln.runtime.emulator.interpreter import interpret
from tensorkiln.runtime.emulator.memory import AddressSpace, EmulationError, Region

_REMEMBERED_PLANS = 4
_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_ALIGNMENT = 16
_SPARE_PROGRAMS = 2  # with an odd seed, as where one graph serves all shapes
_MARKS = 255  # 0 marks a byte that nobody wrote

_plans: OrderedDict[int, Plan] = OrderedDict()

RawOutput = tuple[np.ndarray, Dimensions]


def run(
    number: int, plan: Plan | None, binding: Binding, inputs: list[np.ndarray], seed: int | None, images: list[Region]
) -> tuple[list[RawOutput], list[tuple[Launch, float]]] | None:
    """The outputs, and with no seed the launches' times, in the order written."""
    plan = _plans.pop(number, plan)
    if plan is None:
        return None
    _plans[number] = plan
    if len(_plans) > _REMEMBERED_PLANS:
        _plans.popitem(last=False)
    machine = Machine(plan, binding, inputs, seed, images)
    return machine.run(), machine.times


class Machine:
    def __init__(
        self, plan: Plan, binding: Binding, inputs: list[np.ndarray], seed: int | None, images: list[Region]
    ) -> None:
        self._images = images
        self.times: list[tuple[Launch, float]] = []
        self._plan = plan
        self._program = program = plan.programs[binding.profile]
        self._sizes = dict(binding.sizes)
        self._seed = seed
        self._generator = random.Random(seed or 0)
        self._widths = [numpy_dtype(spec.dtype).itemsize for spec in program.outputs]
        outputs = [math.prod(shape) * width for shape, width in zip(binding.output_bounds, self._widths, strict=True)]
        self._memory = {
            "input": inputs,
            "weight": list(plan.weights),
            "output": [np.zeros(nbytes, np.uint8) for nbytes in outputs],
            "arena": [np.zeros(program.arena_bytes, np.uint8)],
            "counters": [np.zeros(program.counter_bytes, np.uint8)],
            "status": [np.zeros(4, np.uint8)],
        }
        self._marks = {s: [np.zeros(data.size, np.uint8) for data in self._memory[s]] for s in ("output", "arena")}

    def run(self) -> list[RawOutput]:
        for launches in follow(schedule(self._program.steps), self._sizes, self._read_size):
            self._run_launches(launches)
        self._raise_fault()
        return [self._output(number) for number in range(len(self._program.outputs))]

    def _run_launches(self, run: Run) -> None:
        launches = [launch for launch in run.launches if grid_of(launch, self._sizes)]
        if self._seed is not None:
            launches = [launches[place] for place in random_order(dependencies(launches), self._generator)]
        for launch in launches:
            start = time.perf_counter()
            try:
                self._launch(launch)
            except Exception as error:  # a plugin's kernel may raise anything
                self._raise_fault()  # a kernel that reported bad input need not have written its output
                name = self._plan.kernels[launch.kernel].name
                what = error if isinstance(error, EmulationError) else f"raised {type(error).__name__}: {error}"
                message = f"Kernel {name} (nodes {list(launch.nodes)}, seed {self._seed}) {what}."
                raise EmulationError(message).with_traceback(error.__traceback__) from None
            if self._seed is None:
                self.times.append((launch, (time.perf_counter() - start) * 1e3))

    def _launch(self, launch: Launch) -> None:
        grid = grid_of(launch, self._sizes) or (0, 0, 0)
        if any(size > limit for size, limit in zip(grid, _GRID_LIMITS, strict=True)):
            raise EmulationError(f"has the grid {grid}, past CUDA's limit of {_GRID_LIMITS}")
        regions = {a: self._region(a) for a in launch.arguments if isinstance(a, Pointer)}
        is_stretched = launch.is_elastic and (self._seed or 0) % 2
        for pointer, region in regions.items():
            if is_stretched and isinstance(pointer, TensorMap) and not isinstance(pointer.rows, int):
                regions[pointer] = self._with_spare_rows(pointer, region)
        written = [region.data for region in regions.values() if region.writable]
        for region in regions.values():
            # One look at the whole buffer saves a look at every load.
            if not any(np.may_share_memory(region.data, data) for data in written) and region.first_unwritten() is None:
                region.marks = None
        space = AddressSpace()
        for image in self._images:  # first, since their tables hold these addresses
            space.map(image)
        arguments = [
            space.map(regions[argument]) if isinstance(argument, Pointer) else evaluate(argument, self._sizes)
            for argument in launch.arguments
        ]
        for place, argument in enumerate(launch.arguments):
            if isinstance(argument, TensorMap):
                rows = highest(argument.rows) if is_stretched else evaluate(argument.rows, self._sizes)
                arguments[place] = argument.matrix(arguments[place], rows)
        if is_stretched:
            grid = (min(grid[0] + _SPARE_PROGRAMS, highest(launch.grid[0])), *grid[1:])
            for place, argument in enumerate(launch.arguments):
                if not isinstance(argument, Pointer) and (name := symbol_name(argument)):
                    cell = np.array([self._sizes[name]], np.int32).view(np.uint8)
                    arguments[place] = -space.map(Region(f"the size {name!r}", cell, writable=False))
        programs = list(itertools.product(*map(range, grid)))
        self._generator.shuffle(programs)
        interpret(self._plan.kernels[launch.kernel], arguments, space, grid, programs)
        if any(pointer.buffer.space == "counters" and region.data.any() for pointer, region in regions.items()):
            raise EmulationError("leaves its counters other than zero")

    def _region(self, pointer: Pointer) -> Region:
        buffer = pointer.buffer
        space = buffer.space
        label = f"{space} buffer {buffer.number}"
        place = buffer.number if space in ("input", "output", "weight") else 0
        whole = self._memory[space][place]
        nbytes = at_most(buffer.nbytes, self._sizes)
        if buffer.offset % _ALIGNMENT:
            raise EmulationError(f"is given {label} at offset {buffer.offset}, no multiple of {_ALIGNMENT}")
        if space in ("arena", "counters") and not nbytes <= buffer.capacity <= whole.size - buffer.offset:
            raise EmulationError(f"is given {label} of {nbytes} bytes, more than the plan has reserved for it")
        span = slice(buffer.offset, buffer.offset + max(nbytes, 0))
        marks = self._marks[space][place][span] if space in self._marks else None
        writable = pointer.access != "read" and space not in ("input", "weight")
        return Region(label, whole[span], writable, marks, buffer.number % _MARKS + 1)

    def _with_spare_rows(self, matrix: TensorMap, region: Region) -> Region:
        """All of the buffer's capacity. A GPU has stale values in the spare part, so here they are NaN."""
        span = slice(matrix.buffer.offset, matrix.buffer.offset + matrix.buffer.capacity)
        data, marks = self._memory["arena"][0][span], self._marks["arena"][0][span]
        data[region.data.size :], marks[region.data.size :] = 0xFF, region.mark
        return replace(region, data=data, marks=marks)

    def _read_size(self, buffer: Buffer) -> int:
        self._raise_fault()
        region = self._region(Pointer(buffer, "read"))
        if region.data.size < 8 or region.first_unwritten() is not None:
            raise EmulationError(f"The plan reads a size from {region.label}, where no int64 was written.")
        return int(region.data[:8].view(np.int64)[0])

    def _raise_fault(self) -> None:
        if status := int(self._memory["status"][0].view(np.int32)[0]):
            raise InputError(self._plan.faults[status - 1]) from None

    def _output(self, number: int) -> RawOutput:
        spec = self._program.outputs[number]
        shape = tuple(evaluate(size, self._sizes) for size in spec.shape)
        nbytes = math.prod(shape) * self._widths[number]
        region = self._region(Pointer(Buffer("output", number, nbytes), "read"))
        if region.data.size < nbytes:
            raise EmulationError(f"Output {spec.name!r} has the shape {shape}, past its bounds.")
        if (byte := region.first_unwritten()) is not None:
            raise EmulationError(f"No kernel wrote byte {byte} of the {nbytes} bytes of output {spec.name!r}.")
        return region.data, shape
