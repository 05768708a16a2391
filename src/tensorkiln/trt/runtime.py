"""Loads serialized engines."""

from __future__ import annotations

from typing import Any

import tensorkiln as tk
from tensorkiln.trt.base import Only, Strict
from tensorkiln.trt.engine import ICudaEngine
from tensorkiln.trt.logger import ILogger, reporting_to
from tensorkiln.trt.plugins import get_plugin_registry

OWN_MEMORY = "It allocates its own memory."
OWN_REPORTS = "It reports errors to the logger, or raises them."
_CHUNK_BYTES = 1 << 24


class IStreamReader:
    def read(self, size: int) -> bytes:
        raise NotImplementedError


class Runtime(Strict):
    """`device` is that of `tk.load`."""

    num_DLA_cores = Only(0, "")
    gpu_allocator = Only(None, OWN_MEMORY)
    error_recorder = Only(None, OWN_REPORTS)
    get_plugin_registry = staticmethod(get_plugin_registry)

    # No engine has DLA layers or host code, so these change nothing.
    DLA_core = -1
    engine_host_code_allowed = False
    temporary_directory = None
    tempfile_control_flags = 0
    max_threads = 1

    def __init__(self, logger: ILogger, *, device: str | None = None) -> None:
        self._logger, self._device = logger, device

    logger = property(lambda self: self._logger)

    def deserialize_cuda_engine(self, serialized_engine: Any) -> ICudaEngine | None:
        """None if it fails, and the logger is told why."""
        with reporting_to(self._logger):
            return ICudaEngine(tk.load(_contents(serialized_engine), self._device), self._logger)
        return None


def _contents(source: Any) -> bytes | memoryview:
    if isinstance(source, IStreamReader):
        return b"".join(iter(lambda: source.read(_CHUNK_BYTES) or b"", b""))
    try:
        return source if type(source) is bytes else memoryview(source)
    except TypeError:
        raise tk.InputError(f"Expected a serialized engine's bytes, but got {type(source).__name__}.") from None
