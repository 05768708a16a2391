"""The forms of `shapes=`, checked as far as they can be without the model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.errors import InputError


@dataclass(frozen=True)
class Range:
    """The smallest, the usual and the largest value of a size, or of a whole shape. Kernels are tuned for `opt`."""

    min: int | Sequence[int]
    opt: int | Sequence[int]
    max: int | Sequence[int]


Profile = Mapping[str, int | Range | Sequence[int | Range]]
Shapes = Profile | Sequence[Profile]


class Bounds(NamedTuple):
    low: int
    typical: int
    high: int

    def __str__(self) -> str:
        return str(self.low) if self.low == self.high else f"Range({self.low}, {self.typical}, {self.high})"


# For each name, the bounds of a dimension, or those of each axis of an input.
ProfileBounds = dict[str, Bounds | list[Bounds]]


def read_shapes(shapes: Shapes | None) -> list[ProfileBounds]:
    profiles: list[Any] = list(shapes) if isinstance(shapes, list | tuple) else [{} if shapes is None else shapes]
    if not profiles or not all(isinstance(profile, Mapping) for profile in profiles):
        raise InputError(
            f"Expected shapes as a dict by input or dimension name, or a list of such dicts, but got {shapes!r}."
        )
    return [{name: _read_entry(name, entry) for name, entry in profile.items()} for profile in profiles]


def _read_entry(name: str, entry: Any) -> Bounds | list[Bounds]:
    if isinstance(entry, Range) and all(map(_is_shape, (entry.min, entry.opt, entry.max))):
        corners: list[Any] = [entry.min, entry.opt, entry.max]
        if len(set(map(len, corners))) > 1:
            raise InputError(f"The min, opt and max shapes of '{name}' must have one rank, but got {entry}.")
        entry = [Range(*sizes) for sizes in zip(*corners, strict=True)]
    if _is_shape(entry):
        return [_read_size(f"axis {axis} of '{name}'", size) for axis, size in enumerate(entry)]
    return _read_size(f"'{name}'", entry)


def _is_shape(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)


def _read_size(what: str, size: Any) -> Bounds:
    corners: tuple[Any, ...] = (size.min, size.opt, size.max) if isinstance(size, Range) else (size,) * 3
    if not all(
        isinstance(each, Integral) and not isinstance(each, bool) and 0 <= int(each) < 2**63 for each in corners
    ):
        raise InputError(f"The size of {what} must be a whole number from 0, or a tk.Range of such, but got {size!r}.")
    bounds = Bounds(*map(int, corners))
    if not bounds.low <= bounds.typical <= bounds.high:
        raise InputError(f"The range of {what} needs min <= opt <= max, but got {', '.join(map(str, bounds))}.")
    return bounds
