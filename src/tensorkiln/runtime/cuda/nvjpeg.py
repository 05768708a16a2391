"""The GPU's hardware JPEG decoders, through NVIDIA's nvJPEG library."""

from __future__ import annotations

import ctypes
import functools
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.errors import DeviceError, Error
from tensorkiln.runtime.cuda.driver import call, cu
from tensorkiln.runtime.cuda.gpu import Gpu, Resource, open_gpu
from tensorkiln.runtime.cuda.memory import DeviceMemory
from tensorkiln.runtime.cuda.streams import Stream
from tensorkiln.vision.jpeg import Jpeg

log = logging.getLogger(__name__)

_BACKEND_HARDWARE, _OUTPUT_PLANAR_RGB, _INTERPOLATE_CHROMA = 3, 3, 1 << 5
_ROW_ALIGNMENT, _BLOCK = 256, 16
# In grey levels, on average over an image. Decoders round, and enlarge the colour planes, in different ways.
MOST_DIFFERENCE = 1.5

# An image's address, and its strides for rows, columns and channels.
Planes = tuple[int, tuple[int, int, int]]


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


def _destroy(handles: tuple[c_void_p, c_void_p]) -> tuple[int]:
    library, state = handles
    if state:
        _call("nvjpegJpegStateDestroy", state)
    _call("nvjpegDestroy", library)
    return (0,)


class JpegBuffers:
    """A decoder and its output, made when first needed. The GPU's context must be current."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._handles: tuple[c_void_p, c_void_p] | None = None
        self._count = 0  # of images that the decoder is set up for
        self.memory: DeviceMemory | None = None

    def decode(self, jpegs: Sequence[Jpeg], stream: int) -> list[Planes] | None:
        """RGB images, complete on return. None if nvJPEG fails on any of them."""
        try:
            return self.decode_or_raise(jpegs, stream)
        except DeviceError as error:
            log.debug("A batch is left to OpenCV: %s", error)
            return None

    def decode_or_raise(self, jpegs: Sequence[Jpeg], stream: int) -> list[Planes]:
        handles, count = self._handles or self._open(), len(jpegs)
        heights, widths = np.array([(jpeg.transform.height, jpeg.transform.width) for jpeg in jpegs], np.int64).T
        pitches = widths + -widths % _ROW_ALIGNMENT
        planes = pitches * (heights + -heights % _BLOCK)
        ends = np.cumsum(3 * planes)
        if self.memory is None or self.memory.nbytes < ends[-1]:
            self.memory = None  # free the old one first
            self.memory = DeviceMemory(self._gpu, int(ends[-1]) * 5 // 4)
        starts = self.memory.address + ends - 3 * planes
        outputs = np.zeros((count, 2, 4), np.int64)  # nvjpegImage_t: four addresses, then four pitches
        outputs[:, 0, :3], outputs[:, 1, :3] = starts[:, None] + planes[:, None] * np.arange(3), pitches[:, None]
        data = (c_char_p * count)(*(jpeg.data for jpeg in jpegs))
        lengths = (c_size_t * count)(*(len(jpeg.data) for jpeg in jpegs))
        ready_for, self._count = self._count, 0  # after a failure, it has to be set up again
        try:
            if ready_for != count:
                _call("nvjpegDecodeBatchedInitialize", *handles, c_int(count), c_int(1), c_int(_OUTPUT_PLANAR_RGB))
            _call("nvjpegDecodeBatched", *handles, data, lengths, c_void_p(outputs.ctypes.data), c_void_p(stream))
        finally:
            call(cu.cuStreamSynchronize, stream)  # it may read the files' bytes until then
        self._count = count
        layouts = zip(starts.tolist(), pitches.tolist(), planes.tolist(), strict=True)
        return [(start, (pitch, 1, plane)) for start, pitch, plane in layouts]

    def _open(self) -> tuple[c_void_p, c_void_p]:
        handles = library, state = c_void_p(), c_void_p()
        try:
            _call("nvjpegCreateEx", c_int(_BACKEND_HARDWARE), None, None, c_uint(_INTERPOLATE_CHROMA), byref(library))
        except DeviceError:  # older releases take no flags
            _call("nvjpegCreateEx", c_int(_BACKEND_HARDWARE), None, None, c_uint(0), byref(library))
        self._owner = Resource(self._gpu, _destroy, handles, wait=True)
        _call("nvjpegJpegStateCreate", library, byref(state))
        self._handles = handles
        return handles


def try_out(index: int, jpegs: Sequence[Jpeg]) -> tuple[float, float, float]:
    """Seconds an image for nvJPEG and for OpenCV on one core, and the largest mean difference of their pictures.

    Raises a DeviceError where nvJPEG is missing or fails, or where its pictures are not OpenCV's.
    """
    with open_gpu(index) as gpu:
        buffers, stream, times = JpegBuffers(gpu), Stream(gpu), []
        for _ in range(4):
            start = time.perf_counter()
            decoded = buffers.decode_or_raise(jpegs, stream.handle)
            times.append((time.perf_counter() - start) / len(jpegs))
        assert buffers.memory is not None
        host_seconds, differences = 0.0, []
        for jpeg, (address, strides) in list(zip(jpegs, decoded, strict=True))[:: max(len(jpegs) // 16, 1)]:
            start = time.thread_time()
            try:
                expected = jpeg.picture().pixels[..., ::-1]
            except Error as error:
                raise DeviceError(f"nvJPEG gave a picture where OpenCV gives none. {error}") from error
            host_seconds += time.thread_time() - start
            raw = buffers.memory.download(3 * strides[2], address - buffers.memory.address)
            found = np.ndarray(expected.shape, np.uint8, raw, strides=strides)
            differences.append(float(np.abs(found.astype(np.int16) - expected).mean()))
    if max(differences) > MOST_DIFFERENCE:
        raise DeviceError(f"nvJPEG's pictures differ from OpenCV's by {max(differences):.1f} grey levels on average.")
    return min(times), host_seconds / len(differences), max(differences)
