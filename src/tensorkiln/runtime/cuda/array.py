"""An output that stays on the GPU."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorkiln.runtime.cuda import dlpack
from tensorkiln.runtime.cuda.driver import LEGACY_STREAM, PER_THREAD_STREAM
from tensorkiln.runtime.cuda.output_pool import Block, OutputPool
from tensorkiln.runtime.cuda.timeline import Completion

_DLPACK_LEGACY_STREAM = 1
_DLPACK_NO_STREAM = -1


class DeviceArray:
    """A dense array on the GPU. Hand it to `torch.from_dlpack`, `cupy.from_dlpack` or another engine, or call `numpy`.

    The run that writes it may still be going on. Each way of reading it waits as needed, and raises that run's error.
    """

    __slots__ = ("__weakref__", "_block", "_completion", "_pool", "_shared", "dtype", "shape")

    def __init__(
        self, pool: OutputPool, block: Block, shape: tuple[int, ...], dtype: np.dtype, completion: Completion
    ) -> None:
        self.shape = shape
        self.dtype = dtype
        self._pool = pool
        self._block = block
        self._completion = completion
        self._shared = False  # whether a stream other than the block's may read it

    def __del__(self) -> None:
        self._pool.give_back(self._block, self._shared)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def device(self) -> str:
        return f"cuda:{self._pool.gpu.index}"

    def numpy(self) -> np.ndarray:
        """A copy on the host."""
        self._completion.wait()
        return self._block.memory.download(self.nbytes).view(self.dtype).reshape(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("A DeviceArray can't become a NumPy array without a copy.")
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> Any:
        raise TypeError("A DeviceArray can't be copied or pickled. Call .numpy() first.")

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        # Consumers don't name their stream here, and some ignore ours.
        self._completion.wait()
        self._shared = True
        data = (self._block.address if self.nbytes else 0, False)
        return {"version": 3, "data": data, "shape": self.shape, "typestr": self.dtype.str, "strides": None}

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._pool.gpu.index

    def __dlpack__(
        self, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("A DeviceArray is shared only in place. Call .numpy() for a copy on the host.")
        completion = self._completion
        if completion.word is not None or completion.fault:
            completion.wait()
        stream = LEGACY_STREAM if stream is None or stream == _DLPACK_LEGACY_STREAM else stream
        if stream != self._block.stream or stream == PER_THREAD_STREAM:
            self._shared = True
            if stream != _DLPACK_NO_STREAM:
                with self._pool.gpu:
                    completion.event.hold_back(stream)
        return dlpack.make_capsule(self._block.address, self.shape, self.dtype, self._pool.gpu.index, self)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"
