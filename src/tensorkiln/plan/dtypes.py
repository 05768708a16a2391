"""Element types by name."""

from __future__ import annotations

import numpy as np


def numpy_dtype(name: str) -> np.dtype:
    """The type that NumPy or ml_dtypes calls `name`."""
    if name in np.sctypeDict:
        return np.dtype(name)
    import ml_dtypes  # takes longer than loading most engines

    return np.dtype(getattr(ml_dtypes, name, name))
