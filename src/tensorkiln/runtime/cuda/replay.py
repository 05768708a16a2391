"""One straight run of launches, ready to be queued again and again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from tensorkiln.plan.order import dependencies
from tensorkiln.plan.program import Buffer, Launch, Pointer, TensorMap
from tensorkiln.plan.schedule import Run, Sizes, grid_of
from tensorkiln.plan.sizes import evaluate
from tensorkiln.runtime.cuda.graph import Graph
from tensorkiln.runtime.cuda.kernels import KernelCall, LoadedKernel

# Gives a buffer's place among the addresses that change from run to run, or None, and what to add to that address.
Locate = Callable[[Buffer], tuple[int | None, int]]


class Replay:
    def __init__(self, run: Run, sizes: Sizes, kernels: Sequence[LoadedKernel], locate: Locate) -> None:
        self._run = run
        self._calls: list[KernelCall] = []
        self._users: dict[int, list[tuple[KernelCall, int, int]]] = defaultdict(list)  # call, slot, offset
        for launch in run.launches:
            call = KernelCall(kernels[launch.kernel], (1, 1, 1), [0] * len(launch.arguments))
            self._calls.append(call)
            for slot, argument in enumerate(launch.arguments):
                if isinstance(argument, Pointer):
                    place, offset = locate(argument.buffer)
                    call.arguments[slot] = offset
                    if place is not None:
                        self._users[place].append((call, slot, offset))
        self._addresses: list[int] | None = None
        self._values: list[int] | None = None
        self.resize(sizes)

    def resize(self, sizes: Sizes) -> None:
        values = [sizes[name] for name in self._run.symbols]
        if values == self._values:
            return
        self._values = None
        self._graph: Graph | None = None
        self.active: dict[KernelCall, Launch] = {}
        for call, launch in zip(self._calls, self._run.launches, strict=True):
            if grid := grid_of(launch, sizes):
                call.grid = grid
                self.active[call] = launch
                for slot, argument in enumerate(launch.arguments):
                    if not isinstance(argument, Pointer):
                        call.arguments[slot] = int(evaluate(argument, sizes))
        self._sizes = dict(sizes)
        if any(call.maps for call in self.active):
            self._addresses = None  # so that `point_at` encodes them
        self._nodes = {call: node for node, call in enumerate(self.active)}
        self._worth_a_graph = self._run.steady and len(self.active) > 1
        self._values = values

    def point_at(self, addresses: list[int]) -> None:
        """Patch the calls that use an address which has changed."""
        before, self._addresses = self._addresses, None  # an interruption leaves everything to be patched again
        changed = set()
        for place, users in self._users.items():
            address = addresses[place]
            if not before or before[place] != address:
                for call, slot, offset in users:
                    call.arguments[slot] = address + offset
                    changed.add(call)
        for call in changed if before else self.active:
            if call.maps and call in self.active:
                self._encode_maps(call)
        if self._graph is not None:
            for call in changed:
                if call in self._nodes:
                    self._graph.refresh(self._nodes[call])
        self._addresses = addresses

    def _encode_maps(self, call: KernelCall) -> None:
        for target, argument, address in zip(call.maps, self.active[call].arguments, call.arguments, strict=False):
            assert isinstance(argument, TensorMap)
            target.encode(*argument.matrix(address, int(evaluate(argument.rows, self._sizes))))

    def launch(self, addresses: list[int], stream: int, directly: bool) -> None:
        if addresses != self._addresses:
            self.point_at(addresses)
        if directly or not self._worth_a_graph:
            for call in self.active:
                call.launch(stream)
            return
        if self._graph is None:
            gpu = self._calls[0].loaded.gpu
            self._graph = Graph(gpu, list(self.active), dependencies(list(self.active.values())))
        self._graph.launch(stream)
