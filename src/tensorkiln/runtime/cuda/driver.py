"""The CUDA driver, with every return code checked."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from tensorkiln.errors import DeviceError, OutOfMemoryError

__all__ = ["LEGACY_STREAM", "PER_THREAD_STREAM", "call", "cu", "failure"]

LEGACY_STREAM = 0
PER_THREAD_STREAM = 2  # one handle, but another stream in each thread


def call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    """What a driver function gives besides its status."""
    try:
        result = function(*arguments)
    except RuntimeError as error:  # the driver lacks the function
        raise DeviceError(f"{error}. Install the cuda-bindings of the driver's CUDA version, or update it.") from error
    if result[0]:
        raise failure(function, result[0])
    return result[-1]


def failure(function: Callable[..., Any], status: Any) -> DeviceError:
    lookup, text = cu.cuGetErrorString(status)
    message = f"{function.__name__} failed with {status.name}" + ("." if lookup else f": {text.decode()}.")
    return OutOfMemoryError(message) if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else DeviceError(message)
