"""Memory for the outputs that stay on the GPU."""

from __future__ import annotations

from tensorkiln.errors import OutOfMemoryError
from tensorkiln.runtime.cuda.driver import PER_THREAD_STREAM
from tensorkiln.runtime.cuda.gpu import Gpu
from tensorkiln.runtime.cuda.memory import DeviceMemory

IDLE_BYTES = 256 << 20
_SHELF_LIMIT = 256
_QUARANTINE_BLOCKS = 64
_SMALLEST, _GRANULE = 512, 2 << 20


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

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._shelves: dict[tuple[int, int], list[Block]] = {}  # by stream and size
        self._quarantine: list[Block] = []
        self._closed = False

    def take(self, nbytes: int, stream: int) -> Block:
        if nbytes <= _GRANULE:  # few sizes, so that outputs of open sizes seldom wait for an allocation
            size = max(1 << (nbytes - 1).bit_length(), _SMALLEST)
        else:
            size = nbytes + -nbytes % (1 << nbytes.bit_length() - 3)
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


def _drain(blocks: list[Block]) -> list[Block]:
    """Empty a list that other threads use too."""
    taken = []
    try:
        while True:
            taken.append(blocks.pop())
    except IndexError:
        return taken
