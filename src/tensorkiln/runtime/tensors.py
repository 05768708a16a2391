"""Checks what callers pass against an engine's inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.plan.dtypes import numpy_dtype
from tensorkiln.plan.images import ImagePort
from tensorkiln.plan.program import Program
from tensorkiln.plan.signature import Binder, Dimensions, TensorInfo, describe_tensors
from tensorkiln.vision.pictures import with_order

REMEMBERED_SHAPES = 64


class Signature:
    def __init__(self, programs: tuple[Program, ...], images: tuple[ImagePort, ...] = ()) -> None:
        self.images = {port.name: port for port in images}
        self.inputs = describe_tensors([program.inputs for program in programs])
        self.outputs = describe_tensors([program.outputs for program in programs])
        self.input_names = tuple(info.name for info in self.inputs)
        self.output_names = tuple(info.name for info in self.outputs)
        self.bind = lru_cache(REMEMBERED_SHAPES)(Binder(programs).bind)

    def input_values(self, inputs: Any, array_channels: str | None = None) -> list[Any]:
        """The inputs in the model's order, from a mapping or from the only input by itself."""
        if array_channels is not None:
            named = zip(self.input_names, self.input_values(inputs), strict=True)
            return [with_order(value, array_channels) if name in self.images else value for name, value in named]
        if type(inputs) is dict or isinstance(inputs, Mapping):
            return in_order(inputs, self.input_names, "inputs")
        if len(self.inputs) != 1:
            names = list(self.input_names)
            raise InputError(f"Expected a dict with the inputs {names}, but got {type(inputs).__name__}.")
        return [inputs]

    def input_shapes(self, shapes: Mapping[str, Sequence[int]] | None) -> tuple[Dimensions, ...]:
        """The shapes in the model's order. Fixed ones may be left out."""
        if not isinstance(shapes, Mapping | None):
            raise InputError(f"Expected shapes as a dict by input, but got {shapes!r}.")
        fixed = {info.name: info.shape for info in self.inputs if str not in map(type, info.shape)}
        given = in_order({**fixed, **(shapes or {})}, self.input_names, "shapes of")
        for name, shape in zip(self.input_names, given, strict=True):
            if not isinstance(shape, Sequence | np.ndarray) or not all(isinstance(n, int | np.integer) for n in shape):
                raise InputError(f"The shape of {name!r} must be a sequence of integers, but is {shape!r}.")
        return tuple(tuple(map(int, shape)) for shape in given)

    def host_inputs(self, values: Sequence[Any]) -> list[np.ndarray]:
        return [host_array(value, info) for value, info in zip(values, self.inputs, strict=True)]


def in_order(given: Mapping[str, Any], names: tuple[str, ...], what: str) -> list[Any]:
    if len(given) == len(names):
        try:
            return [given[name] for name in names]
        except KeyError:
            pass
    raise InputError(f"Expected the {what} {list(names)}, but got {list(given)}.")


def host_array(value: Any, info: TensorInfo) -> np.ndarray:
    """`value` as an array of the input's type. Only what loses nothing is converted."""
    if type(value) is np.ndarray and value.dtype == info.dtype:
        return value
    array = _as_array(value, info)
    if array.dtype.newbyteorder("=") == info.dtype:
        return array.astype(info.dtype, copy=False)
    wants_integers = info.dtype.kind in "iu"
    if wants_integers and array.dtype.kind in "iu":
        if array.size:
            check_integers(info, array.dtype, int(array.min()), int(array.max()))
        return array.astype(info.dtype)
    # Python's own numbers have no width to disagree with.
    plain_numbers = type(value) in (int, float, list, tuple) and array.dtype in (np.int64, np.float64)
    if plain_numbers and (not array.size or not (wants_integers or info.dtype.kind == "b")):
        return array.astype(info.dtype)
    raise wrong_type(info, array.dtype)


def check_integers(info: TensorInfo, given: object, least: int, most: int) -> None:
    limits = np.iinfo(info.dtype)
    if least < limits.min or most > limits.max:
        raise wrong_type(info, f"{given}, with values from {least} to {most} that don't fit")


def wrong_type(info: TensorInfo, given: object) -> InputError:
    return InputError(f"{info.name!r} must have the type {info.dtype}, but has {given}.")


def check_destination(destination: Any, info: TensorInfo, shape: tuple[int | None, ...]) -> None:
    """Refuse an `out` array on the host that can't take an output."""
    if not isinstance(destination, np.ndarray) or not destination.flags.writeable:
        raise InputError(f"out[{info.name!r}] must be a writable array, but is {type(destination).__name__}.")
    if destination.dtype != info.dtype:
        raise wrong_type(info, destination.dtype)
    check_output_shape(info, shape, destination.shape)


def check_output_shape(info: TensorInfo, expected: tuple[int | None, ...], given: Dimensions) -> None:
    if given != expected:
        if None in expected:
            raise InputError(f"The data decides the shape of {info.name!r}, so it can't be written to `out`.")
        raise InputError(f"out[{info.name!r}] must have the shape {expected}, but has {tuple(given)}.")


def _as_array(value: Any, info: TensorInfo) -> np.ndarray:
    try:
        if hasattr(value, "detach"):  # PyTorch converts neither bfloat16 nor what has a gradient
            value = value.detach()
            if str(value.dtype) == "torch.bfloat16":
                return np.asarray(value.float()).astype(numpy_dtype("bfloat16"))
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"Input {info.name!r} can't be read as an array on the host: {error}") from error
    if array.dtype.kind in "OUS":
        raise InputError(f"Input {info.name!r} must be an array of {info.dtype}, but is {type(value).__name__}.")
    return array
