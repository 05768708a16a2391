"""Outputs that the GPU writes straight into the NumPy arrays that the caller gets."""

from __future__ import annotations

import logging
import mmap
import os
import weakref
from collections.abc import Callable

import numpy as np

from tensorkiln.errors import Error
from tensorkiln.plan.signature import Dimensions
from tensorkiln.runtime.cuda.driver import cu
from tensorkiln.runtime.cuda.gpu import Gpu, Resource

log = logging.getLogger(__name__)

LEAST_BYTES = 64 << 10  # a smaller output is copied in a few microseconds
# For one output of one context. Pinning costs more than a copy, so it pays only for callers who drop their outputs.
MOST_BLOCKS, MOST_BYTES = 8, 128 << 20


class _Block(Resource):
    """Pins pages of our own, not the driver's, so that an array outlives the engine and even the CUDA context."""

    def __init__(self, gpu: Gpu, nbytes: int) -> None:
        self.pages = mmap.mmap(-1, nbytes)  # shared, since copy-on-write would move private ones from under the GPU
        self.address = address = np.frombuffer(self.pages, np.uint8).ctypes.data
        self.array: Callable[[], np.ndarray | None] = lambda: None  # every view of it keeps it alive
        gpu.call(cu.cuMemHostRegister, address, nbytes, 0)
        super().__init__(gpu, lambda _pages: cu.cuMemHostUnregister(address), self.pages, wait=True)


class HostOutputs:
    """The blocks for one output. Each is used again once its array has been dropped."""

    _forks = 0

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._blocks: list[_Block] = []
        self._forks_seen = self._forks
        self._can_pin = True

    def lend(self, shape: Dimensions, dtype: np.dtype, room: int) -> tuple[np.ndarray, int] | None:
        """A pinned array that fits in `room` bytes, and its address. None where the output has to be copied."""
        if room < LEAST_BYTES:
            return None
        if self._forks_seen != self._forks:  # a child process may still read these
            self._forks_seen, self._blocks = self._forks, []
        for block in self._blocks:
            if block.array() is None and len(block.pages) >= room:
                break
        else:
            if not self._grow(room):
                return None
            block = self._blocks[-1]
        array = np.ndarray(shape, dtype, block.pages)
        block.array = weakref.ref(array)
        return array, block.address

    def _grow(self, room: int) -> bool:
        self._blocks = [block for block in self._blocks if block.array() is not None]  # the free ones are too small
        pinned = sum(len(block.pages) for block in self._blocks)
        if not self._can_pin or len(self._blocks) >= MOST_BLOCKS or pinned + room > MOST_BYTES:
            return False
        try:
            self._blocks.append(_Block(self._gpu, room + -room % mmap.PAGESIZE))
        except (Error, OSError) as error:
            log.info("Outputs are copied on the host, since their memory can't be pinned: %s", error)
            self._can_pin = False
        return self._can_pin

    @classmethod
    def note_fork(cls) -> None:
        cls._forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=HostOutputs.note_fork)
