"""Element types by name."""

from __future__ import annotations

import ml_dtypes
import numpy as np


def numpy_dtype(name: str) -> np.dtype:
    """The type that NumPy or ml_dtypes calls `name`."""
    return np.dtype(getattr(ml_dtypes, name, name))
