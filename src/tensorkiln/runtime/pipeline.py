"""Works on batches of a stream of items, several at a time, in order and in bounded memory."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple


class _End(NamedTuple):
    error: BaseException | None


class Pipeline:
    """`start` begins the work on a batch. At most `depth` batches are ahead of the reader."""

    def __init__(self, start: Callable[[Sequence[Any]], Future[list[Any]]], batch_size: int, depth: int) -> None:
        self._start, self._batch_size = start, batch_size
        self._started: SimpleQueue[Future[list[Any]] | _End] = SimpleQueue()
        self._drawn: SimpleQueue[Any] = SimpleQueue()
        self._room_to_start, self._room_to_draw = threading.Semaphore(depth), threading.Semaphore(batch_size)
        self._is_stopped = False

    def results(self, items: Iterable[Any], max_wait: float) -> Iterator[Any]:
        """A list is cut into batches. Any other source may block, so a batch waits only `max_wait` for more."""
        if isinstance(items, list | tuple):
            batches = (items[at : at + self._batch_size] for at in range(0, len(items), self._batch_size))
        else:
            _in_background(self._draw, items)
            batches = self._gathered(max_wait)  # type: ignore[assignment]
        _in_background(self._start_all, batches)
        try:
            while not isinstance(work := self._started.get(), _End):
                results = work.result()
                self._room_to_start.release()
                yield from results
            if work.error is not None:
                raise work.error
        finally:
            self._is_stopped = True
            self._drawn.put(_End(None))
            self._room_to_start.release()
            self._room_to_draw.release()

    def _start_all(self, batches: Iterator[Sequence[Any]]) -> None:
        try:
            # A batch is gathered only once it can start, so it is full whenever the source is the faster side.
            while self._room_to_start.acquire() and not self._is_stopped and (batch := next(batches, None)):
                self._started.put(self._start(batch))
        except BaseException as error:
            if not self._is_stopped:  # unread, its traceback would hold the job's memory in a cycle
                self._started.put(_End(error))
        else:
            self._started.put(_End(None))

    def _draw(self, items: Iterable[Any]) -> None:
        try:
            for item in items:
                self._drawn.put(item)
                self._room_to_draw.acquire()
                if self._is_stopped:
                    break
        except BaseException as error:
            self._drawn.put(_End(error))
        else:
            self._drawn.put(_End(None))

    def _gathered(self, max_wait: float) -> Iterator[Sequence[Any]]:
        while True:
            batch = [self._drawn.get()]
            deadline = time.monotonic() + max_wait
            with suppress(Empty):
                while len(batch) < self._batch_size and type(batch[-1]) is not _End:
                    batch.append(self._drawn.get(timeout=max(deadline - time.monotonic(), 0)))
            self._room_to_draw.release(len(batch))
            end = batch.pop() if type(batch[-1]) is _End else None
            if batch:
                yield batch
            if end is not None:
                if end.error is not None:
                    raise end.error
                return


def _in_background(function: Callable[[Any], None], argument: Any) -> None:
    # A daemon, since a live source may never return.
    threading.Thread(target=function, args=(argument,), name="tensorkiln-map", daemon=True).start()
