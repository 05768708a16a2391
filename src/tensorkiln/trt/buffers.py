"""The buffer helper that TensorRT's samples each write for themselves."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

import tensorkiln as tk
from tensorkiln.trt.base import Scoped
from tensorkiln.trt.execution import IExecutionContext, IOutputAllocator


class HostDevicePair:
    """One tensor: `host` is a pinned array in its shape, and `device` the address of as many bytes."""

    def __init__(self, dtype: np.dtype, device: str) -> None:
        self._dtype, self._device = dtype, device
        self._memory: tk.PairedBuffer | None = None
        self.shape: tuple[int, ...] = (0,)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self._dtype.itemsize

    @property
    def host(self) -> np.ndarray:
        return np.ndarray(self.shape, self._dtype, self._reserve(self.nbytes).host)

    @property
    def device(self) -> int:
        return self._reserve(self.nbytes).address

    def _reserve(self, nbytes: int) -> tk.PairedBuffer:
        if self._memory is None or self._memory.nbytes < nbytes:
            self._memory = None  # free the old one first
            self._memory = tk.PairedBuffer(max(nbytes, 1), self._device)
        return self._memory


class _Allocator(IOutputAllocator):
    """For an output whose shape the data decides."""

    def __init__(self, pair: HostDevicePair) -> None:
        self._pair = pair

    def reallocate_output(self, tensor_name: str, memory: int, size: int, alignment: int) -> int:
        return self._pair._reserve(size).address

    def notify_shape(self, tensor_name: str, shape: Any) -> None:
        self._pair.shape = tuple(shape)


class Buffers(Scoped, Mapping[str, HostDevicePair]):
    """A pair for each tensor, by name, in the shapes that `context` has. It sets the context's addresses.

    Work is queued on `stream`, or on a stream of its own. Memory only grows, and is freed when this is dropped.
    """

    def __init__(self, context: IExecutionContext, stream: Any = None) -> None:
        engine = context.engine
        self._context = context
        self._stream = tk.Stream(engine.native.device, stream)
        self._pairs = {name: HostDevicePair(info.dtype, engine.native.device) for name, info in engine._infos.items()}
        self.stream = self._stream.handle
        self.inputs = {info.name: self._pairs[info.name] for info in engine.native.inputs}
        self.outputs = {info.name: self._pairs[info.name] for info in engine.native.outputs}
        self._fitted: object = None
        if context.all_binding_shapes_specified:
            self.fit()

    def __getitem__(self, name: str) -> HostDevicePair:
        return self._pairs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._pairs)

    def __len__(self) -> int:
        return len(self._pairs)

    @property
    def bindings(self) -> list[int]:
        """The addresses in the engine's order, for `execute_v2` and its like."""
        return [pair.device for pair in self._pairs.values()]

    def fit(self) -> None:
        """Follow the context's shapes, after they have changed. Earlier `host` arrays and addresses may lapse."""
        context = self._context
        if not context.all_binding_shapes_specified:
            raise context._missing_shapes()
        if context._shapes != self._fitted:
            for name, shape in (context._shapes | context._native.output_shapes(context._shapes)).items():
                self[name].shape = tuple(size or 0 for size in shape)
                if name not in self.inputs:
                    context.set_output_allocator(name, _Allocator(self[name]) if None in shape else None)
            self._fitted = dict(context._shapes)
        for name, pair in self._pairs.items():
            context.set_tensor_address(name, pair.device)

    def upload(self) -> None:
        """Queue a copy of every input to the device."""
        for pair in self.inputs.values():
            pair._reserve(pair.nbytes).upload(self.stream, pair.nbytes)

    def download(self) -> None:
        """Copy every output to the host, and wait for it."""
        for pair in self.outputs.values():
            pair._reserve(pair.nbytes).download(self.stream, pair.nbytes)
        self._stream.synchronize()
        self._context._context.synchronize()  # raises what a kernel has reported

    def run(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Set the shapes, copy in, execute, and give copies of the outputs."""
        if set(inputs) != set(self.inputs):
            raise tk.InputError(f"Expected the inputs {list(self.inputs)}, but got {list(inputs)}.")
        context, arrays = self._context, {name: np.asarray(array) for name, array in inputs.items()}
        for name, array in arrays.items():
            if context.engine.has_implicit_batch_dimension:
                context._set_batch(len(array))
            else:
                context.set_input_shape(name, array.shape)
        self.fit()
        for name, array in arrays.items():
            host = self[name].host
            if (array.shape, array.dtype) != (host.shape, host.dtype):
                raise tk.InputError(f"'{name}' must be {host.dtype} {host.shape}, but is {array.dtype} {array.shape}.")
            host[...] = array
        self.upload()
        context.execute_async_v3(self.stream)
        self.download()
        return {name: pair.host.copy() for name, pair in self.outputs.items()}
