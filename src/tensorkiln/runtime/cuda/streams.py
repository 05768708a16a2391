"""Streams and events. Methods that take a stream's handle need the GPU's context to be current."""

from __future__ import annotations

from tensorkiln.runtime.cuda.driver import call, cu, failure
from tensorkiln.runtime.cuda.gpu import Gpu, Resource

_record = cu.cuEventRecord


class Stream(Resource):
    def __init__(self, gpu: Gpu) -> None:
        self.handle = int(gpu.call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
        super().__init__(gpu, cu.cuStreamDestroy, self.handle)

    def synchronize(self) -> None:
        self.gpu.call(cu.cuStreamSynchronize, self.handle)


class Event(Resource):
    def __init__(self, gpu: Gpu, timed: bool = False) -> None:
        flags = cu.CUevent_flags.CU_EVENT_DEFAULT if timed else cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self.handle = gpu.call(cu.cuEventCreate, flags.value)
        super().__init__(gpu, cu.cuEventDestroy, self.handle)

    def record(self, stream: int) -> None:
        if status := _record(self.handle, stream)[0]:
            raise failure(_record, status)

    def hold_back(self, stream: int) -> None:
        """Make what is queued on `stream` from now on wait for this event."""
        call(cu.cuStreamWaitEvent, stream, self.handle, 0)

    def synchronize(self) -> None:
        self.gpu.call(cu.cuEventSynchronize, self.handle)

    def is_done(self) -> bool:
        with self.gpu:
            (status,) = cu.cuEventQuery(self.handle)
        if status and status != cu.CUresult.CUDA_ERROR_NOT_READY:
            raise failure(cu.cuEventQuery, status)
        return not status

    def ms_since(self, start: Event) -> float:
        return float(self.gpu.call(cu.cuEventElapsedTime, start.handle, self.handle))


def is_capturing(stream: int) -> bool:
    return bool(call(cu.cuStreamIsCapturing, stream))
