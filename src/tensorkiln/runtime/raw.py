"""Memory and streams for callers of `Context.enqueue`. Off the GPU they work on the host, and at once."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tensorkiln.errors import InputError
from tensorkiln.runtime.context import stream_handle
from tensorkiln.runtime.devices import resolve_device
from tensorkiln.runtime.host_session import array_at


class _OnDevice:
    def __init__(self, device: str | None) -> None:
        self._gpu: Any = None
        if (device := resolve_device(device)).startswith("cuda"):
            from tensorkiln.runtime.cuda.gpu import open_gpu

            self._gpu = open_gpu(int(device.removeprefix("cuda:")))

    def _call(self, function: str, *arguments: Any) -> None:
        if self._gpu is not None:
            from tensorkiln.runtime.cuda.driver import cu

            self._gpu.call(getattr(cu, function), *arguments)


class _Pinned:
    """Lets an array keep its pinned memory alive."""

    def __init__(self, memory: Any) -> None:
        self.memory = memory
        self.__array_interface__ = memory.array.__array_interface__


class PairedBuffer(_OnDevice):
    """`nbytes` on the device, at `address`, and as many on the host: `host`, a pinned array of uint8."""

    def __init__(self, nbytes: int, device: str | None = None) -> None:
        super().__init__(device)
        self.nbytes = nbytes
        self._memory: Any
        if self._gpu is None:
            self.host, self._memory = np.zeros(nbytes, np.uint8), np.zeros(nbytes, np.uint8)
            self.address: int = self._memory.ctypes.data
        else:
            from tensorkiln.runtime.cuda.memory import DeviceMemory, PinnedMemory

            self._memory = DeviceMemory(self._gpu, nbytes)
            self.host = np.asarray(_Pinned(PinnedMemory(self._gpu, nbytes)))
            self.host.fill(0)
            self.address = self._memory.address

    def upload(self, cuda_stream: Any = 0, nbytes: int | None = None) -> None:
        """Queue a copy of the first `nbytes`, or of all, to the device."""
        nbytes = self._count(nbytes)
        if self._gpu is None:
            self._memory[:nbytes] = self.host[:nbytes]
        elif nbytes:
            self._call("cuMemcpyHtoDAsync", self.address, self.host.ctypes.data, nbytes, stream_handle(cuda_stream))

    def download(self, cuda_stream: Any = 0, nbytes: int | None = None) -> None:
        """Queue a copy to the host."""
        nbytes = self._count(nbytes)
        if self._gpu is None:
            self.host[:nbytes] = self._memory[:nbytes]
        elif nbytes:
            self._call("cuMemcpyDtoHAsync", self.host.ctypes.data, self.address, nbytes, stream_handle(cuda_stream))

    def _count(self, nbytes: int | None) -> int:
        if nbytes is not None and not 0 <= nbytes <= self.nbytes:
            raise InputError(f"Can't copy {nbytes:,} bytes of a buffer of {self.nbytes:,}.")
        return self.nbytes if nbytes is None else nbytes


class Mark:
    """A point in a stream's work. Made by `Stream.mark`."""

    def __init__(self, event: Any) -> None:
        self.event = event
        self.queued_at = time.perf_counter()

    def wait(self) -> None:
        if self.event is not None:
            self.event.synchronize()

    def ms_since(self, start: Mark) -> float:
        """By the device's clock. Both must have been reached."""
        return (self.queued_at - start.queued_at) * 1e3 if self.event is None else self.event.ms_since(start.event)


class Stream(_OnDevice):
    """A new stream, or a view of `cuda_stream`, which stays its owner's."""

    def __init__(self, device: str | None = None, cuda_stream: Any = None) -> None:
        super().__init__(device)
        self.handle = 0 if cuda_stream is None else stream_handle(cuda_stream)
        if self._gpu is not None and cuda_stream is None:
            from tensorkiln.runtime.cuda import streams

            self._own = streams.Stream(self._gpu)
            self.handle = self._own.handle

    def mark(self, reuse: Mark | None = None) -> Mark:
        """The end of what is queued so far. Giving up an old mark as `reuse` saves making a CUDA event."""
        if self._gpu is None:
            return Mark(None)
        from tensorkiln.runtime.cuda.streams import Event

        event = Event(self._gpu, timed=True) if reuse is None else reuse.event
        self.record(event.handle)
        return Mark(event)

    def record(self, cuda_event: Any) -> None:
        """Record the caller's own CUDA event."""
        self._call("cuEventRecord", cuda_event, self.handle)

    def wait_for(self, mark: Mark) -> None:
        """Hold back what is queued from now on until another stream has reached `mark`."""
        if mark.event is not None:
            self._call("cuStreamWaitEvent", self.handle, mark.event.handle, 0)

    def synchronize(self) -> None:
        self._call("cuStreamSynchronize", self.handle)


def read_memory(address: int, shape: Sequence[int], dtype: DTypeLike, device: str | None = None) -> np.ndarray:
    """A copy of the array at `address` on the device, taken once all work queued there has ended."""
    source, dtype = _OnDevice(device), np.dtype(dtype)
    if source._gpu is None or not address or not math.prod(shape):
        return array_at(address, dtype, tuple(shape)).copy()
    array = np.empty(shape, dtype)
    source._call("cuCtxSynchronize")
    source._call("cuMemcpyDtoH", array.ctypes.data, address, array.nbytes)
    return array
