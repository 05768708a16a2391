"""NumPy stand-ins for libdevice and for `hardware`, for Triton's interpreter."""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from tensorkiln.compiler.graph import dtypes
from tensorkiln.compiler.graph.functions import FUNCTIONS

_NUMPY_TYPES = {getattr(tl, name): dtype for dtype, (name, _) in dtypes.TRITON_NAMES.items()}
_RENAMED = {"rint": "round", "fmod": "rem"}
_TF32_BITS = np.uint32(0xFFFFE000)


def _array(x: tl.tensor) -> np.ndarray:
    return x.handle.data.view(_NUMPY_TYPES[x.dtype])  # the interpreter keeps bf16 and FP8 as bits


def _tensor(array: np.ndarray, dtype: tl.dtype, like: tl.tensor) -> tl.tensor:
    wanted = _NUMPY_TYPES[dtype]
    data = np.asarray(array).astype(wanted)
    if wanted in (dtypes.BFLOAT16, dtypes.FLOAT8):
        data = data.view(f"uint{wanted.itemsize * 8}")
    return tl.tensor(
        TensorHandle(data, dtype), tl.block_type(dtype, like.type.shape) if like.type.is_block() else dtype
    )


def __getattr__(name: str) -> Callable[..., tl.tensor]:
    """A libdevice function, by its definition for constants."""
    if _RENAMED.get(name, name) not in FUNCTIONS:
        raise AttributeError(name)
    function = FUNCTIONS[_RENAMED.get(name, name)].numpy
    return lambda *operands: _tensor(function(*map(_array, operands)), operands[0].dtype, operands[0])


def wait_for_tile_stores() -> None:
    pass


def wait_for_producers() -> None:
    pass


def start_dependents() -> None:
    pass


def prefetch(start: tl.tensor, nbytes: tl.tensor, share: tl.tensor) -> None:
    pass


def convert_float(x: tl.tensor, dtype: Any) -> tl.tensor:
    dtype = getattr(dtype, "value", dtype)
    values = _array(x).astype(dtypes.computed_as(_NUMPY_TYPES[x.dtype]), copy=False)
    if _NUMPY_TYPES[dtype] == dtypes.FLOAT8:
        values = np.clip(values, -448, 448)  # the GPU's conversion saturates
    return _tensor(values, dtype, x)


def fast_exp2(x: tl.tensor) -> tl.tensor:
    return _tensor(np.exp2(_array(x)), x.dtype, x)


def fast_tanh(x: tl.tensor) -> tl.tensor:
    return _tensor(np.tanh(_array(x)), x.dtype, x)


def nearest_int8(x: tl.tensor) -> tl.tensor:
    return _tensor(np.clip(np.rint(np.nan_to_num(_array(x))), -128, 127), tl.int8, x)


def larger_int8(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y)


def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, precision: Any) -> tl.tensor:
    left, right = (_array(x).astype(np.float32 if x.dtype.is_floating() else np.float64) for x in (a, b))
    if a.dtype == tl.float32 and precision == "tf32":
        left, right = ((x.view(np.uint32) & _TF32_BITS).view(np.float32) for x in (left, right))
    return _tensor(_array(total) + left @ right, total.dtype, total)
