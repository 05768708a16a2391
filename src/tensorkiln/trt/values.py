"""Element types, shapes, weights and serialized bytes."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

import tensorkiln as tk
from tensorkiln.trt.base import Scoped
from tensorkiln.trt.enums import Choice, choose


class DataType(Choice):
    FLOAT = 0
    HALF = 1
    INT8 = 2
    INT32 = 3
    BOOL = 4
    UINT8 = 5
    FP8 = 6
    BF16 = 7
    INT64 = 8

    @property
    def itemsize(self) -> int:
        return np.dtype(nptype(self)).itemsize


_NUMPY_NAMES = {
    DataType.FLOAT: "float32",
    DataType.HALF: "float16",
    DataType.INT8: "int8",
    DataType.INT32: "int32",
    DataType.BOOL: "bool",
    DataType.UINT8: "uint8",
    DataType.FP8: "float8_e4m3fn",
    DataType.BF16: "bfloat16",
    DataType.INT64: "int64",
}
_BY_NUMPY_NAME = {name: dtype for dtype, name in _NUMPY_NAMES.items()}
FLOATS = (DataType.FLOAT, DataType.HALF, DataType.BF16)


def nptype(trt_type: DataType) -> Any:
    name = _NUMPY_NAMES[choose(DataType, trt_type)]
    if trt_type in (DataType.BF16, DataType.FP8):
        import ml_dtypes

        return getattr(ml_dtypes, name)
    return np.dtype(name).type


def data_type(dtype: np.dtype | None, owner: str) -> DataType:
    if dtype is None or dtype.name not in _BY_NUMPY_NAME:
        raise tk.ModelError(f"The type of '{owner}' is {dtype or 'unknown'}, for which there is no trt.DataType.")
    return _BY_NUMPY_NAME[dtype.name]


def volume(iterable: Iterable[int]) -> int:
    return math.prod(iterable)


class Dims(list[int]):
    """A shape, with -1 for an open size. It equals a tuple or a list of the same sizes."""

    MAX_DIMS = 8

    def __init__(self, *sizes: Any) -> None:
        try:
            super().__init__(map(operator.index, sizes[0] if len(sizes) == 1 else sizes))
        except TypeError:
            raise tk.InputError(f"Expected a shape of whole numbers, but got {', '.join(map(repr, sizes))}.") from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    def __repr__(self) -> str:
        return repr(tuple(self))


class DimsHW(Dims):
    h = property(lambda self: self[0], lambda self, size: self.__setitem__(0, size))
    w = property(lambda self: self[1], lambda self, size: self.__setitem__(1, size))


Dims2 = Dims3 = Dims4 = Permutation = Dims


def open_as_minus_one(shape: Iterable[object]) -> Dims:
    return Dims([size if isinstance(size, int) and size >= 0 else -1 for size in shape])


class Weights:
    """`Weights(array)`, `Weights(type, ptr, count)`, or none at all. An array is read when the engine is built."""

    def __init__(self, a: Any = None, ptr: int = 0, count: int = 0, *, type: DataType = DataType.FLOAT) -> None:
        if a is None or isinstance(a, DataType):
            a = tk.read_memory(ptr, (count,), nptype(a or type), "cpu")
        self._array = np.asarray(a.numpy() if isinstance(a, Weights) else a)
        self.dtype = data_type(self._array.dtype, "the weights")
        self.size, self.nbytes = self._array.size, self._array.nbytes

    def numpy(self) -> np.ndarray:
        return self._array

    def __len__(self) -> int:
        return self.size


class IHostMemory(Scoped, bytes):
    dtype = DataType.INT8
    nbytes = property(len)
