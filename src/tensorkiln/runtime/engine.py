"""An engine: a compiled network, ready to run."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.errors import EngineFileError, InputError
from tensorkiln.plan.cpu_plan import CpuPlan
from tensorkiln.plan.describe import describe, device_kind
from tensorkiln.plan.engine_file import write_engine
from tensorkiln.plan.files import write_atomically
from tensorkiln.plan.images import ImagePort
from tensorkiln.plan.program import Plan, Program, TensorSpec
from tensorkiln.runtime import forks, measuring
from tensorkiln.runtime.backend import Backend, Outputs, Session
from tensorkiln.runtime.context import Context
from tensorkiln.runtime.devices import device_name, open_backend, resolve_device
from tensorkiln.runtime.session_pool import SessionPool, closed_error
from tensorkiln.runtime.tensors import Signature

# The most calls of `run` that work at once. On the GPU, each has its own activation memory.
CONCURRENT_RUNS = {"cuda": 4, "cpu": 64, "emulator": 1}

Shapes = Mapping[str, Sequence[int]]
Metadata = Mapping[str, Any]


class Engine:
    """Made by `tensorkiln.build` and `tensorkiln.load`."""

    def __init__(self, plan: Plan | CpuPlan, device: str | None, metadata: Metadata | None = None) -> None:
        kind = device_kind(plan)
        if device is not None and device_name(device).partition(":")[0] != kind:
            raise EngineFileError(
                f"This engine was built for the device {kind!r}, and can't run on {device!r}. "
                f"Build it from the model with device={device!r}."
            )
        self.plan = plan
        self.metadata = dict(metadata or {})
        self.precision = plan.precision
        self.device = kind if device is None else resolve_device(device)
        self._signature = Signature(plan.programs, plan.images)
        self.inputs = self._signature.inputs
        self.outputs = self._signature.outputs
        self.images = {port.name: port.options for port in plan.images}
        self._backend = None if device is None else open_backend(plan, self.device, self._signature)
        self._pool = SessionPool(CONCURRENT_RUNS[kind])
        self._contexts: weakref.WeakSet[Context] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._closed = False
        self._forks = forks.count

    @classmethod
    def from_plan(cls, plan: Plan, device: str | None, metadata: Metadata | None = None) -> Engine:
        """With no device, the engine can be saved and inspected, and looks for a GPU only if it is run."""
        return cls(plan, device, metadata)

    @classmethod
    def from_onnx(
        cls,
        model: bytes,
        profiles: Sequence[tuple[Sequence[TensorSpec], Sequence[TensorSpec]]],
        precision: str = "fp32",
        external_data: Mapping[str, Any] | None = None,
        metadata: Metadata | None = None,
        images: tuple[ImagePort, ...] = (),
    ) -> Engine:
        """A `cpu` engine, given each profile's inputs and outputs, and the bytes of each file that the model names."""
        programs = tuple(Program(tuple(inputs), tuple(outputs), (), 0, 0) for inputs, outputs in profiles)
        if precision in ("tf32", "fp16", "bf16"):
            precision = "fp32"  # what ONNX Runtime computes them in
        files = external_data or {}
        weights = tuple(np.frombuffer(contents, np.uint8) for contents in files.values())
        return cls(CpuPlan(precision, programs, model, tuple(files), weights, images), "cpu", metadata)

    def run(self, inputs: Any, array_channels: str | None = None) -> Outputs:
        """The outputs by name, for a dict of inputs or the only input by itself. Safe from any thread.

        NumPy arrays give NumPy arrays. GPU arrays give `DeviceArray`s, as soon as the work is queued on their stream.
        `array_channels` is the order, "rgb" or "bgr", of images that are given as arrays.
        """
        values = self._signature.input_values(inputs, array_channels)
        if self._forks != forks.count:
            raise forks.error()
        session = self._pool.borrow(self._new_session)
        try:
            return session.run(values)
        finally:
            self._pool.give_back(session)

    def map(
        self,
        items: Any,
        batch_size: int | None = None,
        max_wait: float = 0.002,
        on_error: str = "raise",
        array_channels: str | None = None,
        decoder: str = "auto",
    ) -> Iterator[Any]:
        """What `run` gives for each item, in order. Decoding, copies and compute overlap, in bounded memory.

        Args:
            items: a list or any iterable of what `run` takes, a `Video`, or a folder of images.
            batch_size: the most items in one run. By default, images fill the engine's batch and tensors run alone.
            max_wait: the seconds that an item from a live source waits for others to join it.
            on_error: for a bad item: "raise", "skip", or "return", which gives its InputError as its result.
            decoder: for JPEGs: "opencv", "nvjpeg", or "auto", which takes nvJPEG where it is there and the job is long.
        """
        from tensorkiln.runtime.mapping import Mapper

        mapper = Mapper(self, self._signature, batch_size, decoder, self._opened)
        return mapper.results(items, max_wait, on_error, array_channels)

    def context(self) -> Context:
        """A new stream and buffers over this engine's weights."""
        with self._lock:
            context = Context(self._new_session(), self._signature)
            self._contexts.add(context)
        return context

    def output_shapes(self, shapes: Shapes | None = None, bounds: bool = False) -> dict[str, tuple[int | None, ...]]:
        """The outputs' shapes for these input shapes. A size that the data decides is None, or its bound."""
        binding = self._signature.bind(self._signature.input_shapes(shapes))
        found = binding.output_bounds if bounds else binding.output_shapes
        return dict(zip(self._signature.output_names, found, strict=True))

    def sample_inputs(self, shapes: Shapes | None = None) -> dict[str, np.ndarray]:
        """Made-up inputs, of the first profile's opt shapes where `shapes` has none."""
        return measuring.sample_inputs(self._signature, shapes or {})

    def warmup(self) -> None:
        """Do now the set-up that the first run at each profile's opt shapes would pay for."""
        for profile in range(len(self.plan.programs)):
            inputs = self.sample_inputs({info.name: info.ranges[profile].opt for info in self.inputs})
            with self._borrowed(inputs) as (session, values), suppress(InputError):  # the values may make no sense
                session.run(values)

    def time_runs(
        self, inputs: Any = None, runs: int = 100, warmup: int = 10, seconds: float = 0.0
    ) -> dict[str, np.ndarray]:
        """Milliseconds of at least `runs` runs and `seconds`: "latency", "enqueue", "upload", "compute", "download"."""
        with self._borrowed(inputs) as (session, values):
            return measuring.time_runs(session, values, runs, warmup, seconds)

    def time_kernels(self, inputs: Any = None, runs: int = 20) -> list[dict[str, Any]]:
        """`inspect`'s entry for each launch that runs, with its median time as "ms"."""
        if isinstance(self.plan, CpuPlan):
            return []
        with self._borrowed(inputs) as (session, values):
            return measuring.time_kernels(session, self.plan, values, runs)

    def inspect(self) -> dict[str, Any]:
        """A JSON-ready description."""
        return describe(self.plan, self.metadata)

    def to_bytes(self) -> bytes:
        return b"".join(write_engine(self.plan, self.metadata))

    def save(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"Expected a path to save to, but got {type(path).__name__}. For streams, use to_bytes.")
        try:
            write_atomically(Path(path).expanduser(), write_engine(self.plan, self.metadata))
        except OSError as error:
            raise EngineFileError(f"The engine can't be saved as {os.fspath(path)!r}: {error.strerror}.") from error

    def close(self) -> None:
        """Wait for all runs, and free the device's memory, that of the contexts too. Outputs stay valid."""
        if self._forks != forks.count:
            return
        self._pool.close()
        with self._lock:
            backend, self._backend, self._closed = self._backend, None, True
            for context in list(self._contexts):
                context.close()
            if backend is not None:
                backend.close()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("An engine can't be copied or pickled. Pass its path or to_bytes(), and tk.load that.")

    def __repr__(self) -> str:
        inputs, outputs = ({info.name: info.shape for info in side} for side in (self.inputs, self.outputs))
        return f"<Engine on {self.device}, {self.precision}: {inputs} -> {outputs}>"

    def _new_session(self) -> Session:
        self._opened()  # refuses a forked process, where the lock may never come free
        with self._lock:
            return self._opened().session()

    def _opened(self) -> Backend:
        if self._forks != forks.count:
            raise forks.error()
        with self._lock:
            if self._closed:
                raise closed_error()
            if self._backend is None:
                self.device = resolve_device(self.device)
                self._backend = open_backend(self.plan, self.device, self._signature)
            return self._backend

    @contextmanager
    def _borrowed(self, inputs: Any) -> Iterator[tuple[Session, list[Any]]]:
        values = self._signature.input_values(self.sample_inputs() if inputs is None else inputs, "rgb")  # only timed
        session = self._pool.borrow(self._new_session)
        try:
            yield session, values
        finally:
            self._pool.give_back(session)
