"""One straight run of launches, ready to be queued again and again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorkiln.plan.order import dependencies
from tensorkiln.plan.program import Buffer, Launch, MapFormat, Pointer, TensorMap
from tensorkiln.plan.schedule import Run, Sizes
from tensorkiln.plan.sizes import Expr, Size, evaluate
from tensorkiln.runtime.cuda.graph import Graph
from tensorkiln.runtime.cuda.kernels import KernelCall, LoadedKernel
from tensorkiln.runtime.cuda.tensor_maps import MapArgument

# Gives a buffer's place among the addresses that change from run to run, or None, and what to add to that address.
Locate = Callable[[Buffer], tuple[int | None, int]]


class _Matrix(NamedTuple):
    place: int | None
    start: int
    rows: Size
    columns: int
    stride: int
    layout: MapFormat


class Replay:
    """Layers share their sizes, grids and tensor maps, so each of those is worked out only once for a new shape.

    The GPU's context must be current throughout, and `resize` must come before the first launch.
    """

    def __init__(self, run: Run, kernels: Sequence[LoadedKernel], locate: Locate) -> None:
        self._run = run
        self._users: dict[int, list[tuple[KernelCall, int, int]]] = defaultdict(list)  # call, slot, offset
        self._sized: dict[Size, list[tuple[KernelCall, int]]] = defaultdict(list)  # call, slot
        self._grids: dict[tuple[Size, Size, Size], list[KernelCall]] = defaultdict(list)
        self._maps: dict[_Matrix, MapArgument] = {}  # those that move, or change their size
        self._calls = {self._call(launch, kernels[launch.kernel], locate): launch for launch in run.launches}
        self._addresses: list[int] | None = None
        self._values: list[int] | None = None

    def _call(self, launch: Launch, loaded: LoadedKernel, locate: Locate) -> KernelCall:
        maps = [self._map(*pair, locate) for pair in zip(launch.arguments, loaded.kernel.maps, strict=False)]
        call = KernelCall(loaded, (1, 1, 1), [0] * len(launch.arguments), maps)
        self._grids[launch.grid].append(call)
        for slot, argument in enumerate(launch.arguments):
            if isinstance(argument, Pointer):
                place, offset = locate(argument.buffer)
                call.arguments[slot] = offset
                if place is not None:
                    self._users[place].append((call, slot, offset))
            elif isinstance(argument, Expr):
                self._sized[argument].append((call, slot))
            else:
                call.arguments[slot] = argument
        return call

    def _map(self, argument: Pointer | Size, layout: MapFormat, locate: Locate) -> MapArgument:
        assert isinstance(argument, TensorMap)
        place, offset = locate(argument.buffer)
        matrix = _Matrix(place, offset + argument.start, argument.rows, argument.columns, argument.stride, layout)
        target = MapArgument(layout)
        if place is not None or not isinstance(matrix.rows, int):
            return self._maps.setdefault(matrix, target)
        target.encode(matrix.start, matrix.rows, matrix.columns, matrix.stride)
        return target

    def prepare_direct_launches(self) -> None:
        for call in self._calls:
            call.prepare()

    def resize(self, sizes: Sizes) -> None:
        values = [sizes[name] for name in self._run.symbols]
        if values == self._values:
            return
        self._values = None
        self._graph: Graph | None = None
        for size, users in self._sized.items():
            value = int(evaluate(size, sizes))
            for call, slot in users:
                call.arguments[slot] = value
        has_empty_grids = False
        for extents, calls in self._grids.items():
            grid = tuple([int(evaluate(extent, sizes)) for extent in extents])
            for call in calls:
                call.grid = grid
            has_empty_grids |= min(grid) <= 0
        self.active = self._calls
        if has_empty_grids:
            self.active = {call: launch for call, launch in self._calls.items() if min(call.grid) > 0}
        self._rows = {rows: int(evaluate(rows, sizes)) for rows in {matrix.rows for matrix in self._maps}}
        if self._maps:
            self._addresses = None  # so that `point_at` encodes them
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
        for matrix, target in self._maps.items():
            start = matrix.start if matrix.place is None else addresses[matrix.place] + matrix.start
            if not before or matrix.place is not None:
                target.encode(start, self._rows[matrix.rows], matrix.columns, matrix.stride)
        if self._graph is not None:
            for call in changed:
                if call in self._nodes:
                    self._graph.refresh(self._nodes[call])
        self._addresses = addresses

    def launch(self, addresses: list[int], stream: int, directly: bool) -> None:
        if addresses != self._addresses:
            self.point_at(addresses)
        if directly or not self._worth_a_graph:
            for call in self.active:
                call.launch(stream)
            return
        (self._graph or self.graph()).launch(stream)

    def graph(self) -> Graph:
        if self._graph is None:
            calls = list(self.active)
            self._nodes = {call: node for node, call in enumerate(calls)}
            self._graph = Graph(next(iter(self._calls)).loaded.gpu, calls, dependencies(list(self.active.values())))
        return self._graph
