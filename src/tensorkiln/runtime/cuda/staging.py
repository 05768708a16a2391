"""Paired buffers, pinned on the host and on the GPU, through which NumPy arrays travel."""

from __future__ import annotations

import math
import mmap
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tensorkiln.plan.signature import Dimensions, TensorInfo
from tensorkiln.runtime.backend import Outputs
from tensorkiln.runtime.cuda.driver import call, cu
from tensorkiln.runtime.cuda.gpu import Gpu
from tensorkiln.runtime.cuda.host_outputs import HostOutputs
from tensorkiln.runtime.cuda.memory import DeviceMemory, PinnedMemory
from tensorkiln.runtime.cuda.timeline import Completion

# One core copies far slower than the bus, so a large array is pinned in pieces, each sent as soon as it is ready.
PIECE_BYTES = 2 << 20
_copiers = ThreadPoolExecutor(4, "tensorkiln-copy")

# Where an output will be, and the buffer that it must then leave. With none, the array is the caller's to keep.
Arriving = tuple[np.ndarray, PinnedMemory | None]


class BufferPair:
    """One tensor's buffers. Each is made when first needed, and grows only when it must."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._device: DeviceMemory | None = None
        self._host: PinnedMemory | None = None
        self._outputs = HostOutputs(gpu)

    def device_address(self, nbytes: int) -> int:
        if self._device is None or self._device.nbytes < nbytes:
            self._device = None  # free the old one first
            self._device = DeviceMemory(self._gpu, _with_slack(nbytes))
        return self._device.address

    def upload(self, array: np.ndarray, stream: int) -> int:
        """Queue a copy of `array`, and give its address on the GPU. The last upload must have ended."""
        address, host = self.device_address(array.nbytes), self._pinned(array.nbytes)
        pinned = _typed(host, array.dtype, array.shape)
        if array.nbytes <= 2 * PIECE_BYTES or not array.flags.c_contiguous:
            pinned[...] = array
            if array.nbytes:
                call(cu.cuMemcpyHtoDAsync, address, host.address, array.nbytes, stream)
            return address
        source = array.reshape(-1).view(np.uint8)

        def pin(start: int) -> tuple[int, int]:
            piece = source[start : start + PIECE_BYTES]
            host.array[start : start + piece.size] = piece
            return start, piece.size

        starts = range(0, source.size, PIECE_BYTES)
        try:
            pieces = _copiers.map(pin, starts)
        except RuntimeError:  # pools take no work once the main thread has ended, though other threads go on
            pieces = map(pin, starts)
        for start, nbytes in pieces:
            call(cu.cuMemcpyHtoDAsync, address + start, host.address + start, nbytes, stream)
        return address

    def realign(self, source: int, nbytes: int, stream: int) -> int:
        """Queue a copy of GPU memory, and give its address."""
        address = self.device_address(nbytes)
        if nbytes:
            call(cu.cuMemcpyDtoDAsync, address, source, nbytes, stream)
        return address

    def download(self, info: TensorInfo, shape: Dimensions, stream: int, may_lend: bool) -> Arriving:
        """Queue a copy to the host."""
        nbytes = math.prod(shape) * info.dtype.itemsize
        if may_lend and (lent := self._outputs.lend(shape, info.dtype, _with_slack(nbytes))):
            (array, address), host = lent, None
        else:
            host = self._pinned(nbytes)
            array, address = _typed(host, info.dtype, shape), host.address
        if nbytes:
            call(cu.cuMemcpyDtoHAsync, address, self.device_address(nbytes), nbytes, stream)
        return array, host

    def _pinned(self, nbytes: int) -> PinnedMemory:
        if self._host is None or self._host.array.size < nbytes:
            self._host = None
            self._host = PinnedMemory(self._gpu, _with_slack(nbytes))
        return self._host


class Download:
    """Outputs on their way to the host."""

    def __init__(self, pinned: dict[str, Arriving], out: Sequence[Any] | None, completion: Completion) -> None:
        self._pinned = pinned
        self._out = out
        self._completion = completion
        self._outputs: Outputs = {}
        self._lock = threading.Lock()

    def collect(self) -> None:
        """Wait, and move the outputs out of the pinned buffers, which the next run needs."""
        with self._lock:
            if not self._pinned:
                return
            for place, (name, (array, buffer)) in enumerate(self._pinned.items()):
                if self._out is not None:
                    self._outputs[name] = self._out[place]
                else:
                    self._outputs[name] = array if buffer is None else _resident_like(array)
            self._completion.settle()
            for name, (array, buffer) in self._pinned.items():
                if buffer is not None:
                    self._outputs[name][...] = array
            self._pinned = {}

    def result(self) -> Outputs:
        self.collect()
        self._completion.wait()
        return self._outputs


def _resident_like(array: np.ndarray) -> np.ndarray:
    """New memory faults in page by page, which can happen while the GPU is still at work."""
    new = np.empty_like(array)
    if new.nbytes > 16 * mmap.PAGESIZE:
        new.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE] = 0
    return new


def _typed(host: PinnedMemory, dtype: np.dtype, shape: Dimensions) -> np.ndarray:
    return np.ndarray(shape, dtype, host.array)


def _with_slack(nbytes: int) -> int:
    """Up to an eighth more, so that a size which creeps upwards seldom costs an allocation."""
    return nbytes + -nbytes % (1 << max(nbytes.bit_length() - 4, 0))
