"""The state of an execution context: its profile, input shapes and addresses."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import tensorkiln as tk
from tensorkiln.trt.base import Strict
from tensorkiln.trt.logger import ILogger
from tensorkiln.trt.values import Dims, open_as_minus_one

if TYPE_CHECKING:
    from tensorkiln.trt.engine import ICudaEngine, Key


class ContextState(Strict):
    def __init__(self, engine: ICudaEngine) -> None:
        self._engine, self._native = engine, engine.native
        self._addresses = dict.fromkeys(engine._names, 0)
        self._allocators: dict[str, Any] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}  # of the inputs that have one
        self._refusals: dict[str, str] = {}
        self._last_run: dict[str, Any] = {}  # the outputs' shapes, until an input's changes
        self._tried: dict[str, Any] = {}  # the same, from a trial run
        self._select(0)

    engine = property(lambda self: self._engine)
    all_binding_shapes_specified = property(lambda self: len(self._shapes) == len(self._native.inputs))
    all_shape_inputs_specified = property(lambda self: True)

    @property
    def active_optimization_profile(self) -> int:
        return self._profile

    @active_optimization_profile.setter
    def active_optimization_profile(self, index: int) -> None:
        if index != self._profile:
            self._select(self._engine._profile(index))

    def set_optimization_profile_async(self, profile_index: int, stream_handle: Any) -> bool:
        self.active_optimization_profile = profile_index
        return True

    def set_input_shape(self, name: Key, shape: Sequence[int]) -> bool:
        """False for a shape outside the profile. Running then raises, so it can't go unnoticed."""
        info, shape = self._engine._info(name), tuple(shape)
        if self._shapes.get(info.name) == shape:
            return True
        if info.name not in self._engine._input_names or self._engine._lead:
            raise tk.InputError(f"'{info.name}' is no input with an explicit batch, so its shape can't be set.")
        self._forget_outputs()
        shape = tuple(Dims(shape))
        least, _, most = info.ranges[self._profile]
        if len(shape) == len(least) and all(map(operator.le, least + shape, shape + most)):
            self._shapes[info.name] = shape
            self._refusals.pop(info.name, None)
            return True
        self._shapes.pop(info.name, None)
        refusal = f"In profile {self._profile}, '{info.name}' takes shapes from {least} to {most}, but got {shape}."
        self._refusals[info.name] = refusal
        self._engine._logger.log(ILogger.ERROR, refusal)
        return False

    def get_tensor_shape(self, name: Key) -> Dims:
        """A size that the data decides is -1 until a run has found it."""
        info = self._engine._info(name)
        shape = self._shapes.get(info.name, self._last_run.get(info.name))
        if shape is None:
            is_known = self.all_binding_shapes_specified
            shape = self._output_shapes()[info.name] if is_known else info.shape
        return open_as_minus_one(shape[self._engine._lead :])

    def get_tensor_strides(self, name: Key) -> Dims:
        shape = self.get_tensor_shape(name)
        return Dims([math.prod(shape[axis + 1 :]) if -1 not in shape else -1 for axis in range(len(shape))])

    def get_max_output_size(self, name: str) -> int:
        """In bytes, for the input shapes that are set, or else for any in the profile."""
        info = self._engine._info(name)
        shape = info.ranges[self._profile].max
        if self.all_binding_shapes_specified:
            shape = self._output_shapes(bounds=True).get(info.name, shape)
        return math.prod(shape) * info.dtype.itemsize

    def infer_shapes(self) -> list[str]:
        """The inputs that still lack a shape."""
        return [name for name in self._engine._input_names if name not in self._shapes]

    def set_tensor_address(self, name: str, memory: Any) -> bool:
        if name not in self._addresses:
            name = self._engine._info(name).name
        self._addresses[name] = memory if type(memory) is int else address_of(memory)
        return True

    def get_tensor_address(self, name: str) -> int:
        return self._addresses[self._engine._info(name).name]

    def set_output_allocator(self, name: str, output_allocator: Any) -> bool:
        if self._engine.binding_is_input(name):
            raise tk.InputError(f"'{name}' is an input, so it can't have an output allocator.")
        self._allocators[name] = output_allocator
        if output_allocator is None:
            del self._allocators[name]
        return True

    def get_output_allocator(self, name: str) -> Any:
        return self._allocators.get(name)

    def set_binding_shape(self, binding: int, shape: Sequence[int]) -> bool:
        return self.set_input_shape(binding, shape)

    def get_binding_shape(self, binding: int) -> Dims:
        return self.get_tensor_shape(binding)

    def get_strides(self, binding: int) -> Dims:
        return self.get_tensor_strides(binding)

    def _select(self, profile: int) -> None:
        self._profile = profile
        ranges = {info.name: info.ranges[profile] for info in self._native.inputs}
        self._shapes = {name: most for name, (least, _, most) in ranges.items() if least == most or self._engine._lead}
        self._refusals.clear()
        self._forget_outputs()

    def _forget_outputs(self) -> None:
        self._last_run.clear()
        self._tried.clear()

    def _output_shapes(self, bounds: bool = False) -> dict[str, Any]:
        """ONNX Runtime tells many sizes only by running, but scripts need them first, to allocate."""
        native = self._native
        if native.device == "cpu" and not self._tried:
            by_data = native.metadata.get("sized_by_data", ())
            shapes = native.output_shapes(self._shapes)
            if unknown := [name for name, shape in shapes.items() if None in shape and name not in by_data]:
                outputs = native.run(native.sample_inputs(self._shapes))
                self._tried.update({name: outputs[name].shape for name in unknown})
        return native.output_shapes(self._shapes, bounds) | self._tried

    def _missing_shapes(self) -> tk.InputError:
        missing = f"Call set_input_shape for {self.infer_shapes()} before running."
        return tk.InputError(" ".join(self._refusals.values()) or missing)


def address_of(memory: Any) -> int:
    try:
        return 0 if memory is None else int(memory)
    except (TypeError, ValueError):
        raise tk.InputError(f"Expected an address as an int, but got {type(memory).__name__}.") from None
