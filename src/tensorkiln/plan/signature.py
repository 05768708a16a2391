"""An engine's inputs and outputs, and which program serves given input shapes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.plan.dtypes import numpy_dtype
from tensorkiln.plan.program import Program, TensorSpec
from tensorkiln.plan.schedule import Sizes, at_most, foresee, is_known
from tensorkiln.plan.sizes import Shape, as_atom, evaluate, highest, lowest, typical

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


@dataclass(frozen=True)
class Binding:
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


def bind(programs: Sequence[Program], shapes: Sequence[Dimensions]) -> Binding:
    """Choose the first program whose ranges hold `shapes`, and check all that can be checked without running it."""
    refusals = []
    for profile, program in enumerate(programs):
        sizes: Sizes = {}
        if refusal := _match(program.inputs, shapes, sizes):
            refusals.append(refusal)
            continue
        final = dict(sizes)
        decided = foresee(program.steps, final)
        outputs = [spec.shape for spec in program.outputs]
        return Binding(
            profile,
            sizes,
            decided,
            tuple(tuple(evaluate(s, final) if is_known(s, final) else None for s in shape) for shape in outputs),
            tuple(tuple(at_most(size, final) for size in shape) for shape in outputs),
        )
    if len(refusals) == 1:
        raise InputError(refusals[0])
    reasons = "".join(f"\n  profile {profile}: {refusal}" for profile, refusal in enumerate(refusals))
    raise InputError(f"The inputs fit none of the engine's profiles.{reasons}")


def _match(specs: Sequence[TensorSpec], shapes: Sequence[Dimensions], sizes: Sizes) -> str | None:
    """Fill `sizes`, or tell why the shapes don't fit."""
    first_seen: dict[str, tuple[int, str]] = {}
    for spec, shape in zip(specs, shapes, strict=True):
        fits = len(shape) == len(spec.shape) and all(
            lowest(size) <= given <= highest(size) for size, given in zip(spec.shape, shape, strict=True)
        )
        if not fits:
            least, _, most = _range(spec.shape)
            expected = f"the shape {least}" if least == most else f"a shape from {least} to {most}"
            return f"Input {spec.name!r} must have {expected}, but has {tuple(shape)}."
        for axis, (size, given) in enumerate(zip(spec.shape, shape, strict=True)):
            if atom := as_atom(size):
                first_axis, first_name = first_seen.setdefault(atom.name, (axis, spec.name))
                if sizes.setdefault(atom.name, given) != given:
                    there = f"{sizes[atom.name]} on axis {first_axis} of {first_name!r}"
                    here = f"{given} on axis {axis} of {spec.name!r}"
                    return f"The size {atom.name!r} must be the same throughout, but is {there} and {here}."
    return None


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
