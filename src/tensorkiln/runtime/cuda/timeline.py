"""Keeps a context's runs in order across streams, and tells when and how each has ended."""

from __future__ import annotations

import ctypes
import threading
from typing import Any

from tensorkiln.errors import InputError
from tensorkiln.runtime.cuda.driver import PER_THREAD_STREAM
from tensorkiln.runtime.cuda.gpu import Gpu
from tensorkiln.runtime.cuda.memory import ALIGNMENT, PinnedMemory
from tensorkiln.runtime.cuda.streams import Event

# Events and status words are reused after this many runs. An event then stands for a later run, which is still right.
DEPTH = 16


class StatusWord:
    """An int32 that kernels set, in host memory, so that reading it costs no copy."""

    def __init__(self, memory: PinnedMemory, place: int, faults: tuple[str, ...]) -> None:
        self.address = memory.device_address() + place * ALIGNMENT
        self.lock = threading.Lock()
        self._memory = memory
        self._word = ctypes.c_int32.from_address(memory.address + place * ALIGNMENT)
        self._word.value = 0
        self._faults = faults

    def take(self) -> str | None:
        """The fault that a kernel has reported, if any. It is then forgotten."""
        if not (status := self._word.value):
            return None
        self._word.value = 0
        return self._faults[status - 1]

    def check(self) -> None:
        if fault := self.take():
            raise InputError(fault)


class Completion:
    """The end of one run. Its outputs share it, on any thread."""

    __slots__ = ("event", "fault", "held", "settled", "unreported", "word")

    def __init__(self, event: Event, word: StatusWord | None = None) -> None:
        self.event = event
        self.word = word  # None where no kernel can report a fault, and once it has been read
        self.fault: str | None = None
        self.held: Any = None  # arrays that must live until then
        self.settled = False
        self.unreported = False  # whether the caller can see the outputs without asking us

    def settle(self) -> None:
        """Wait for the run, and give up its status word."""
        if self.settled:
            return
        self.event.synchronize()
        self.held = None
        if (word := self.word) is not None:
            with word.lock:
                if self.word is not None:
                    self.fault, self.word = word.take(), None
        self.settled = True

    def wait(self) -> None:
        """Wait for the run, and raise its fault."""
        self.settle()
        self.unreported = False
        if self.fault:
            raise InputError(self.fault)


class Timeline:
    def __init__(self, gpu: Gpu, faults: tuple[str, ...]) -> None:
        self._words: list[StatusWord | None] = [None] * (DEPTH + 1)
        if faults:
            memory = PinnedMemory(gpu, len(self._words) * ALIGNMENT)
            self._words = [StatusWord(memory, place, faults) for place in range(len(self._words))]
        # For runs on raw addresses, which a caller's own graph may repeat at any time.
        self.standing_word = self._words.pop()
        self._ring = [Completion(Event(gpu)) for _ in range(DEPTH)]
        self._place = 0
        self.last = self._ring[0]
        self._stream: int | None = None
        self._handover = Event(gpu)

    def follow(self, stream: int) -> None:
        """Put `stream` behind the last run."""
        if self._stream is not None and (stream != self._stream or stream == PER_THREAD_STREAM):
            self.last.event.hold_back(stream)

    def begin(self, stream: int) -> Completion:
        """Start a run behind the last one. Record the completion's event after it."""
        self.follow(stream)
        if self.last.held is not None:
            self._let_go()
        place = (self._place + 1) % DEPTH
        old = self._ring[place]
        if old.word is not None or old.held is not None or old.unreported:
            self._retire(old)
        completion = self.last = self._ring[place] = Completion(old.event, self._words[place])
        self._place, self._stream = place, stream
        return completion

    def order(self, first: int, then: int) -> None:
        """Make the stream `then` wait for what is on the stream `first`."""
        self._handover.record(first)
        self._handover.hold_back(then)

    def synchronize(self) -> None:
        """Wait for every run, and raise a fault that nothing else would."""
        self.last.settle()
        for completion in self._ring:
            if completion.held is not None or completion.unreported:
                self._retire(completion)
        self.check_standing_word()

    def check_standing_word(self) -> None:
        if self.standing_word is not None and (fault := self.standing_word.take()):
            raise _earlier(fault)

    def _retire(self, completion: Completion) -> None:
        completion.settle()
        unreported, completion.unreported = completion.unreported, False
        if unreported and completion.fault:
            raise _earlier(completion.fault)

    def _let_go(self) -> None:
        """Drop the arrays of runs that have ended."""
        for age in range(1, DEPTH + 1):
            completion = self._ring[(self._place + age) % DEPTH]
            if completion.held is not None:
                if not completion.event.is_done():
                    return
                completion.held = None


def _earlier(fault: str) -> InputError:
    return InputError(f"In an earlier run on this context: {fault}")
