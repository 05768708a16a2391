"""One context on the GPU."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from tensorkiln.errors import InputError
from tensorkiln.plan.program import Launch
from tensorkiln.plan.signature import Dimensions
from tensorkiln.runtime.backend import Outputs, Pending
from tensorkiln.runtime.cuda.dispatch import Dispatcher
from tensorkiln.runtime.cuda.executor import Executor
from tensorkiln.runtime.cuda.foreign import Staged
from tensorkiln.runtime.cuda.gpu import Gpu
from tensorkiln.runtime.cuda.memory import ALIGNMENT
from tensorkiln.runtime.cuda.output_pool import OutputPool
from tensorkiln.runtime.cuda.staging import Download
from tensorkiln.runtime.cuda.streams import Event, is_capturing
from tensorkiln.runtime.cuda.timing import intervals
from tensorkiln.runtime.tensors import Signature, host_array


class CudaSession:
    def __init__(
        self, gpu: Gpu, signature: Signature, executor: Executor, pool: OutputPool, faults: tuple[str, ...]
    ) -> None:
        self.gpu = gpu
        self._signature = signature
        self._executor = executor
        self._dispatcher = Dispatcher(gpu, signature, executor, pool, faults)
        self.timeline = self._dispatcher.timeline
        self._marks: list[Event] = []
        self.stream = self._dispatcher.own_stream.handle

    def run(self, values: Sequence[Any]) -> Outputs:
        outputs, _ = self._dispatcher.start(values, None, None)
        return outputs if isinstance(outputs, dict) else outputs.result()

    def submit(self, values: Sequence[Any], out: Sequence[Any] | None, stream: int | None) -> Pending:
        outputs, completion = self._dispatcher.start(values, out, self.stream if stream is None else stream)

        def finish() -> Outputs:
            if isinstance(outputs, Download):
                return outputs.result()
            if completion is not None:
                completion.wait()
            return outputs

        if completion is None:
            return Pending(finish)
        completion.unreported = out is not None and completion.word is not None
        return Pending(finish, completion.event.is_done)

    def enqueue(self, addresses: Sequence[int], shapes: tuple[Dimensions, ...], stream: int) -> Sequence[Dimensions]:
        prepared = self._executor.prepare(shapes)
        for place, address in enumerate(addresses):
            if (address % ALIGNMENT or address <= 0) and 0 not in (shapes + prepared.binding.output_bounds)[place]:
                name = (self._signature.input_names + self._signature.output_names)[place]
                raise InputError(f"The address of {name!r} must be a nonzero multiple of {ALIGNMENT}: {address:#x}.")
        switched = self.gpu.enter()
        try:
            if stream and is_capturing(stream):
                return self._dispatcher.capture(prepared, list(addresses), stream)
            self.timeline.check_standing_word()
            completion = self.timeline.begin(stream)
            completion.word = None
            try:
                return self._executor.execute(prepared, list(addresses), stream, self.timeline.standing_word)
            finally:
                completion.event.record(stream)
        finally:
            if switched:
                self.gpu.leave()

    def synchronize(self) -> None:
        self._dispatcher.collect()
        self.timeline.synchronize()

    def time_run(self, values: Sequence[Any]) -> tuple[float, ...]:
        self._marks = self._marks or [Event(self.gpu, timed=True) for _ in range(4)]
        arrays = [x if type(x) is Staged else host_array(x, self._signature.inputs[n]) for n, x in enumerate(values)]
        self._dispatcher.marks = self._marks
        try:
            start = time.perf_counter()
            download, _ = self._dispatcher.start(arrays, None, None)
            queued = time.perf_counter()
            if not isinstance(download, Download):
                raise InputError("Runs are timed from host to host, so images must be on the host.")
            download.result()
            end = time.perf_counter()
        finally:
            self._dispatcher.marks = []
        return (end - start) * 1e3, (queued - start) * 1e3, *intervals(self._marks)

    def time_launches(self, values: Sequence[Any]) -> list[tuple[int, Launch, float]]:
        times: list[tuple[int, Launch, float]] = []
        self._executor.times = times
        try:
            self.run(values)
        finally:
            self._executor.times = None
        return times

    def close(self) -> None:
        try:
            self._dispatcher.collect()
        finally:
            self._executor.close()  # waits for the GPU. The rest frees itself, unless an output still needs it.
