"""What `Engine` and `Context` need from a device."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from typing import Any, Protocol

from tensorkiln.plan.program import Launch
from tensorkiln.plan.signature import Dimensions

Outputs = dict[str, Any]
PHASES = ("latency", "enqueue", "upload", "compute", "download")


class Pending:
    """The outputs of a run that may still be going on. It can be awaited."""

    __slots__ = ("_finish", "_is_done")

    def __init__(self, finish: Callable[[], Outputs], is_done: Callable[[], bool] = lambda: True) -> None:
        self._finish = finish
        self._is_done = is_done

    def result(self) -> Outputs:
        """Wait for the run, and give its outputs or raise its error."""
        return self._finish()

    def done(self) -> bool:
        return self._is_done()

    def __await__(self) -> Generator[Any, None, Outputs]:
        import asyncio  # slow to import, and already loaded wherever something is awaited

        if self.done():
            return self.result()
        return (yield from asyncio.to_thread(self.result).__await__())


class Session(Protocol):
    """The memory and stream for one run at a time. Tensors are listed in the model's order."""

    @property
    def stream(self) -> int | None: ...

    def run(self, values: Sequence[Any]) -> Outputs: ...

    def submit(self, values: Sequence[Any], out: Sequence[Any] | None, stream: int | None) -> Pending: ...

    def enqueue(self, addresses: Sequence[int], shapes: tuple[Dimensions, ...], stream: int) -> Sequence[Dimensions]:
        """Run on raw memory, inputs before outputs, and give the outputs' shapes."""

    def synchronize(self) -> None: ...

    def time_run(self, values: Sequence[Any]) -> tuple[float, ...]:
        """Milliseconds for each of `PHASES`."""

    def time_launches(self, values: Sequence[Any]) -> list[tuple[int, Launch, float]]:
        """The profile, the launch and its milliseconds, for each launch of one run."""

    def close(self) -> None: ...


class Backend(Protocol):
    """An engine's code and weights on a device."""

    def session(self) -> Session: ...

    def close(self) -> None: ...
