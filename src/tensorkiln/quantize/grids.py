"""The 8-bit values that stand for a range of real ones."""

from __future__ import annotations

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tensorkiln.quantize.calibration import Span

_TYPES = {"int8": np.int8, "fp8": ml_dtypes.float8_e4m3fn}
_LARGEST = {"int8": 127, "fp8": 448}
# The product of two scales must stay a normal float32.
_SMALLEST_SCALE = 2.0**-60


@dataclass(frozen=True)
class Grid:
    """real = (level - zero_point) * scale, with one scale or one for each place on `axis`."""

    scale: np.ndarray
    zero_point: np.ndarray
    axis: int | None = None

    def quantize(self, values: np.ndarray) -> np.ndarray:
        """For a zero point of 0, and values within the range."""
        steps = values / self._scale_against(values)
        return (np.rint(steps) if self.zero_point.dtype.kind == "i" else steps).astype(self.zero_point.dtype)

    def rounded(self, values: np.ndarray) -> np.ndarray:
        return self.quantize(values).astype(np.float32) * self._scale_against(values)

    def _scale_against(self, values: np.ndarray) -> np.ndarray:
        return self.scale.reshape([-1 if axis == self.axis else 1 for axis in range(values.ndim)])


def activation_grid(span: Span, precision: str, is_symmetric: bool, is_unsigned: bool) -> Grid:
    low, high = min(span[0], 0), max(span[1], 0)
    if precision == "fp8":
        return Grid(_scale(max(-low, high) / _LARGEST[precision]), np.zeros((), _TYPES[precision]))
    if is_symmetric or low == -high:
        scale, zero_point = _scale(max(-low, high) / _LARGEST[precision]), 0
    else:
        scale = _scale((high - low) / 255)
        zero_point = round(-low / float(scale)) - 128
    return Grid(scale, np.array(zero_point + 128, np.uint8) if is_unsigned else np.array(zero_point, np.int8))


def weight_grid(weights: np.ndarray, axis: int | None, precision: str, least_scale: np.ndarray | float = 0.0) -> Grid:
    largest = np.abs(weights).max(tuple(other for other in range(weights.ndim) if other != axis))
    least = np.max(least_scale) if axis is None else least_scale
    scale = _scale(np.maximum(largest / _LARGEST[precision], least))
    return Grid(scale, np.zeros(scale.shape, _TYPES[precision]), axis)


def _scale(step: np.ndarray | float) -> np.ndarray:
    """What is all zero gets a step that is harmless beside others."""
    return np.where(step, np.maximum(step, _SMALLEST_SCALE), 1 / 127).astype(np.float32)
