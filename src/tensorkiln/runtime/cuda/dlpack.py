"""DLPack capsules, read and made."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

CPU, CUDA, CUDA_MANAGED = 1, 2, 13

# By DLPack's type code. The first five take the number of bits after them.
_TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_WHOLE_NAMES = {6: "bool", 10: "float8_e4m3fn", 11: "float8_e4m3fnuz", 12: "float8_e5m2", 13: "float8_e5m2fnuz"}
_CODES = {name: code for code, name in (_TYPE_NAMES | _WHOLE_NAMES).items()}

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class Contents(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in bytes; None where dense
    dtype: str


def read_capsule(capsule: Any) -> Contents:
    """The capsule is left unconsumed, so the memory lives as long as it does."""
    tensor = _tensor_in(capsule)
    strides = tuple(step * tensor.bits // 8 for step in tensor.strides[: tensor.ndim]) if tensor.strides else None
    dtype = _WHOLE_NAMES.get(tensor.code) or f"{_TYPE_NAMES.get(tensor.code, 'unknown')}{tensor.bits}"
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    return Contents((tensor.data or 0) + tensor.byte_offset, shape, strides, dtype)


def make_capsule(address: int, shape: tuple[int, ...], dtype: np.dtype, device: int, owner: object) -> Any:
    """A capsule of dense GPU memory, which keeps `owner` alive."""
    # NumPy makes the capsule, and never touches the memory. Its deleter is C, which unlike a Python callback is safe
    # during an exception and at exit.
    interface = {"version": 3, "data": (address, False), "shape": shape, "typestr": f"<u{dtype.itemsize}"}
    capsule = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).__dlpack__()
    tensor = _tensor_in(capsule)
    tensor.device_type, tensor.device_id = CUDA, device
    tensor.code = _CODES[dtype.name if dtype.name in _CODES else dtype.name.rstrip("0123456789")]
    return capsule


def _tensor_in(capsule: Any) -> _Tensor:
    return _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
