"""Give every open size of a model's inputs a range."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from tensorkiln.build.shapes import Bounds, ProfileBounds
from tensorkiln.errors import InputError, ModelError
from tensorkiln.network.default_sizes import default_sizes
from tensorkiln.network.limits import refuse_huge
from tensorkiln.plan import sizes
from tensorkiln.plan.program import TensorSpec

log = logging.getLogger(__name__)

DEFAULT_BATCH = Bounds(1, 1, 16)
# What exporters call a size that has no name. Two of these need not be equal.
_NO_NAME = (None, "", "?", "-1", "None")

Dimensions = list[int | str]


def resolve_profiles(model: ir.Model, profiles: Sequence[ProfileBounds]) -> list[tuple[TensorSpec, ...]]:
    """The model's inputs for each profile, with one symbol for each dimension name."""
    return [_resolve(model, profile) for profile in profiles]


def given_sizes(model: ir.Model, profiles: Sequence[ProfileBounds]) -> frozenset[str]:
    """The open sizes that no profile leaves to a default."""
    return frozenset.intersection(*(frozenset(_given_ranges(_inputs(model, each), each)) for each in profiles))


def _inputs(model: ir.Model, profile: ProfileBounds) -> dict[str, Dimensions]:
    return {value.name or "": _dimensions(value, profile.get(value.name or "")) for value in model.graph.inputs}


def _resolve(model: ir.Model, profile: ProfileBounds) -> tuple[TensorSpec, ...]:
    dtypes = {value.name or "": element_type(value) for value in model.graph.inputs}
    inputs = _inputs(model, profile)
    ranges = {name: Bounds(size, size, size) for name, size in default_sizes(model).items()}
    ranges |= _given_ranges(inputs, profile)
    batches = [name for name in _open_names({n: axes[:1] for n, axes in inputs.items()}) if name not in ranges]
    ranges |= dict.fromkeys(batches, DEFAULT_BATCH)
    if missing := [name for name in _open_names(inputs) if name not in ranges]:
        raise _missing_ranges(missing, inputs)
    for name, axes in inputs.items():
        refuse_huge(f"Input '{name}'", (ranges[size][0] if isinstance(size, str) else size for size in axes))
    for name in batches:
        log.warning("Dimension '%s' has no range, so it gets min %d, opt %d and max %d.", name, *DEFAULT_BATCH)
    return tuple(
        TensorSpec(name, dtypes[name], tuple(sizes.symbol(s, *ranges[s]) if isinstance(s, str) else s for s in axes))
        for name, axes in inputs.items()
    )


def element_type(value: ir.Value) -> str:
    if not isinstance(value.type, ir.TensorType) or value.dtype in (None, ir.DataType.STRING, ir.DataType.UNDEFINED):
        raise ModelError(f"Inputs and outputs must be tensors of numbers, but '{value.name}' is {value.type}.")
    return value.type.dtype.numpy().name


def _dimensions(value: ir.Value, given: Bounds | list[Bounds] | None) -> Dimensions:
    if value.shape is not None:
        declared = [size if isinstance(size, int) else size.value for size in value.shape]
    elif isinstance(given, list):
        declared = [None] * len(given)
    else:
        raise InputError(
            f"The model gives no shape for input '{value.name}'. Add one, such as "
            f"shapes={{{value.name!r}: (1, 8)}} or --shape {shlex.quote(f'{value.name}=1x8')}."
        )
    return [
        f"{value.name}[{axis}]" if size is None or size in _NO_NAME or (isinstance(size, int) and size < 0) else size
        for axis, size in enumerate(declared)
    ]


def _open_names(inputs: Mapping[str, Dimensions]) -> list[str]:
    return list(dict.fromkeys(size for axes in inputs.values() for size in axes if isinstance(size, str)))


def _given_ranges(inputs: Mapping[str, Dimensions], profile: ProfileBounds) -> dict[str, Bounds]:
    ranges: dict[str, Bounds] = {}
    for key, entry in profile.items():
        for size, bounds in _pair_up(inputs, key, entry):
            if isinstance(size, int):
                if bounds != (size,) * 3:
                    raise InputError(f"The model fixes a size of {_listed(inputs, key)} at {size}, but got {bounds}.")
            elif ranges.setdefault(size, bounds) != bounds:
                raise InputError(f"Dimension '{size}' is given twice: as {ranges[size]}, and by '{key}' as {bounds}.")
    return ranges


def _pair_up(
    inputs: Mapping[str, Dimensions], key: str, entry: Bounds | list[Bounds]
) -> list[tuple[int | str, Bounds]]:
    names = _open_names(inputs)
    if isinstance(entry, Bounds) and key in names:
        return [(key, entry)]
    if key in inputs:
        # A lone size is a whole shape for a vector: the command line has no other way to write one.
        axes = [entry] if isinstance(entry, Bounds) else entry
        if len(axes) != len(inputs[key]):
            given = ", ".join(map(str, axes))
            raise InputError(f"Input {_listed(inputs, key)} has rank {len(inputs[key])}, but got the shape ({given}).")
        return list(zip(inputs[key], axes, strict=True))
    if key in names:
        raise InputError(f"'{key}' is one dimension, so it takes a size or a range of sizes, but got a shape.")
    raise InputError(f"The model has no input or open dimension '{key}'. Its inputs are {_listed(inputs, *inputs)}.")


def _listed(inputs: Mapping[str, Dimensions], *names: str) -> str:
    return ", ".join(f"'{name}' ({', '.join(map(str, inputs[name]))})" for name in names)


def _missing_ranges(missing: Sequence[str], inputs: Mapping[str, Dimensions]) -> InputError:
    owners = [name for name, axes in inputs.items() if not set(axes).isdisjoint(missing)]
    in_python = ", ".join(f"{name!r}: tk.Range(MIN, OPT, MAX)" for name in missing)
    as_flags = " ".join(f"--shape {shlex.quote(f'{name}=MIN:OPT:MAX')}" for name in missing)
    return InputError(
        f"No range is given for {', '.join(map(repr, missing))} in {_listed(inputs, *owners)}. "
        f"Add shapes={{{in_python}}}, or {as_flags}. A single number fixes a size."
    )
