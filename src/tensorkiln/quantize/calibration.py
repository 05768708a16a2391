"""`tk.Calibration`: what a build in 8 bits learns from, and how."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from tensorkiln.errors import InputError

EIGHT_BIT = ("int8", "fp8")
METHODS = ("mse", "entropy", "minmax", "percentile")

Span = tuple[float, float]  # the lowest and the highest value that a tensor keeps


@dataclass(frozen=True)
class Calibration:
    """The data and settings of a build in INT8 or FP8.

    Args:
        data: an image folder, a .npy or .npz file or a folder of them, one batch of inputs, or an iterable of batches.
        method: how a range follows from a tensor's values: "mse", "entropy", "minmax" or "percentile".
        cache: a calibration cache in TensorRT's format. It is written if it is missing, or is ours and out of date.
        ranges: by tensor name, the largest magnitude or (low, high). These are kept as given.
        batch_size: how many samples run at once. It changes memory and speed, and not the result.
        tolerance: the largest relative error of any output on the samples that are held aside. None checks nothing.
        percentile: the share of values that the method "percentile" keeps in range.
        symmetric: keep every zero point at 0, as TensorRT does.
        per_channel: one scale for each output channel of a weight, and not one for all of it.
        weights_only: leave activations as they are, which needs no data.
        device: where the samples run. By default on the CPU.
        single_file: write what TensorRT's format has no room for into the cache, and not into a file beside it.
    """

    data: Any = field(default=None, repr=False)
    method: str = "mse"
    cache: str | os.PathLike[str] | None = None
    ranges: Mapping[str, float | Span] | None = None
    batch_size: int | None = None
    tolerance: float | None = 0.15
    percentile: float = 99.99
    symmetric: bool = False
    per_channel: bool = True
    weights_only: bool = False
    device: str | None = None
    single_file: bool = False

    def __post_init__(self) -> None:
        method = str(self.method).lower().replace("-", "").replace("_", "")
        _expect(method in METHODS, f"method to be one of {', '.join(METHODS)}", self.method)
        object.__setattr__(self, "method", method)
        is_path = isinstance(self.cache, str | os.PathLike) and self.cache != ""
        _expect(self.cache is None or is_path, "cache as a path", self.cache)
        size = self.batch_size
        _expect(size is None or (isinstance(size, Integral) and size > 0), "batch_size as a whole number from 1", size)
        is_positive = _is_number(self.tolerance) and (self.tolerance or 0) > 0
        _expect(self.tolerance is None or is_positive, "tolerance as a number above 0, or None", self.tolerance)
        _expect(_is_number(self.percentile) and 50 < self.percentile <= 100, "percentile in (50, 100]", self.percentile)
        _expect(self.ranges is None or isinstance(self.ranges, Mapping), "ranges as a dict by tensor name", self.ranges)
        object.__setattr__(self, "ranges", self.spans)

    @property
    def spans(self) -> dict[str, Span]:
        return {name: _span(name, given) for name, given in (self.ranges or {}).items()}

    @property
    def cache_path(self) -> Path | None:
        return None if self.cache is None else Path(self.cache).expanduser()


def _span(name: str, given: Any) -> Span:
    ends = (-given, given) if _is_number(given) else given
    is_pair = isinstance(ends, tuple | list) and len(ends) == 2 and all(map(_is_number, ends))
    _expect(is_pair and ends[0] < ends[1], f"range of '{name}' as a magnitude above 0, or (low, high)", given)
    return float(ends[0]), float(ends[1])


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _expect(holds: bool, what: str, given: Any) -> None:
    if not holds:
        raise InputError(f"Expected the calibration's {what}, but got {given!r}.")
