"""An engine's inputs and outputs, and which program serves given input shapes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.plan.dtypes import numpy_dtype
from tensorkiln.plan.program import Program, TensorSpec
from tensorkiln.plan.schedule import Sizes, at_most, foresee, is_known, without_launches
from tensorkiln.plan.sizes import Shape, evaluate, highest, lowest, symbol_name, typical, variables

Dimensions = tuple[int, ...]


class ShapeRange(NamedTuple):
    min: Dimensions
    opt: Dimensions
    max: Dimensions


@dataclass(frozen=True)
class TensorInfo:
    """An input or output. `shape` has a name for each size that can vary, and `ranges` an entry for each profile."""

    name: str
    dtype: np.dtype
    shape: tuple[int | str, ...]
    ranges: tuple[ShapeRange, ...]


class Binding(NamedTuple):
    """What follows from one set of input shapes."""

    profile: int
    sizes: Sizes  # of the inputs
    decided: bool  # whether these shapes alone decide every launch
    output_shapes: tuple[tuple[int | None, ...], ...]  # None where the data decides
    output_bounds: tuple[Dimensions, ...]


def describe_tensors(profiles: Sequence[tuple[TensorSpec, ...]]) -> tuple[TensorInfo, ...]:
    """One entry for each tensor, given its spec in each profile."""
    return tuple(
        TensorInfo(
            specs[0].name,
            numpy_dtype(specs[0].dtype),
            _common_shape([spec.shape for spec in specs]),
            tuple(_range(spec.shape) for spec in specs),
        )
        for specs in zip(*profiles, strict=True)
    )


class Binder:
    """A run at new shapes waits for `bind`, so all that holds for any shapes is worked out beforehand."""

    def __init__(self, programs: Sequence[Program]) -> None:
        self._profiles = [_Profile(number, program) for number, program in enumerate(programs)]

    def bind(self, shapes: Sequence[Dimensions]) -> Binding:
        """Choose the first program whose ranges hold `shapes`, and check all that can be checked without running it."""
        refusals = []
        for profile in self._profiles:
            sizes: Sizes = {}
            if not (refusal := profile.match(shapes, sizes)):
                return profile.binding(sizes)
            refusals.append(refusal)
        if len(refusals) == 1:
            raise InputError(refusals[0])
        reasons = "".join(f"\n  profile {number}: {refusal}" for number, refusal in enumerate(refusals))
        raise InputError(f"The inputs fit none of the engine's profiles.{reasons}")


class _Profile:
    def __init__(self, number: int, program: Program) -> None:
        self._number = number
        self._inputs = program.inputs
        self._axes = [[(lowest(s), highest(s), symbol_name(s)) for s in spec.shape] for spec in program.inputs]
        self._steps = without_launches(program.steps, {name for axes in self._axes for _, _, name in axes})
        self._outputs = [spec.shape for spec in program.outputs]
        self._output_symbols = {atom.name for shape in self._outputs for size in shape for atom in variables(size)}

    def match(self, shapes: Sequence[Dimensions], sizes: Sizes) -> str | None:
        """Fill `sizes`, or tell why the shapes don't fit."""
        for place, (axes, shape) in enumerate(zip(self._axes, shapes, strict=True)):
            if len(shape) != len(axes):
                return self._out_of_range(place, shape)
            for axis, (low, high, name) in enumerate(axes):
                given = shape[axis]
                if not low <= given <= high:
                    return self._out_of_range(place, shape)
                if name and sizes.setdefault(name, given) != given:
                    there = f"{sizes[name]} on {self._first_axis_of(name)}"
                    here = f"{given} on axis {axis} of {self._inputs[place].name!r}"
                    return f"The size {name!r} must be the same throughout, but is {there} and {here}."
        return None

    def binding(self, sizes: Sizes) -> Binding:
        final = dict(sizes)
        decided = foresee(self._steps, final)
        if final.keys() >= self._output_symbols:
            exact = tuple([tuple([evaluate(size, final) for size in shape]) for shape in self._outputs])
            return Binding(self._number, sizes, decided, exact, exact)
        bounds = tuple(tuple(at_most(size, final) for size in shape) for shape in self._outputs)
        shapes = tuple(tuple(evaluate(s, final) if is_known(s, final) else None for s in x) for x in self._outputs)
        return Binding(self._number, sizes, decided, shapes, bounds)

    def _out_of_range(self, place: int, shape: Dimensions) -> str:
        spec = self._inputs[place]
        least, _, most = _range(spec.shape)
        expected = f"the shape {least}" if least == most else f"a shape from {least} to {most}"
        return f"Input {spec.name!r} must have {expected}, but has {tuple(shape)}."

    def _first_axis_of(self, name: str) -> str:
        return next(
            f"axis {axis} of {spec.name!r}"
            for spec in self._inputs
            for axis, size in enumerate(spec.shape)
            if symbol_name(size) == name
        )


def _range(shape: Shape) -> ShapeRange:
    return ShapeRange(tuple(max(lowest(s), 0) for s in shape), tuple(map(typical, shape)), tuple(map(highest, shape)))


def _common_shape(shapes: Sequence[Shape]) -> tuple[int | str, ...]:
    result: list[int | str] = []
    for sizes in zip(*shapes, strict=False):
        if isinstance(sizes[0], int) and len(set(sizes)) == 1:
            result.append(sizes[0])
        else:
            result.append(next((str(size) for size in sizes if not isinstance(size, int)), "?"))
    return tuple(result)
