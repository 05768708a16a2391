"""A GPU's CUDA context, and things that live in it."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable
from typing import Any

from tensorkiln.errors import DeviceError
from tensorkiln.plan.program import Target
from tensorkiln.runtime import forks
from tensorkiln.runtime.cuda import discovery
from tensorkiln.runtime.cuda.driver import call, cu

_log = logging.getLogger("tensorkiln")
_get_context = cu.cuCtxGetCurrent


class Gpu:
    """Driver calls need its context to be current, which `with gpu:` sees to."""

    def __init__(self, index: int, target: Target, context: Any, is_default: bool) -> None:
        self.index = index
        self.target = target
        self.forks = forks.count
        self._context = context
        self._address = int(context)
        self._is_default = is_default

    def enter(self) -> bool:
        """A cheaper `with`. Where it gives True, call `leave` afterwards."""
        if self.forks != forks.count:
            raise forks.error()
        status, current = _get_context()
        if not status:
            if int(current) == self._address:
                return False
            if self._is_default and not int(current):  # as CUDA's runtime does on a new thread
                call(cu.cuCtxSetCurrent, self._context)
                return False
        self.__enter__()
        return True

    def leave(self) -> None:
        call(cu.cuCtxPopCurrent)

    def __enter__(self) -> Gpu:
        call(cu.cuCtxPushCurrent, self._context)
        return self

    def __exit__(self, *_: object) -> None:
        self.leave()

    def call(self, function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
        """One checked driver call, in this context."""
        switched = self.enter()
        try:
            return call(function, *arguments)
        finally:
            if switched:
                self.leave()

    def synchronize(self) -> None:
        self.call(cu.cuCtxSynchronize)


def open_gpu(index: int) -> Gpu:
    """The GPU, in the calling thread's context if that is on it, and else in its primary one."""
    target = discovery.gpu_target(index)
    current = call(cu.cuCtxGetCurrent)
    if int(current) and discovery.current_index() == index:
        return Gpu(index, target, current, is_default=False)
    # Never released: other libraries share it, and making it again takes far longer than loading an engine.
    primary = call(cu.cuDevicePrimaryCtxRetain, call(cu.cuDeviceGet, index))
    return Gpu(index, target, primary, is_default=index == 0)


class Resource:
    """Something of the driver's, which is released by `close` or when it is dropped."""

    def __init__(self, gpu: Gpu, release: Callable[..., Any], handle: Any, wait: bool = False) -> None:
        """With `wait`, work that is still queued might use it, and has to end first."""
        self.gpu = gpu
        self._release = weakref.finalize(self, _release, gpu, release, handle, wait)
        self._release.atexit = False

    def close(self) -> None:
        self._release()


def _release(gpu: Gpu, release: Callable[..., Any], handle: Any, wait: bool) -> None:
    if gpu.forks != forks.count:
        return
    try:
        with gpu:
            if wait:
                call(cu.cuCtxSynchronize)
            call(release, handle)
    except DeviceError as error:  # the context is broken or destroyed, and took the resource with it
        _log.debug("A GPU resource could not be released: %s", error)
