"""The sessions that `Engine.run` borrows."""

from __future__ import annotations

import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

from tensorkiln.errors import InputError, OutOfMemoryError
from tensorkiln.runtime.backend import Session


class SessionPool:
    """It grows to `limit` while all its sessions are busy. After that, callers wait."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._made = 0
        self._lock = threading.Lock()
        self._idle: SimpleQueue[Session | None] = SimpleQueue()  # None once closed
        self.give_back = self._idle.put

    def borrow(self, make: Callable[[], Session]) -> Session:
        try:
            session = self._idle.get_nowait()
        except Empty:
            session = self._grow(make) or self._idle.get()
        if session is None:
            self._idle.put(None)
            raise closed_error()
        return session

    def close(self) -> None:
        """Wait for the borrowed sessions, and close all."""
        with self._lock:
            sessions = [self._idle.get() for _ in range(self._made)]
            self._limit = self._made = 0
            self._idle.put(None)
        for session in filter(None, sessions):
            session.close()

    def _grow(self, make: Callable[[], Session]) -> Session | None:
        with self._lock:
            if self._made >= self._limit:
                return None
            try:
                session = make()
            except OutOfMemoryError:
                if not self._made:
                    raise
                self._limit = self._made  # those that fit will have to do
                return None
            self._made += 1
            return session


def closed_error() -> InputError:
    return InputError("This engine has been closed.")
