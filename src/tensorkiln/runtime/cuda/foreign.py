"""Reads other libraries' GPU arrays, without importing those libraries."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.plan.signature import Dimensions, TensorInfo
from tensorkiln.runtime.cuda import dlpack
from tensorkiln.runtime.cuda.driver import LEGACY_STREAM, cu
from tensorkiln.runtime.tensors import check_integers, wrong_type

# The address, the shape, the stream on which the array is ready, and what keeps its memory alive. A stream of None
# says that the array is ready on the context's own stream, but that its owner may change it on one that we don't know.
View = tuple[int, Dimensions, int | None, Any]
# Takes the array, what it must be, the GPU's index, the context's own stream, and whether a copy would do.
Reader = Callable[[Any, TensorInfo, int, int, bool], View | None]
# A view, with its type and its strides in bytes, which are None for a dense array.
Strided = tuple[View, np.dtype | str, Dimensions | None]

_INTERFACE_LEGACY_STREAM = 1
# Asking for it fails where the current context has none. cuda-bindings 13.3 gives 0 for every pointer's GPU.
_REACHABLE_ADDRESS = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_POINTER
_IMMUTABLE = ("jax", "jaxlib", "tensorkiln")


class Staged(View):
    """What we have put on the GPU ourselves. Its last entry lists the caller's GPU arrays behind it, if any."""

    __slots__ = ()


def _reader_for(kind: type) -> Reader:
    """The function that gives a `View` of such an array, or None where it is on the host."""
    if issubclass(kind, np.ndarray | np.generic):
        return lambda *_: None
    torch = sys.modules.get("torch")
    if torch is not None and issubclass(kind, torch.Tensor):
        return _torch_reader(torch)
    if kind is Staged:
        return lambda staged, *_: staged
    return partial(_read_dense, strided_reader(kind))


reader_for: Callable[[type], Reader] = lru_cache(maxsize=64)(_reader_for)


def _torch_reader(torch: Any) -> Reader:
    """PyTorch's own attributes cost a tenth of either protocol."""
    current_stream = torch_stream_getter(torch)
    types: dict[np.dtype, Any] = {}

    def read(tensor: Any, info: TensorInfo, gpu: int, own_stream: int, may_copy: bool) -> View | None:
        if not tensor.is_cuda:
            return None
        if tensor.get_device() != gpu:
            raise wrong_gpu(info, tensor.get_device(), gpu)
        wanted = types.get(info.dtype) or types.setdefault(info.dtype, getattr(torch, info.dtype.name, None))
        if tensor.dtype is not wanted:
            given = str(tensor.dtype).removeprefix("torch.")
            if not (may_copy and info.dtype.kind in "iu" and "int" in given):
                raise wrong_type(info, given)
            if tensor.numel() and not np.can_cast(given, info.dtype):
                check_integers(info, given, int(tensor.min()), int(tensor.max()))
            tensor = tensor.to(wanted)
        if not tensor.is_contiguous():
            if not may_copy:
                raise _not_dense(info)
            tensor = tensor.contiguous()
        return tensor.data_ptr(), tuple(tensor.shape), current_stream(gpu), tensor

    return read


def torch_stream_getter(torch: Any) -> Any:
    # The public way makes a Stream object on each call.
    return getattr(torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)


def strided_reader(kind: type) -> Callable[..., Strided | None]:
    # CuPy's interface tells its current stream, which DLPack would not.
    return _read_dlpack if hasattr(kind, "__dlpack_device__") and _library(kind) != "cupy" else _read_interface


def _read_dense(
    read: Callable[..., Strided | None], array: Any, info: TensorInfo, gpu: int, own_stream: int, may_copy: bool
) -> View | None:
    if (strided := read(array, info, gpu, own_stream, not may_copy)) is None:
        return None
    view, dtype, strides = strided
    _check_layout(info, dtype, view[1], strides)
    return view


def _read_dlpack(array: Any, info: TensorInfo, gpu: int, own_stream: int, to_write: bool = False) -> Strided | None:
    kind, index = array.__dlpack_device__()
    if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        return None
    if index != gpu:
        raise wrong_gpu(info, index, gpu)
    immutable = _library(type(array)) in _IMMUTABLE
    if immutable and to_write:
        raise InputError(f"out[{info.name!r}] must be a writable array, but is {type(array).__name__}.")
    try:
        capsule = array.__dlpack__(stream=own_stream)
    except (BufferError, RuntimeError, TypeError) as error:
        raise InputError(f"{info.name!r} can't be shared through DLPack: {error}") from error
    address, shape, strides, dtype = dlpack.read_capsule(capsule)
    return (address, shape, own_stream if immutable else None, capsule), dtype, strides


def _read_interface(array: Any, info: TensorInfo, gpu: int, own_stream: int, to_write: bool = False) -> Strided | None:
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface is None:
        return None
    (address, read_only), shape = interface["data"], tuple(interface["shape"])
    if interface.get("mask") is not None or (read_only and to_write):
        raise InputError(f"{info.name!r} can't be a masked array, nor an output a read-only one.")
    dtype = getattr(array, "dtype", None)  # the type string can't say bfloat16
    dtype = dtype if isinstance(dtype, np.dtype) else np.dtype(interface["typestr"])
    check_reachable(address, shape, info, gpu)
    stream = LEGACY_STREAM if interface.get("stream") == _INTERFACE_LEGACY_STREAM else interface.get("stream")
    return (address or 0, shape, stream, array), dtype, interface.get("strides")


def check_reachable(address: int, shape: Dimensions, info: TensorInfo, gpu: int) -> None:
    if 0 not in shape and cu.cuPointerGetAttribute(_REACHABLE_ADDRESS, address)[0]:
        raise InputError(f"{info.name!r} is in memory that the engine's GPU, number {gpu}, can't reach.")


def _check_layout(info: TensorInfo, dtype: np.dtype | str, shape: Dimensions, strides: Dimensions | None) -> None:
    if dtype != (info.dtype.name if isinstance(dtype, str) else info.dtype):
        raise wrong_type(info, dtype)
    if strides is None or 0 in shape:
        return
    dense = info.dtype.itemsize
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size > 1 and stride != dense:
            raise _not_dense(info)
        dense *= size


def _library(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _not_dense(info: TensorInfo) -> InputError:
    return InputError(f"The GPU array for {info.name!r} must be contiguous, in row-major order, but is strided.")


def wrong_gpu(info: TensorInfo, given: int, expected: int) -> InputError:
    return InputError(f"{info.name!r} is on GPU {given}, but the engine is on GPU {expected}.")
