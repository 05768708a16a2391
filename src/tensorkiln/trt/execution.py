"""Runs an engine on the caller's addresses and stream."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import tensorkiln as tk
from tensorkiln.trt.base import Only
from tensorkiln.trt.context import ContextState, address_of
from tensorkiln.trt.enums import ProfilingVerbosity
from tensorkiln.trt.values import Dims

if TYPE_CHECKING:
    from tensorkiln.trt.engine import ICudaEngine

_ALIGNMENT = 256


class IOutputAllocator:
    def reallocate_output(self, tensor_name: str, memory: int, size: int, alignment: int) -> int:
        raise NotImplementedError

    def reallocate_output_async(self, tensor_name: str, memory: int, size: int, alignment: int, stream: Any) -> int:
        return self.reallocate_output(tensor_name, memory, size, alignment)

    def notify_shape(self, tensor_name: str, shape: Dims) -> None:
        pass


class IExecutionContext(ContextState):
    """A run that fails raises: few scripts look at the False that TensorRT gives, and they would read stale outputs."""

    name = ""
    debug_sync = False
    profiler = Only(None, "engine.native.time_kernels() times each kernel.")
    temporary_allocator = Only(None, "Each context has its own memory.")

    # These have no effect on results.
    enqueue_emits_profile = True
    persistent_cache_limit = 0
    nvtx_verbosity = ProfilingVerbosity.NONE

    def __init__(self, engine: ICudaEngine) -> None:
        super().__init__(engine)
        self._context = self._native.context()
        self._input_count = len(self._native.inputs)
        self._is_on_host = not self._native.device.startswith("cuda")
        self._consumed_event = 0

    def execute_async_v3(self, stream_handle: Any) -> bool:
        if len(self._shapes) != self._input_count:
            raise self._missing_shapes()
        if self._allocators or self._tried:
            self._last_run.update(self._enqueue_with_allocators(stream_handle or 0))
        else:
            self._last_run.update(self._context.enqueue(self._addresses, self._shapes, stream_handle or 0))
        if self._consumed_event:
            tk.Stream(self._native.device, stream_handle or 0).record(self._consumed_event)
        if self.debug_sync:
            self._context.synchronize()
        return True

    def execute_async_v2(self, bindings: Sequence[Any], stream_handle: Any, input_consumed: Any = None) -> bool:
        names = self._engine._names
        if len(bindings) != len(names):
            if len(bindings) != self._engine.num_bindings:
                raise tk.InputError(f"Expected an address for each of {names}, but got {len(bindings)} bindings.")
            bindings = bindings[self._profile * len(names) :]
        self._addresses.update(zip(names, map(address_of, bindings), strict=False))
        self.execute_async_v3(stream_handle)
        if input_consumed:
            tk.Stream(self._native.device, stream_handle or 0).record(address_of(input_consumed))
        return True

    def execute_v2(self, bindings: Sequence[Any]) -> bool:
        self.execute_async_v2(bindings, 0)
        self._context.synchronize()
        return True

    def execute_async(
        self, batch_size: int = 1, bindings: Sequence[Any] = (), stream_handle: Any = 0, input_consumed: Any = None
    ) -> bool:
        self._set_batch(batch_size)
        return self.execute_async_v2(bindings, stream_handle, input_consumed)

    def execute(self, batch_size: int = 1, bindings: Sequence[Any] = ()) -> bool:
        self._set_batch(batch_size)
        return self.execute_v2(bindings)

    def set_input_consumed_event(self, event: Any) -> bool:
        """It is recorded at the end of each run."""
        self._consumed_event = address_of(event)
        return True

    def get_input_consumed_event(self) -> int:
        return self._consumed_event

    def set_aux_streams(self, aux_streams: Sequence[int]) -> None:
        """Branches run side by side in a CUDA graph, which needs no streams."""

    def _set_batch(self, batch_size: int) -> None:
        if self._engine._lead:
            shapes = {name: (batch_size, *shape[1:]) for name, shape in self._shapes.items()}
            if shapes != self._shapes:
                self._shapes.update(shapes)
                self._forget_outputs()
        elif batch_size != 1 and any(shape[:1] != (batch_size,) for shape in self._shapes.values()):
            raise tk.InputError(
                f"This engine has an explicit batch, and its inputs are {self._shapes}, so batch_size={batch_size} "
                "can't apply. Use set_input_shape, or set builder.max_batch_size to build with an implicit batch."
            )

    def _enqueue_with_allocators(self, stream: Any) -> dict[str, Any]:
        addresses, infos = dict(self._addresses), self._engine._infos
        # ONNX Runtime puts no bound on a size that the data decides, so on the host the run comes first.
        outputs = self._run_on_host() if self._is_on_host else {}
        shapes = {name: array.shape for name, array in outputs.items()}
        room = shapes or self._native.output_shapes(self._shapes, bounds=True)
        for name, allocator in self._allocators.items():
            nbytes = max(math.prod(room[name]) * infos[name].dtype.itemsize, 1)
            memory = allocator.reallocate_output_async(name, addresses[name], nbytes, _ALIGNMENT, stream)
            addresses[name] = address_of(memory)
        for name, array in outputs.items():
            if array.size and not addresses[name]:
                raise tk.InputError(f"The output '{name}' has no address.")
            if name not in self._allocators and array.shape != self._tried.get(name, array.shape):
                raise tk.InputError(f"The data decides the shape of '{name}', so it needs an output allocator.")
            ctypes.memmove(addresses[name], array.tobytes(), array.nbytes)
        shapes = shapes or self._context.enqueue(addresses, self._shapes, stream)
        for name, allocator in self._allocators.items():
            allocator.notify_shape(name, Dims(shapes[name]))
        return shapes

    def _run_on_host(self) -> dict[str, Any]:
        inputs = {
            info.name: tk.read_memory(self._addresses[info.name], self._shapes[info.name], info.dtype, "cpu")
            for info in self._native.inputs
        }
        return self._context.run(inputs)
