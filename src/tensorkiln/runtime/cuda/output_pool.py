"""Memory for the outputs that stay on the GPU."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from tensorkiln.errors import OutOfMemoryError
from tensorkiln.runtime.cuda.driver import PER_THREAD_STREAM
from tensorkiln.runtime.cuda.gpu import Gpu
from tensorkiln.runtime.cuda.memory import DeviceMemory

IDLE_BYTES = 256 << 20
_SHELF_LIMIT = 256
_QUARANTINE_BLOCKS = 64
_SMALLEST, _GRANULE = 512, 2 << 20  # blocks between these are powers of two, so that there are few sizes

Item = TypeVar("Item")


class Block:
    __slots__ = ("address", "memory", "stream")

    def __init__(self, memory: DeviceMemory, stream: int) -> None:
        self.memory = memory
        self.address = memory.address
        self.stream = stream


class OutputPool:
    """A free block is reused at once only on its own stream, where its next writer queues behind its last reader.

    One that another stream may have read waits in quarantine, until the GPU has been idle. Blocks come back from
    finalizers, which can run anywhere, so nothing here takes a lock.
    """

    def __init__(self, gpu: Gpu, spans: Iterable[tuple[int, int]]) -> None:
        """`spans` are the least and the most bytes of each output."""
        self.gpu = gpu
        # The first run allocates the small sizes that others will need, since an allocation can outlast a run.
        powers = (range(_exponent(least), _exponent(min(most, _GRANULE)) + 1) for least, most in spans if least < most)
        self._unstocked = [1 << exponent for each in powers for exponent in each]
        self._shelves: dict[tuple[int, int], list[Block]] = {}  # by stream and size
        self._quarantine: list[Block] = []
        self._closed = False

    def take(self, nbytes: int, stream: int) -> Block:
        size = 1 << _exponent(nbytes) if nbytes <= _GRANULE else nbytes + -nbytes % (1 << nbytes.bit_length() - 3)
        try:
            return self._shelves[stream, size].pop()
        except (KeyError, IndexError):
            return self._replenish(size, stream)

    def give_back(self, block: Block, shared: bool) -> None:
        if self._closed:
            return
        if shared or block.stream == PER_THREAD_STREAM:
            self._quarantine.append(block)
        else:
            self._shelve(block)

    def close(self) -> None:
        self._closed = True
        self._trim()

    def _shelve(self, block: Block) -> None:
        self._shelves.setdefault((block.stream, block.memory.nbytes), []).append(block)

    def _replenish(self, size: int, stream: int) -> Block:
        if unstocked := _drain(self._unstocked):
            for each in unstocked:
                self._shelve(Block(DeviceMemory(self.gpu, each), stream))
            return self.take(size, stream)
        if len(self._quarantine) >= _QUARANTINE_BLOCKS or _bytes(self._quarantine) > IDLE_BYTES:
            cleared = _drain(self._quarantine)
            self.gpu.synchronize()
            for block in cleared:
                self._shelve(block)
            return self.take(size, stream)
        if len(self._shelves) > _SHELF_LIMIT or sum(map(_bytes, list(self._shelves.values()))) > IDLE_BYTES:
            self._shelves = {}
        try:
            return Block(DeviceMemory(self.gpu, size), stream)
        except OutOfMemoryError:
            self._trim()
            return Block(DeviceMemory(self.gpu, size), stream)

    def _trim(self) -> None:
        self._shelves = {}
        self._quarantine.clear()


def _bytes(blocks: list[Block]) -> int:
    return sum(block.memory.nbytes for block in blocks)


def _exponent(nbytes: int) -> int:
    return (max(nbytes, _SMALLEST) - 1).bit_length()


def _drain(items: list[Item]) -> list[Item]:
    """Empty a list that other threads use too."""
    taken = []
    try:
        while True:
            taken.append(items.pop())
    except IndexError:
        return taken
