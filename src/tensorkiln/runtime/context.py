"""A context: one stream and its buffers, over an engine's weights."""

from __future__ import annotations

import operator
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from tensorkiln.errors import InputError
from tensorkiln.plan.signature import Dimensions
from tensorkiln.runtime import forks
from tensorkiln.runtime.backend import Outputs, Pending, Session
from tensorkiln.runtime.tensors import Signature, in_order


class Context:
    """Made by `Engine.context`. Its runs happen one after another; use several contexts to overlap runs."""

    def __init__(self, session: Session, signature: Signature) -> None:
        self._session: Session | None = session
        self._signature = signature
        self._tensor_names = signature.input_names + signature.output_names
        self._lock = threading.Lock()
        self._forks = forks.count
        self._last_shapes: tuple[object, tuple[Dimensions, ...]] = (object(), ())

    @property
    def cuda_stream(self) -> int | None:
        """The handle of the context's own stream. None off the GPU."""
        return self._open().stream

    def run(self, inputs: Any, array_channels: str | None = None) -> Outputs:
        """Like `Engine.run`."""
        with self._lock:
            return self._open().run(self._signature.input_values(inputs, array_channels))

    def submit(
        self, inputs: Any, out: Any = None, cuda_stream: Any = None, array_channels: str | None = None
    ) -> Pending:
        """Start a run on `cuda_stream`, or on the context's own.

        `out` has an array to write into for each output. Leave GPU inputs unchanged until the run is done, unless
        the change is queued on the same stream.
        """
        signature = self._signature
        values = signature.input_values(inputs, array_channels)
        if out is not None:
            if type(out) is dict or isinstance(out, Mapping):
                out = in_order(out, signature.output_names, "outputs")
            elif len(signature.outputs) == 1:
                out = [out]
            else:
                raise InputError(f"`out` must be a dict with the outputs {list(signature.output_names)}.")
        if cuda_stream is not None and type(cuda_stream) is not int:
            cuda_stream = stream_handle(cuda_stream)
        with self._lock:
            return self._open().submit(values, out, cuda_stream)

    def enqueue(
        self, addresses: Mapping[str, int], shapes: Mapping[str, Sequence[int]] | None = None, cuda_stream: Any = 0
    ) -> dict[str, Dimensions]:
        """Run on raw addresses of every input and output, and give the outputs' shapes.

        Outputs need the room that `Engine.output_shapes(shapes, bounds=True)` gives. On the GPU, this only queues
        the work, and may be called while `cuda_stream` is being captured.
        """
        try:
            pointers = [operator.index(addresses[name]) for name in self._tensor_names]
        except (KeyError, TypeError):
            names = list(self._tensor_names)
            raise InputError(f"Expected an integer address for each of {names}, but got {addresses}.") from None
        if type(cuda_stream) is not int:
            cuda_stream = stream_handle(cuda_stream)
        key = shapes and [(name, *shape) for name, shape in shapes.items()]
        with self._lock:
            if key != self._last_shapes[0]:
                self._last_shapes = key, self._signature.input_shapes(shapes)
            output_shapes = self._open().enqueue(pointers, self._last_shapes[1], cuda_stream)
        return dict(zip(self._signature.output_names, output_shapes, strict=True))

    def synchronize(self) -> None:
        """Wait for all that was started, and raise any error that has not been raised yet."""
        with self._lock:
            self._open().synchronize()

    def close(self) -> None:
        """Wait for all that was started, and free the buffers. Outputs stay valid."""
        if self._forks == forks.count:
            with self._lock:
                session, self._session = self._session, None
                if session is not None:
                    session.close()

    def __enter__(self) -> Context:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Session:
        if self._session is None:
            raise InputError("This context, or its engine, has been closed.")
        if self._forks != forks.count:
            raise forks.error()
        return self._session


def stream_handle(stream: Any) -> int:
    """The handle inside a stream of PyTorch, CuPy, PyCUDA, cuda.core or cuda.bindings."""
    for attribute in ("cuda_stream", "ptr", "handle"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    try:
        return int(stream)
    except (TypeError, ValueError):
        raise InputError(f"Expected a CUDA stream or its handle, but got {type(stream).__name__}.") from None
