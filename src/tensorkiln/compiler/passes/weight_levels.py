"""Finds the 8-bit levels in dequantized weights. That works whatever transposes and scales were folded into them."""

from __future__ import annotations

import numpy as np

from tensorkiln.compiler.graph import dtypes

_LARGEST_FLOAT8 = 448
_GLANCE = 32  # weights that rule out most wrong scales
_TOLERANCE = 2e-6  # relative: a few roundings in FP32


def recover_levels(weights: np.ndarray, axis: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray] | None:
    """Levels of `dtype`, and a scale for each place on `axis`, whose product is `weights`."""
    moved = np.moveaxis(weights, axis, 0)
    rows = moved.reshape(len(moved), -1).astype(np.float32, copy=False)
    peaks = np.abs(rows).max(1)
    if not np.isfinite(peaks).all():
        return None
    # An unused channel gets a scale like the others', so that its bias stays in range.
    peaks[peaks == 0] = peaks.max() or 1
    if dtype == dtypes.FLOAT8:
        guesses = [peaks / _LARGEST_FLOAT8, np.full_like(peaks, peaks.max() / _LARGEST_FLOAT8)]
    else:
        guesses = [peaks / np.float32(top) for top in (127, 128, *range(126, 0, -1))]
    found, scales, pending = np.zeros(rows.shape, dtype), np.zeros_like(peaks), np.arange(len(rows))
    for guess in guesses:
        likely = pending[_fit(rows[pending, :_GLANCE], guess[pending], dtype)[1]]
        levels, fits = _fit(rows[likely], guess[likely], dtype)
        found[likely[fits]], scales[likely[fits]] = levels[fits], guess[likely[fits]]
        pending = np.setdiff1d(pending, likely[fits])
        if not len(pending):
            return np.moveaxis(found.reshape(moved.shape), 0, axis), scales
    return None


def _fit(rows: np.ndarray, scales: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    steps = rows / scales[:, None]
    levels = (steps if dtype == dtypes.FLOAT8 else np.clip(np.rint(steps), -128, 127)).astype(dtype)
    return levels, (np.abs(levels.astype(np.float32) - steps) <= _TOLERANCE * np.abs(steps)).all(1)
