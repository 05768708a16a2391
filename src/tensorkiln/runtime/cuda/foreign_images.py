"""Reads other libraries' GPU arrays as images. Any strides will do, so nothing is ever copied."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.plan.signature import Dimensions, TensorInfo
from tensorkiln.runtime.cuda import foreign
from tensorkiln.runtime.cuda.foreign import Strided

# Takes the array, the input that it is for, the GPU's index and the context's own stream. Gives None on the host.
ImageReader = Callable[[Any, TensorInfo, int, int], Strided | None]


def _reader_for(kind: type) -> ImageReader:
    torch = sys.modules.get("torch")
    if torch is not None and issubclass(kind, torch.Tensor):
        return _torch_reader(torch)
    if hasattr(kind, "cudaPtr"):
        return _read_gpu_mat
    if issubclass(kind, np.ndarray | tuple):
        return lambda *_: None
    return foreign.strided_reader(kind)


image_reader_for: Callable[[type], ImageReader] = lru_cache(maxsize=64)(_reader_for)


def _torch_reader(torch: Any) -> ImageReader:
    current_stream = foreign.torch_stream_getter(torch)

    def read(tensor: Any, info: TensorInfo, gpu: int, own_stream: int) -> Strided | None:
        if not tensor.is_cuda:
            return None
        if tensor.get_device() != gpu:
            raise foreign.wrong_gpu(info, tensor.get_device(), gpu)
        dtype = "uint8" if tensor.dtype is torch.uint8 else str(tensor.dtype)
        return (tensor.data_ptr(), tensor.shape, current_stream(gpu), tensor), dtype, tensor.stride()

    return read


def _read_gpu_mat(matrix: Any, info: TensorInfo, gpu: int, own_stream: int) -> Strided:
    """OpenCV's calls without a stream return when their work is done."""
    if matrix.depth():
        raise InputError(f"Images must be uint8, but this GpuMat has OpenCV's depth {matrix.depth()}.")
    (width, height), channels = matrix.size(), matrix.channels()
    foreign.check_reachable(matrix.cudaPtr(), (height, width), info, gpu)
    return (matrix.cudaPtr(), (height, width, channels), None, matrix), "uint8", (matrix.step, channels, 1)


def image_strides(shape: Dimensions, strides: Dimensions | None) -> Dimensions:
    """For the batch, rows, columns and channels."""
    if strides is None:
        height, width, channels = (*shape, 1)[:3] if len(shape) < 4 else shape[1:]
        return height * width * channels, width * channels, channels, 1
    return strides if len(shape) == 4 else (0, *strides, 0)[:4]
