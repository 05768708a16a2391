"""What the devices that work in host memory have in common."""

from __future__ import annotations

import ctypes
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.plan.program import Launch
from tensorkiln.plan.signature import Binding, Dimensions
from tensorkiln.runtime.backend import Outputs, Pending
from tensorkiln.runtime.tensors import Signature, check_destination


class HostBackend(ABC):
    """It keeps nothing from run to run, so its sessions share all of it."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature

    @abstractmethod
    def compute(self, binding: Binding, arrays: list[np.ndarray]) -> list[np.ndarray]: ...

    def time_launches(self, binding: Binding, arrays: list[np.ndarray]) -> list[tuple[int, Launch, float]]:
        return []

    def session(self) -> HostSession:
        return HostSession(self)

    def close(self) -> None:  # noqa: B027
        """Dropping the backend frees all that it holds."""


class HostSession:
    """Every run has ended when its call returns."""

    stream = None

    def __init__(self, backend: HostBackend) -> None:
        self._backend = backend
        self._signature = backend.signature

    def run(self, values: Sequence[Any]) -> Outputs:
        return dict(zip(self._signature.output_names, self._backend.compute(*self._bind(values)), strict=True))

    def submit(self, values: Sequence[Any], out: Sequence[Any] | None, stream: int | None) -> Pending:
        outputs = self.run(values)
        if out is not None:
            for info, destination in zip(self._signature.outputs, out, strict=True):
                check_destination(destination, info, outputs[info.name].shape)
            for name, destination in zip(self._signature.output_names, out, strict=True):
                destination[...] = outputs[name]
                outputs[name] = destination
        return Pending(lambda: outputs)

    def enqueue(self, addresses: Sequence[int], shapes: tuple[Dimensions, ...], stream: int) -> Sequence[Dimensions]:
        inputs = self._signature.inputs
        self._signature.bind(shapes)  # before any memory is touched
        arrays = [array_at(at, info.dtype, shape) for at, info, shape in zip(addresses, inputs, shapes, strict=False)]
        outputs = list(self.run(arrays).values())
        for address, output in zip(addresses[len(inputs) :], outputs, strict=True):
            array_at(address, output.dtype, output.shape)[...] = output
        return [output.shape for output in outputs]

    def synchronize(self) -> None:
        pass

    def time_run(self, values: Sequence[Any]) -> tuple[float, ...]:
        start = time.perf_counter()
        self.run(values)
        elapsed = (time.perf_counter() - start) * 1e3
        return elapsed, 0.0, 0.0, elapsed, 0.0

    def time_launches(self, values: Sequence[Any]) -> list[tuple[int, Launch, float]]:
        return self._backend.time_launches(*self._bind(values))

    def close(self) -> None:
        pass

    def _bind(self, values: Sequence[Any]) -> tuple[Binding, list[np.ndarray]]:
        arrays = self._signature.host_inputs(values)
        return self._signature.bind(tuple(array.shape for array in arrays)), arrays


def array_at(address: int, dtype: np.dtype, shape: Dimensions) -> np.ndarray:
    """A view of host memory that someone else keeps alive."""
    nbytes = math.prod(shape) * dtype.itemsize
    if not nbytes:
        return np.empty(shape, dtype)
    if not address:
        raise InputError(f"A tensor of shape {shape} has the address 0.")
    return np.frombuffer(memoryview((ctypes.c_char * nbytes).from_address(address)), dtype).reshape(shape)
