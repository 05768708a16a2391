"""Tensor maps as kernel arguments, laid out as Triton's kernels take them."""

from __future__ import annotations

import ctypes
import functools
from ctypes import c_int, c_uint32, c_uint64, c_void_p
from typing import Any

from tensorkiln.plan.program import MapFormat
from tensorkiln.runtime.cuda.driver import call, cu, failure

_MAP_BYTES = 128  # and its alignment
_NO_INTERLEAVE, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0
# Up to CUDA 13.1, drivers set a flag that lets the GPU read past the end of a small matrix. CUTLASS clears it too.
_LAST_FAULTY_DRIVER, _SMALL_BYTES, _FAULTY_FLAG = 13010, 128 << 10, 1 << 21


class MapArgument:
    """Five of a kernel's parameters: the map, its rows and columns as int32, and its two strides as int64."""

    def __init__(self, layout: MapFormat) -> None:
        self._layout = layout
        self._memory = ctypes.create_string_buffer(2 * _MAP_BYTES)
        self._map = (c_uint64 * 16).from_buffer(self._memory, -ctypes.addressof(self._memory) % _MAP_BYTES)
        self._numbers = (c_uint64 * 4)()
        # The driver lists axes from the innermost, and takes no stride for that one.
        self._extents, self._strides = (c_uint64 * 2)(), (c_uint64 * 2)()
        box, steps = (c_uint32 * 2)(*reversed(layout.box)), (c_uint32 * 2)(1, 1)
        options = (_NO_INTERLEAVE, layout.swizzle, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS)
        self._description = (self._extents, self._strides, box, steps, *options)
        self._encoded: tuple[int, ...] = ()
        self.slots = [ctypes.addressof(self._map), *(ctypes.addressof(self._numbers) + 8 * n for n in range(4))]

    def encode(self, address: int, rows: int, columns: int, stride: int) -> None:
        """`stride` is in elements. The GPU's context must be current. No launch uses a matrix without rows."""
        if self._encoded == (address, rows, columns, stride) or rows <= 0:
            return
        self._encoded, layout = (), self._layout
        encoder, version = _driver()
        self._extents[:], self._strides[0] = [columns, rows], stride * layout.itemsize
        if status := encoder(self._map, layout.element, 2, address, *self._description):
            raise failure(encoder, cu.CUresult(status))
        if version <= _LAST_FAULTY_DRIVER and ((rows - 1) * stride + columns - 1) * layout.itemsize + 1 < _SMALL_BYTES:
            self._map[1] &= ~_FAULTY_FLAG
        self._numbers[:] = [rows, columns, stride, 1]
        self._encoded = (address, rows, columns, stride)


@functools.cache
def _driver() -> tuple[Any, int]:
    """cuda.bindings would write the map into an object of its own, which lacks the alignment that the driver asks."""
    encoder = ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled
    encoder.argtypes = (c_void_p, c_int, c_uint32, *[c_void_p] * 5, *[c_int] * 4)
    return encoder, call(cu.cuDriverGetVersion)
