"""The GPU's hardware JPEG decoders, through NVIDIA's nvJPEG library."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from contextlib import suppress
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.errors import DeviceError, Error
from tensorkiln.runtime.cuda.driver import call, cu
from tensorkiln.runtime.cuda.gpu import Gpu, Resource
from tensorkiln.runtime.cuda.memory import DeviceMemory
from tensorkiln.runtime.cuda.streams import Stream
from tensorkiln.runtime.jpeg_reader import JpegReader
from tensorkiln.vision.files import decode
from tensorkiln.vision.tables import Placed, table_row
from tensorkiln.vision.transform import Transform

_BACKEND_HARDWARE, _INTERPOLATE_CHROMA = 3, 1 << 5
_OUTPUT_PLANAR_RGB, _OUTPUT_INTERLEAVED_RGB, _FULL_CHROMA = 3, 5, 0
_ROW_ALIGNMENT, _BLOCK = 256, 16
# In grey levels, on average over an image. Decoders round, and enlarge the colour planes, in different ways.
MOST_DIFFERENCE = 1.5


class Jpeg(NamedTuple):
    """A file in the memory of a decoder's reader."""

    start: int
    nbytes: int
    transform: Transform


@functools.cache
def _library() -> Any:
    with suppress(ImportError, OSError, RuntimeError):
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return ctypes.CDLL(load_nvidia_dynamic_lib("nvjpeg").abs_path)
    if (spec := find_spec("torchvision")) and spec.origin:  # its wheel carries a copy
        for path in Path(spec.origin).parent.parent.glob("torchvision.libs/libnvjpeg*.so*"):
            with suppress(OSError):
                return ctypes.CDLL(str(path))
    raise DeviceError("nvJPEG is not installed. It is in the CUDA toolkit, in nvidia-nvjpeg and in torchvision.")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise DeviceError(f"{name} failed with status {status}.")


def _destroy_handle(pointer: c_void_p) -> tuple[int]:
    _call("nvjpegDestroy", pointer)
    return (0,)


def _destroy_state(state_and_handle: tuple[c_void_p, Handle]) -> tuple[int]:
    """The handle comes along so that it outlives the state."""
    _call("nvjpegJpegStateDestroy", state_and_handle[0])
    return (0,)


class Handle(Resource):
    """nvJPEG on one GPU. Threads may share it."""

    def __init__(self, gpu: Gpu) -> None:
        self.pointer = c_void_p()
        create = functools.partial(_call, "nvjpegCreateEx", c_int(_BACKEND_HARDWARE), None, None)
        with gpu:
            try:
                create(c_uint(_INTERPOLATE_CHROMA), byref(self.pointer))
            except DeviceError:  # older releases take no flags
                create(c_uint(0), byref(self.pointer))
        super().__init__(gpu, _destroy_handle, self.pointer, wait=True)


class JpegDecoder:
    """nvJPEG's state with a stream and room for a batch. Several work side by side, each on one thread at a time."""

    def __init__(self, handle: Handle, reader: JpegReader) -> None:
        self.reader = reader
        self._gpu = gpu = handle.gpu
        self._stream = Stream(gpu)
        self._count = 0  # of images that the decoder is set up for
        self._memory: DeviceMemory | None = None
        with gpu:
            self._handles = self._open(handle)

    def decode(self, jpegs: Sequence[Jpeg]) -> list[Placed]:
        """The pictures are complete on return, and last until the next call."""
        handles, count, stream = self._handles, len(jpegs), self._stream.handle
        heights, widths = np.array([(jpeg.transform.height, jpeg.transform.width) for jpeg in jpegs], np.int64).T
        pitches = widths + -widths % _ROW_ALIGNMENT
        planes = pitches * (heights + -heights % _BLOCK)
        ends = np.cumsum(3 * planes)
        if self._memory is None or self._memory.nbytes < ends[-1]:
            self._memory = None  # free the old one first
            self._memory = DeviceMemory(self._gpu, int(ends[-1]) * 5 // 4)
        starts = self._memory.address + ends - 3 * planes
        outputs = np.zeros((count, 2, 4), np.int64)  # nvjpegImage_t: four addresses, then four pitches
        outputs[:, 0, :3], outputs[:, 1, :3] = starts[:, None] + planes[:, None] * np.arange(3), pitches[:, None]
        data = (c_void_p * count)(*[self.reader.address + jpeg.start for jpeg in jpegs])
        lengths = (c_size_t * count)(*[jpeg.nbytes for jpeg in jpegs])
        ready_for, self._count = self._count, 0  # after a failure, it has to be set up again
        with self._gpu:
            try:
                if ready_for != count:
                    _call("nvjpegDecodeBatchedInitialize", *handles, c_int(count), c_int(1), c_int(_OUTPUT_PLANAR_RGB))
                _call("nvjpegDecodeBatched", *handles, data, lengths, c_void_p(outputs.ctypes.data), c_void_p(stream))
            finally:
                call(cu.cuStreamSynchronize, stream)  # it may read the files' bytes until then
        self._count = count
        return [
            Placed(table_row(start, (pitch, 1, plane), "rgb", jpeg.transform), jpeg.transform)
            for jpeg, start, pitch, plane in zip(jpegs, starts.tolist(), pitches.tolist(), planes.tolist(), strict=True)
        ]

    def check(self, jpegs: Sequence[Jpeg], samples: int) -> float:
        """The largest mean difference from OpenCV among a few of these. Too large a one is a DeviceError."""
        pairs, worst = list(zip(jpegs, self.decode(jpegs), strict=True)), 0.0
        assert self._memory is not None
        for jpeg, placed in pairs[:: max(len(jpegs) // samples, 1)]:
            address, *strides = placed.row[:4]
            try:
                expected = decode(self.reader.pages[jpeg.start : jpeg.start + jpeg.nbytes])[..., ::-1]
            except Error as error:
                raise DeviceError(f"nvJPEG gave a picture where OpenCV gives none. {error}") from error
            raw = self._memory.download(3 * strides[2], address - self._memory.address)
            found = np.ndarray(expected.shape, np.uint8, raw, strides=strides)
            worst = max(worst, float(np.abs(found.astype(np.int16) - expected).mean()))
        if worst > MOST_DIFFERENCE:
            raise DeviceError(f"nvJPEG's pictures differ from OpenCV's by {worst:.1f} grey levels on average.")
        return worst

    def _open(self, handle: Handle) -> tuple[c_void_p, c_void_p]:
        handles = library, state = handle.pointer, c_void_p()
        _call("nvjpegJpegStateCreate", library, byref(state))
        self._owner = Resource(self._gpu, _destroy_state, (state, handle), wait=True)
        # This gives the state a pool of memory, in place of allocations for each batch. It is only a hint.
        with suppress(DeviceError, AttributeError):
            one_pixel = map(c_int, (1, 1, 1, _FULL_CHROMA, _OUTPUT_INTERLEAVED_RGB))
            _call("nvjpegDecodeBatchedPreAllocate", *handles, *one_pixel)
        return handles
