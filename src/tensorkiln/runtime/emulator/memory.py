"""The memory that a kernel sees in the emulator.

A pointer's high bits tell which region it came from, so an access that strays into a neighbouring tensor is caught
even where the kernel may use that tensor too.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln.errors import DeviceError

_TAG_SHIFT = 48
_ORIGIN = 1 << (_TAG_SHIFT - 1)  # in the middle, so that a negative offset keeps its tag
_UNSIGNED = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64}


class EmulationError(DeviceError):
    """A kernel or plan does something that would go wrong on a GPU."""


@dataclass
class Region:
    """A buffer, as one launch may use it."""

    label: str
    data: np.ndarray  # uint8
    writable: bool
    marks: np.ndarray | None = None  # for each byte, the mark of the buffer that last wrote it; None if always valid
    mark: int = 0

    def first_unwritten(self) -> int | None:
        if self.marks is None:
            return None
        unwritten = self.marks != self.mark
        return int(unwritten.argmax()) if unwritten.any() else None

    def read(self, index: np.ndarray, width: int) -> np.ndarray:
        if self.marks is not None:
            unwritten = _words(self.marks, width).take(index) != self._wide_mark(width)
            if unwritten.any():
                byte = int(index[unwritten][0]) * width
                raise EmulationError(f"reads byte {byte} of {self.label}, which was never written or was overwritten")
        return _words(self.data, width).take(index)

    def write(self, index: np.ndarray, words: np.ndarray) -> None:
        if not self.writable:
            raise EmulationError(f"writes to {self.label}, which it may only read")
        _words(self.data, words.itemsize)[index] = words
        if self.marks is not None:
            _words(self.marks, words.itemsize)[index] = self._wide_mark(words.itemsize)

    def _wide_mark(self, width: int) -> Any:
        return _UNSIGNED[width](int.from_bytes(bytes([self.mark]) * width, "little"))


class AddressSpace:
    """A kernel can reach a region through any address that `map` gave, be it an argument or loaded from memory."""

    def __init__(self) -> None:
        self._regions: dict[int, Region] = {}

    def map(self, region: Region) -> int:
        self._regions[len(self._regions) + 1] = region
        return self.address_of(len(self._regions) - 1)

    @staticmethod
    def address_of(place: int) -> int:
        """What `map` gives after it has been called `place` times."""
        return ((place + 1) << _TAG_SHIFT) + _ORIGIN

    def load(self, addresses: np.ndarray, dtype: np.dtype) -> np.ndarray:
        words = np.empty(addresses.shape, _UNSIGNED[dtype.itemsize])
        for region, chosen, index in self._locate(addresses, dtype.itemsize, "reads"):
            words[chosen] = region.read(index, dtype.itemsize)
        return words.view(dtype)

    def store(self, addresses: np.ndarray, values: np.ndarray) -> None:
        words = values.view(_UNSIGNED[values.itemsize])
        for region, chosen, index in self._locate(addresses, values.itemsize, "writes"):
            region.write(index, words[chosen])

    def _locate(self, addresses: np.ndarray, width: int, verb: str) -> Iterator[tuple[Region, Any, np.ndarray]]:
        """Each region that `addresses` fall in, which of them do, and their places there in words."""
        if not addresses.size:
            return
        addresses = addresses.view(np.int64)
        low, high = int(addresses.min()), int(addresses.max())
        tag = low >> _TAG_SHIFT
        if tag != high >> _TAG_SHIFT:
            tags = addresses >> _TAG_SHIFT
            for each in np.unique(tags):
                for region, _, index in self._locate(addresses[tags == each], width, verb):
                    yield region, tags == each, index
            return
        if tag not in self._regions:
            raise EmulationError(f"{verb} the address {low:#x}, which is in none of its buffers")
        region = self._regions[tag]
        origin = (tag << _TAG_SHIFT) + _ORIGIN
        if low < origin or high - origin + width > region.data.size:
            byte = (low if low < origin else high) - origin
            raise EmulationError(f"{verb} byte {byte} of {region.label}, outside its {region.data.size} bytes")
        if (low | high) % width:
            raise EmulationError(f"{verb} {width} bytes of {region.label} at an address that is no multiple of that")
        yield region, ..., (addresses - origin) >> (width.bit_length() - 1)


def _words(data: np.ndarray, width: int) -> np.ndarray:
    return data[: data.size - data.size % width].view(_UNSIGNED[width])
