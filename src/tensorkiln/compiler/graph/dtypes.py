"""Element types, and the types that arithmetic on them uses."""

from __future__ import annotations

import ml_dtypes
import numpy as np

BOOL = np.dtype(np.bool_)
INT8, UINT8, INT32, INT64 = (np.dtype(name) for name in ("int8", "uint8", "int32", "int64"))
FLOAT16, FLOAT32, FLOAT64 = (np.dtype(name) for name in ("float16", "float32", "float64"))
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT8 = np.dtype(ml_dtypes.float8_e4m3fn)
HALVES = (FLOAT16, BFLOAT16)

# Triton's name for each type that kernels can load and store: in source, and in a signature.
TRITON_NAMES = {
    BOOL: ("int1", "u8"),
    BFLOAT16: ("bfloat16", "bf16"),
    FLOAT8: ("float8e4nv", "fp8e4nv"),
    **{np.dtype(f"float{bits}"): (f"float{bits}", f"fp{bits}") for bits in (16, 32, 64)},
    **{np.dtype(f"int{bits}"): (f"int{bits}", f"i{bits}") for bits in (8, 16, 32, 64)},
    **{np.dtype(f"uint{bits}"): (f"uint{bits}", f"u{bits}") for bits in (8, 16, 32, 64)},
}


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype in (BFLOAT16, FLOAT8)


def computed_as(dtype: np.dtype) -> np.dtype:
    """Pointwise maths on narrower floats is FP32, in kernels and on the host alike."""
    return FLOAT32 if is_float(dtype) and dtype != FLOAT64 else dtype


def limits(dtype: np.dtype) -> tuple[float, float]:
    """The least and the greatest value, infinities included."""
    if is_float(dtype):
        return -np.inf, np.inf
    return (False, True) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
