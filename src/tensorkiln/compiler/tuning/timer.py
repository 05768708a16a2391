"""Checks and times tactics on random data. It runs in a process of its own, which a GPU fault would poison."""

from __future__ import annotations

import functools
import os
import tempfile
from pathlib import Path

import numpy as np
from filelock import FileLock

from tensorkiln.compiler.graph import dtypes
from tensorkiln.compiler.tuning.trials import Entrant, Rehearsal, Slot, slot_name
from tensorkiln.plan.program import Buffer
from tensorkiln.plan.schedule import Run
from tensorkiln.runtime.cuda.driver import call, cu
from tensorkiln.runtime.cuda.gpu import open_gpu
from tensorkiln.runtime.cuda.graph import Graph
from tensorkiln.runtime.cuda.kernels import KernelCall, LoadedKernel
from tensorkiln.runtime.cuda.memory import DeviceMemory
from tensorkiln.runtime.cuda.replay import Replay
from tensorkiln.runtime.cuda.streams import Event, Stream

_TYPES = {signature: dtype for dtype, (_, signature) in dtypes.TRITON_NAMES.items()}
_NOISE_BYTES = 1_000_048  # no power of two, so that a wrong stride reads other numbers
_SAMPLE_BYTES = 1 << 15
_AGREEMENT = 0.02  # relative L2; tactics differ only in the order of their sums
_SMALL_BYTES = 32 << 20
_FINALISTS = 4


def time_trial(gpu: int, entrants: list[Entrant]) -> list[float | None]:
    """Microseconds for each; None for one whose results differ from the others'."""
    bench = _bench(gpu)
    with bench.lock, bench.gpu:
        return bench.time(entrants)


def time_rehearsal(gpu: int, rehearsal: Rehearsal) -> list[float]:
    """Microseconds for each graph."""
    bench = _bench(gpu)
    with bench.lock, bench.gpu:
        return bench.rehearse(rehearsal)


def start(gpu: int) -> None:
    _bench(gpu)


@functools.cache
def _bench(gpu: int) -> _Bench:
    return _Bench(gpu)


class _Bench:
    def __init__(self, index: int) -> None:
        self.gpu = open_gpu(index)
        card = bytes(call(cu.cuDeviceGetUuid, call(cu.cuDeviceGet, index)).bytes).hex()
        self.lock = FileLock(Path(tempfile.gettempdir(), f"tensorkiln-{os.getuid()}-{card}.lock"))
        self._stream = Stream(self.gpu)
        self._memory = DeviceMemory(self.gpu, 0)
        self._filler = DeviceMemory(self.gpu, self.gpu.target.l2_bytes // 4)
        self._noise: dict[tuple[str, bool], DeviceMemory] = {}
        self._offsets: dict[tuple[str, int], int] = {}

    def time(self, entrants: list[Entrant]) -> list[float | None]:
        # A weight that is also named for prefetching keeps its first, true type.
        slots = {x.name: x for entrant in entrants for x in reversed(entrant.arguments) if isinstance(x, Slot)}
        written = {x.name for entrant in entrants for x in entrant.arguments if isinstance(x, Slot) and x.is_result}
        results = [slot for slot in slots.values() if slot.name in written]
        own_bytes = sum(x.nbytes for x in entrants[0].arguments if isinstance(x, Slot))
        repeats = 8 if own_bytes < _SMALL_BYTES else 2
        if 0 in entrants[0].grid:
            return [1.0] * len(entrants)
        self._lay_out(list(slots.values()))
        graphs, samples = [], []
        for entrant in entrants:
            launch = self._call(entrant)
            for slot in results:
                self._fill(slot)
            launch.launch(self._stream.handle)
            self._stream.synchronize()
            samples.append(np.concatenate([np.zeros(1), *map(self._sample, results)]))
            graphs.append(Graph(self.gpu, [launch] * repeats))

        agreeing = _agreeing(np.stack(samples))
        times = dict(zip(agreeing, self._race([graphs[place] for place in agreeing], 3), strict=True))
        finalists = sorted(times, key=times.__getitem__)[:_FINALISTS]
        times.update(zip(finalists, self._race([graphs[place] for place in finalists], 9), strict=True))
        return [round(times[place] / repeats, 3) if place in times else None for place in range(len(entrants))]

    def rehearse(self, rehearsal: Rehearsal) -> list[float]:
        def locate(buffer: Buffer) -> tuple[None, int]:
            return None, self._memory.address + self._offsets[slot_name(buffer)] + buffer.offset

        self._lay_out(rehearsal.slots)
        kernels, graphs = [LoadedKernel(self.gpu, kernel) for kernel in rehearsal.kernels], []
        for launches in rehearsal.graphs:
            replay = Replay(Run(launches, (), True), kernels, locate)
            replay.resize({})
            graphs.append(replay.graph())
        self._race(graphs, 1)  # a graph's first launch also uploads it
        return self._race(graphs, 5, in_a_row=4)

    def _call(self, entrant: Entrant) -> KernelCall:
        arguments = [self._address(x) if isinstance(x, Slot) else x for x in entrant.arguments]
        launch = KernelCall(LoadedKernel(self.gpu, entrant.kernel), entrant.grid, arguments)
        for place, slot in enumerate(entrant.arguments):
            if isinstance(slot, Slot) and slot.matrix:
                start, rows, columns, stride = slot.matrix
                launch.maps[place].encode(arguments[place] + start, rows, columns, stride)
        return launch

    def _race(self, graphs: list[Graph], rounds: int, in_a_row: int = 1) -> list[float]:
        """Median microseconds. They take turns, so that a drifting clock favours none."""
        spans = []
        for graph in graphs * rounds:
            # This keeps the GPU busy while the host queues the rest.
            call(cu.cuMemsetD32Async, self._filler.address, 0, self._filler.nbytes // 4, self._stream.handle)
            spans.append((Event(self.gpu, timed=True), Event(self.gpu, timed=True)))
            spans[-1][0].record(self._stream.handle)
            for _ in range(in_a_row):
                graph.launch(self._stream.handle)
            spans[-1][1].record(self._stream.handle)
        self._stream.synchronize()
        times = np.reshape([end.ms_since(begin) for begin, end in spans], (rounds, len(graphs)))
        return (1000 / in_a_row * np.median(times, axis=0)).tolist()

    def _lay_out(self, slots: list[Slot]) -> None:
        self._offsets, end = {}, 0
        for slot in slots:
            self._offsets[slot.name] = end
            end += -(-slot.nbytes // 256) * 256
        if end > self._memory.nbytes:
            self._memory.close()
            self._memory = DeviceMemory(self.gpu, end)
        for slot in slots:
            self._fill(slot)

    def _address(self, slot: Slot) -> int:
        return self._memory.address + self._offsets[slot.name]

    def _fill(self, slot: Slot) -> None:
        key = (slot.element, slot.name[0] == "weight")
        if key not in self._noise:
            self._noise[key] = DeviceMemory(self.gpu, _NOISE_BYTES)
            self._noise[key].upload(_noise(_TYPES[slot.element], is_weight=key[1]))
        start, source, done = self._address(slot), self._noise[key].address, 0
        while done < slot.nbytes:  # doubling
            count = min(done or _NOISE_BYTES, slot.nbytes - done)
            call(cu.cuMemcpyDtoDAsync, start + done, start if done else source, count, self._stream.handle)
            done += count

    def _sample(self, slot: Slot) -> np.ndarray:
        """The start, the middle and the end of a result."""
        count = min(_SAMPLE_BYTES, slot.nbytes)
        starts = {0, (slot.nbytes - count) // 32 * 16, slot.nbytes - count}
        parts = [self._memory.download(count, self._offsets[slot.name] + start) for start in sorted(starts)]
        return np.nan_to_num(np.concatenate(parts).view(_TYPES[slot.element]).astype(np.float64), posinf=0, neginf=0)


def _noise(dtype: np.dtype, is_weight: bool) -> np.ndarray:
    """Wide integers are zero, which suits indices and counters."""
    scale = (0.05 if is_weight else 1) if dtypes.is_float(dtype) else 20 if dtype.itemsize == 1 else 0
    return (np.random.default_rng(is_weight).standard_normal(_NOISE_BYTES // dtype.itemsize) * scale).astype(dtype)


def _agreeing(samples: np.ndarray) -> list[int]:
    """Those close to the first result that another confirms.

    The plainest tactics come first. A vote would not do: later ones could share a fault, and outnumber them.
    """
    for reference in samples:
        close = np.linalg.norm(samples - reference, axis=1) <= _AGREEMENT * np.linalg.norm(reference)
        if close.sum() > 1:
            return np.flatnonzero(close).tolist()
    return [0]
