"""Where the images of a batch of `Engine.map` wait on the GPU, so that a run has only to describe them."""

from __future__ import annotations

import threading

import numpy as np

from tensorkiln.plan.images import ImagePort
from tensorkiln.runtime.cuda.driver import call, cu
from tensorkiln.runtime.cuda.gpu import Gpu
from tensorkiln.runtime.cuda.memory import DeviceMemory, PinnedMemory
from tensorkiln.runtime.cuda.streams import Stream
from tensorkiln.vision.pictures import Picture
from tensorkiln.vision.tables import Parcel, Placed

_CHUNKS_A_BATCH = 4


class _Chunk:
    def __init__(self, gpu: Gpu, nbytes: int) -> None:
        self.host, self.device = PinnedMemory(gpu, nbytes), DeviceMemory(gpu, nbytes)
        self.used = 0


class Lane:
    """Threads pin each picture while it is still in their core's cache, and can then decode into its memory again."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._stream = Stream(gpu)
        self._chunks: list[_Chunk] = []
        self._lock = threading.Lock()

    def place(self, picture: Picture, port: ImagePort, batch_size: int) -> Placed:
        """Safe from any thread. The picture is on the GPU after `upload`, until the next one."""
        parcel = Parcel(picture, port)
        with self._lock:
            for chunk in self._chunks:
                if chunk.used + parcel.nbytes <= chunk.device.nbytes:
                    break
            else:
                room = parcel.nbytes * -(-batch_size // _CHUNKS_A_BATCH)
                chunk = _Chunk(self._gpu, 1 << room.bit_length())
                self._chunks = [other for other in self._chunks if other.used] + [chunk]  # the rest are too small
            start = chunk.used
            chunk.used += parcel.nbytes
        parcel.copy(np.ndarray(parcel.shape, np.uint8, chunk.host.array, start), 0)
        return Placed(parcel.row(chunk.device.address + start), picture.transform)

    def upload(self) -> None:
        """Returns when all that was placed has arrived."""
        if filled := [chunk for chunk in self._chunks if chunk.used]:
            with self._gpu:
                for chunk in filled:
                    nbytes, chunk.used = chunk.used, 0
                    call(cu.cuMemcpyHtoDAsync, chunk.device.address, chunk.host.address, nbytes, self._stream.handle)
                call(cu.cuStreamSynchronize, self._stream.handle)
