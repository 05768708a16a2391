"""Queues a plan's launches, on one context's activation memory."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tensorkiln.plan.program import Buffer, Launch, Plan, ReadSize, walk
from tensorkiln.plan.schedule import Run, Schedule, follow, runs_in
from tensorkiln.plan.signature import Binding, Dimensions
from tensorkiln.plan.sizes import evaluate
from tensorkiln.runtime.cuda.driver import call, cu
from tensorkiln.runtime.cuda.elastic import ElasticReplay, is_elastic
from tensorkiln.runtime.cuda.gpu import Gpu
from tensorkiln.runtime.cuda.kernels import LoadedKernel
from tensorkiln.runtime.cuda.memory import DeviceMemory, PinnedMemory
from tensorkiln.runtime.cuda.replay import Replay
from tensorkiln.runtime.cuda.timeline import StatusWord
from tensorkiln.runtime.cuda.timing import time_calls
from tensorkiln.runtime.tensors import Signature

CACHED_SHAPES = 64  # each has its own CUDA graphs
RUNS_BEFORE_GRAPHS = 8  # graphs cost milliseconds to make, which a shape that seldom comes never earns back
MOST_PATIENCE = 32  # times that
_SIZE_BYTES = 8


@dataclass
class Prepared:
    """All that is kept for one set of input shapes."""

    binding: Binding
    output_bytes: list[int]
    runs_to_graphs: int
    replays: dict[Run, Replay] = field(default_factory=dict)
    known: list[Replay] | None = None  # every replay in order, once known, where the shapes decide that


class Executor:
    def __init__(
        self,
        gpu: Gpu,
        plan: Plan,
        signature: Signature,
        schedules: Sequence[Schedule],
        kernels: Sequence[LoadedKernel],
        weights: DeviceMemory,
        weight_addresses: Sequence[int],
    ) -> None:
        self.times: list[tuple[int, Launch, float]] | None = None  # set it to a list to have each launch timed
        self._gpu = gpu
        self._plan = plan
        self._signature = signature
        self._schedules = schedules
        self._kernels = kernels
        self._weights = weights  # a context may outlive its engine
        self._weight_addresses = weight_addresses
        self._arena = DeviceMemory(gpu, max(program.arena_bytes for program in plan.programs))
        self._counters = DeviceMemory(gpu, max(program.counter_bytes for program in plan.programs))
        self._counters.fill(0)
        self._size: PinnedMemory | None = None
        self._itemsizes = [info.dtype.itemsize for info in signature.outputs]
        self._unseen_opts = {tuple(info.ranges[n].opt for info in signature.inputs) for n in range(len(plan.programs))}
        self._prepared: OrderedDict[tuple[Dimensions, ...], Prepared] = OrderedDict()
        self._patience = 1
        # These serve the shapes that have no replays of their own. They are made now, so that no request waits.
        self._shared: dict[Run, Replay] = {}
        self._elastic: dict[Run, ElasticReplay] = {}
        if any(str in map(type, info.shape) for info in signature.inputs):
            with gpu:
                for run in runs_in(step for steps in schedules for step in steps):
                    if is_elastic(run):
                        self._elastic[run] = ElasticReplay(run, kernels, self._locate)
                    else:
                        self._shared[run] = Replay(run, kernels, self._locate)
                        self._shared[run].prepare_direct_launches()

    def prepare(self, shapes: tuple[Dimensions, ...]) -> Prepared:
        prepared = self._prepared.get(shapes)
        if prepared is not None:
            self._prepared.move_to_end(shapes)
            return prepared
        binding = self._signature.bind(shapes)
        output_bytes = [math.prod(shape) * self._itemsizes[place] for place, shape in enumerate(binding.output_bounds)]
        wait = 0 if shapes in self._unseen_opts else RUNS_BEFORE_GRAPHS * self._patience
        self._unseen_opts.discard(shapes)
        prepared = self._prepared[shapes] = Prepared(binding, output_bytes, wait)
        if len(self._prepared) > CACHED_SHAPES and self._prepared.popitem(last=False)[1].replays:
            # More shapes are in use than are kept, and they would make and lose their graphs for ever.
            self._patience = min(2 * self._patience, MOST_PATIENCE)
        return prepared

    def reads_sizes(self, binding: Binding) -> bool:
        steps = self._plan.programs[binding.profile].steps
        return not binding.decided and any(isinstance(step, ReadSize) for step in walk(steps))

    def execute(
        self,
        prepared: Prepared,
        addresses: list[int],
        stream: int,
        word: StatusWord | None,
        directly: bool = False,
    ) -> Sequence[Dimensions]:
        """Give the outputs' shapes. `addresses` are those of the inputs and outputs, and are kept."""
        if word is not None:
            addresses.append(word.address)
        binding = prepared.binding
        if prepared.known is not None and self.times is None:
            for replay in prepared.known:
                replay.launch(addresses, stream, directly)
            return binding.output_bounds

        def read(buffer: Buffer) -> int:
            place, offset = self._locate(buffer)
            value = self._read_size(offset if place is None else addresses[place] + offset, stream)
            if word is not None:
                word.check()  # after a fault, the size may mean nothing
            return value

        sizes = dict(binding.sizes)
        is_rare = prepared.runs_to_graphs > 0 and not directly and self.times is None
        prepared.runs_to_graphs -= is_rare
        replays = self._shared if is_rare else prepared.replays
        for run in follow(self._schedules[binding.profile], sizes, read):
            if is_rare and run in self._elastic:
                self._elastic[run].launch(sizes, addresses, stream)
                continue
            if run not in replays:
                replays[run] = Replay(run, self._kernels, self._locate)
            replay = replays[run]
            replay.resize(sizes)
            if self.times is None:
                replay.launch(addresses, stream, directly or is_rare)
            else:
                replay.point_at(addresses)
                times = zip(replay.active.values(), time_calls(self._gpu, list(replay.active), stream), strict=True)
                self.times += [(binding.profile, launch, ms) for launch, ms in times]
        if binding.decided:
            prepared.known = None if is_rare else list(prepared.replays.values())
            return binding.output_bounds
        return [tuple(evaluate(s, sizes) for s in spec.shape) for spec in self._plan.programs[binding.profile].outputs]

    def close(self) -> None:
        self._prepared.clear()
        self._shared.clear()
        self._elastic.clear()
        for memory in filter(None, (self._arena, self._counters, self._size)):
            memory.close()

    def _locate(self, buffer: Buffer) -> tuple[int | None, int]:
        inputs, outputs = len(self._signature.inputs), len(self._signature.outputs)
        places = {"input": buffer.number, "output": inputs + buffer.number, "status": inputs + outputs}
        if buffer.space in places:
            return places[buffer.space], buffer.offset
        if buffer.space == "weight":
            return None, self._weight_addresses[buffer.number] + buffer.offset
        return None, (self._arena if buffer.space == "arena" else self._counters).address + buffer.offset

    def _read_size(self, address: int, stream: int) -> int:
        if self._size is None:
            self._size = PinnedMemory(self._gpu, _SIZE_BYTES)
        call(cu.cuMemcpyDtoHAsync, self._size.address, address, _SIZE_BYTES, stream)
        call(cu.cuStreamSynchronize, stream)
        return int(self._size.array.view(np.int64)[0])
