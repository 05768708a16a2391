"""Reused subprocesses, in which Triton compiles, interprets and times kernels.

TRITON_INTERPRET is global to a process, and `multiprocessing` would run the user's script again.
"""

from __future__ import annotations

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from tensorkiln.errors import Error

Environment = Mapping[str, str | None]  # None unsets a variable

_PACKAGE_ROOT = str(Path(__file__).resolve().parents[2])
_DEFAULTS: Environment = {
    "PYTHONSAFEPATH": "1",  # a file in the current folder must not hide a library
    "PYTHONUNBUFFERED": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
_STDERR = 2


class WorkerDied(Error):
    """A worker process ended in the middle of a call."""


class RemoteTraceback(Exception):
    """Where in the worker an exception came from."""


class Worker:
    """One subprocess. It starts at the first call, and again after it has died."""

    def __init__(self, environment: Environment | None = None, descriptors: Iterable[int] = ()) -> None:
        """The process inherits `descriptors`, under the same numbers."""
        self._descriptors = list(descriptors)
        self._environment = {**_DEFAULTS, **(environment or {})}
        self._lock = threading.RLock()
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None
        _workers.add(self)

    def start(self) -> Connection:
        with self._lock:
            if self._child is None or self._child[0].poll() is not None:
                self.close()
                self._child = self._spawn()
            return self._child[1]

    def call(self, function: str, *arguments: Any) -> Any:
        """Call "module:function" in the worker."""
        request = pickle.dumps((function, arguments), pickle.HIGHEST_PROTOCOL)
        with self._lock:
            connection = self.start()
            try:
                connection.send_bytes(request)
                reply = connection.recv_bytes()
            except (EOFError, OSError):
                raise WorkerDied(f"The worker process {self._ending()} while it ran {function}.") from None
            except BaseException:
                self.close()  # or the next call would get this one's answer
                raise
        result, error, trace = pickle.loads(reply)
        if error is not None:
            raise error from RemoteTraceback(f"\n{trace}")
        return result

    def close(self) -> None:
        if self._child is not None:
            process = self._child[0]
            process.kill()
            process.wait()
            self._disown()

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _spawn(self) -> tuple[subprocess.Popen[bytes], Connection]:
        paths = [str(Path(entry).resolve()) for entry in sys.path] + [_PACKAGE_ROOT]
        variables = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **self._environment}
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-m", "tensorkiln.runtime.worker_main", str(theirs.fileno())],
                env={name: value for name, value in variables.items() if value is not None},
                pass_fds=[theirs.fileno(), *self._descriptors],
                stdin=subprocess.PIPE,
                stdout=_STDERR,  # the parent's stdout may be JSON
                bufsize=0,
            )
        return process, ours

    def _disown(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            process, connection = child
            connection.close()
            assert process.stdin is not None
            process.stdin.close()
            process.poll()

    def _ending(self) -> str:
        if self._child is None:
            return "was closed"
        try:
            status = self._child[0].wait(timeout=5)
        except subprocess.TimeoutExpired:
            return "stopped answering"
        finally:
            self.close()
        if status == -signal.SIGKILL:
            return "was killed, perhaps for lack of memory,"
        return f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"


class Pool:
    """Up to `size` workers, each started only when all the others are busy."""

    def __init__(self, environment: Environment | None = None, size: int | None = None) -> None:
        self.size = size or usable_cores()
        self._workers = [Worker(environment) for _ in range(self.size)]
        self._release_all()
        _pools.add(self)

    def call(self, function: str, *arguments: Any) -> Any:
        with self._slots:
            worker = self._idle.pop()
            try:
                return worker.call(function, *arguments)
            finally:
                self._idle.append(worker)

    def map_unordered(self, function: str, jobs: Iterable[tuple[Any, ...]]) -> Iterator[tuple[int, Any]]:
        """(place in `jobs`, result) for each tuple of arguments, as it finishes."""
        threads = ThreadPoolExecutor(self.size, "tensorkiln-pool")
        try:
            places = {threads.submit(self.call, function, *job): place for place, job in enumerate(jobs)}
            for future in as_completed(places):
                yield places.pop(future), future.result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def close(self) -> None:
        """End the processes. Later calls start new ones."""
        for worker in self._workers:
            worker.close()

    def _release_all(self) -> None:
        self._idle = list(self._workers)
        self._slots = threading.Semaphore(self.size)


def shared_pool() -> Pool:
    """The process's pool for compiling and timing kernels."""
    return _shared


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _close_all() -> None:
    for worker in list(_workers):
        worker.close()


def _leave_to_parent() -> None:
    for worker in _workers:
        worker._lock = threading.RLock()
        worker._disown()
    for pool in _pools:
        pool._release_all()


_workers: weakref.WeakSet[Worker] = weakref.WeakSet()
_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
_shared = Pool({"TRITON_INTERPRET": None})
atexit.register(_close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
