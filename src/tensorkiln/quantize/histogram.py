"""The distribution of a tensor's values, gathered in one pass."""

from __future__ import annotations

import math

import numpy as np

_HALF_BITS = 12
_HALF = 2**_HALF_BITS
_LOWEST_EXPONENT = -100
_CHUNK = 2**16  # small enough to stay in the processor's cache between steps


class Histogram:
    """Equal bins over ±2**exponent. Widening merges whole bins, so the order of the values changes no count."""

    def __init__(self, has_bins: bool = True) -> None:
        self.low = self.high = 0.0
        self.zeros = 0  # these lose nothing in any range, and are in no bin
        self.counts = np.zeros(2 * _HALF)
        self._exponent = _LOWEST_EXPONENT
        self._has_bins = has_bins

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    @property
    def edges(self) -> np.ndarray:
        return np.clip(np.arange(-_HALF, _HALF + 1) * 2.0 ** (self._exponent - _HALF_BITS), self.low, self.high)

    @property
    def centres(self) -> np.ndarray:
        edges = self.edges
        return (edges[:-1] + edges[1:]) / 2

    def add(self, values: np.ndarray) -> bool:
        """False if they are not all finite."""
        values = values.reshape(-1)
        low, high = float(values.min(initial=0)), float(values.max(initial=0))
        if not math.isfinite(high - low):
            return False
        self.low, self.high = min(self.low, low), max(self.high, high)
        if self._has_bins:
            self._widen()
            for start in range(0, values.size, _CHUNK):
                self._count(values[start : start + _CHUNK])
        return True

    def magnitudes(self, bins: int) -> np.ndarray:
        """Counts of absolute values, in equal bins from 0 to the largest."""
        below = np.concatenate([[0], np.cumsum(self.counts)])
        limits, edges = np.linspace(0, self.magnitude, bins + 1), self.edges
        inside = slice(
            max(int(np.searchsorted(edges, self.low, "right")) - 1, 0), int(np.searchsorted(edges, self.high)) + 1
        )
        edges, below = edges[inside], below[inside]
        below[0], below[-1] = 0, self.counts.sum()
        return np.diff(np.interp(limits, edges, below) - np.interp(-limits, edges, below)).clip(0)

    def _widen(self) -> None:
        exponent = math.frexp(self.magnitude)[1]
        if self.magnitude and exponent > self._exponent:
            merged = np.arange(-_HALF, _HALF) >> min(exponent - self._exponent, _HALF_BITS)
            self.counts = np.bincount(merged + _HALF, self.counts, 2 * _HALF)
            self._exponent = exponent

    def _count(self, values: np.ndarray) -> None:
        places = values * np.float32(2.0 ** (_HALF_BITS - self._exponent))
        np.floor(places, out=places)
        places += _HALF
        zeros = np.count_nonzero(values == 0)
        self.counts += np.bincount(places.astype(np.intp), minlength=2 * _HALF)
        self.counts[_HALF] -= zeros
        self.zeros += int(zeros)
