"""Times queries as trtexec does: copies and compute on streams of their own, with two queries in flight."""

from __future__ import annotations

import math
import time
from argparse import Namespace
from collections import deque
from typing import Any

import numpy as np

import tensorkiln as tk

_IN_FLIGHT = 2


class _Lane:
    """One context. Its queries share buffers, which is harmless, since all have the same inputs."""

    def __init__(self, engine: tk.Engine, inputs: dict[str, np.ndarray], copies: bool, origin: Any) -> None:
        self.rows: list[list[float]] = []
        self._context, self._inputs, self._origin = engine.context(), inputs, origin
        self._shapes = {name: array.shape for name, array in inputs.items()}
        self._up, self._compute, self._down = (tk.Stream(engine.device) for _ in range(3))
        self._queries: deque[list[Any]] = deque()
        self._is_on_gpu = engine.device.startswith("cuda")
        self._copies = copies and self._is_on_gpu
        if self._is_on_gpu:
            self._allocate(engine)

    def _allocate(self, engine: tk.Engine) -> None:
        shapes: dict[str, Any] = {**self._shapes, **engine.output_shapes(self._shapes, bounds=True)}
        buffers = {
            info.name: tk.PairedBuffer(math.prod(shapes[info.name]) * info.dtype.itemsize, engine.device)
            for info in (*engine.inputs, *engine.outputs)
        }
        self._addresses = {name: buffer.address for name, buffer in buffers.items()}
        self._input_buffers = [buffers[name] for name in self._inputs]
        self._output_buffers = [buffers[info.name] for info in engine.outputs]
        for buffer, array in zip(self._input_buffers, self._inputs.values(), strict=True):
            buffer.host[:] = array.reshape(-1).view(np.uint8)
            buffer.upload(self._up.handle)
        self._up.synchronize()

    def submit(self) -> None:
        old = self._collect() if len(self._queries) == _IN_FLIGHT else [None] * 6
        if self._copies:
            uploading = self._up.mark(old[0])
            for buffer in self._input_buffers:
                buffer.upload(self._up.handle)
            self._compute.wait_for(uploaded := self._up.mark(old[1]))
        start = self._compute.mark(old[2])
        if self._is_on_gpu:
            self._context.enqueue(self._addresses, self._shapes, self._compute.handle)
        else:
            self._context.run(self._inputs)
        end = self._compute.mark(old[3])
        if not self._copies:
            self._queries.append([start, start, start, end, end, end])
            return
        self._down.wait_for(end)
        downloading = self._down.mark(old[4])
        for buffer in self._output_buffers:
            buffer.download(self._down.handle)
        self._queries.append([uploading, uploaded, start, end, downloading, self._down.mark(old[5])])

    def drain(self) -> None:
        while self._queries:
            self._collect()
        self._context.synchronize()

    def _collect(self) -> list[Any]:
        marks = self._queries.popleft()
        marks[-1].wait()
        enqueue = [(mark.queued_at - self._origin.queued_at) * 1e3 for mark in marks[2:4]]
        self.rows.append([*enqueue, *(mark.ms_since(self._origin) for mark in marks)])
        return marks


def time_queries(engine: tk.Engine, inputs: dict[str, np.ndarray], flags: Namespace) -> np.ndarray:
    """For each timed query, the start and end in ms of its enqueue, upload, compute and download: (queries, 4, 2)."""
    clock = tk.Stream(engine.device)
    origin = clock.mark()
    origin.wait()
    lanes = [_Lane(engine, inputs, not flags.noDataTransfers, origin) for _ in range(flags.infStreams)]
    for seconds, iterations in ((flags.warmUp / 1e3, 1), (flags.duration, max(flags.iterations, 1))):
        for lane in lanes:
            lane.rows.clear()
        end = time.perf_counter() + seconds
        while iterations > 0 or time.perf_counter() < end:
            iterations -= 1
            for lane in lanes:
                lane.submit()
        for lane in lanes:
            lane.drain()
    return np.array(sorted(row for lane in lanes for row in lane.rows)).reshape(-1, 4, 2)
