"""Memory on the GPU, and pinned memory on the host."""

from __future__ import annotations

import numpy as np

from tensorkiln.errors import OutOfMemoryError
from tensorkiln.runtime.cuda.driver import LEGACY_STREAM, call, cu
from tensorkiln.runtime.cuda.gpu import Gpu, Resource
from tensorkiln.runtime.host_session import array_at

ALIGNMENT = 16  # what kernels assume of every pointer


class DeviceMemory(Resource):
    """One allocation. Its methods return when their work is done."""

    def __init__(self, gpu: Gpu, nbytes: int) -> None:
        try:
            self.address = int(gpu.call(cu.cuMemAlloc, max(nbytes, ALIGNMENT)))
        except OutOfMemoryError as error:
            raise OutOfMemoryError(f"GPU {gpu.index} has no room for {nbytes:,} more bytes.") from error
        self.nbytes = nbytes
        super().__init__(gpu, cu.cuMemFree, self.address, wait=True)

    def upload(self, array: np.ndarray, offset: int = 0) -> None:
        array = np.ascontiguousarray(array)
        if self._holds(offset, array.nbytes):
            with self.gpu:
                call(cu.cuMemcpyHtoD, self.address + offset, array.ctypes.data, array.nbytes)
                call(cu.cuStreamSynchronize, LEGACY_STREAM)  # a copy from pageable memory returns before it has ended

    def download(self, nbytes: int | None = None, offset: int = 0) -> np.ndarray:
        """The bytes, as uint8. Wait first for any stream that writes them."""
        array = np.empty(self.nbytes - offset if nbytes is None else nbytes, np.uint8)
        if self._holds(offset, array.nbytes):
            self.gpu.call(cu.cuMemcpyDtoH, array.ctypes.data, self.address + offset, array.nbytes)
        return array

    def fill(self, byte: int) -> None:
        if self.nbytes:
            with self.gpu:
                call(cu.cuMemsetD8, self.address, byte, self.nbytes)
                call(cu.cuStreamSynchronize, LEGACY_STREAM)

    def _holds(self, offset: int, nbytes: int) -> bool:
        """Whether there is anything to copy."""
        if offset < 0 or offset + nbytes > self.nbytes:
            raise ValueError(f"{nbytes} bytes at {offset} are outside an allocation of {self.nbytes}")
        return nbytes > 0


class PinnedMemory(Resource):
    """Host memory that the GPU can copy without the host's help, or reach by itself. `array` dies with it."""

    def __init__(self, gpu: Gpu, nbytes: int) -> None:
        try:
            self.address = int(gpu.call(cu.cuMemHostAlloc, max(nbytes, ALIGNMENT), cu.CU_MEMHOSTALLOC_DEVICEMAP))
        except OutOfMemoryError as error:
            raise OutOfMemoryError(f"The host has no room for {nbytes:,} more bytes of pinned memory.") from error
        self.array = array_at(self.address, np.dtype(np.uint8), (nbytes,))
        super().__init__(gpu, cu.cuMemFreeHost, self.address, wait=True)

    def device_address(self) -> int:
        return int(self.gpu.call(cu.cuMemHostGetDevicePointer, self.address, 0))
