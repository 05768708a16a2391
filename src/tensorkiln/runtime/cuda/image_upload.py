"""Takes images on the host, and the table that describes a batch, to the GPU."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator, Sequence

import numpy as np

from tensorkiln.plan.images import TABLE_FIELDS
from tensorkiln.runtime.cuda.driver import call, cu
from tensorkiln.runtime.cuda.gpu import Gpu
from tensorkiln.runtime.cuda.memory import DeviceMemory, PinnedMemory
from tensorkiln.runtime.cuda.staging import BufferPair
from tensorkiln.runtime.cuda.streams import Event
from tensorkiln.vision.tables import Parcel, Row

ALL_CORES_BYTES = 1 << 20  # from here on, a copy is worth sharing out. Python's threads take too long to wake for it.
BAND_BYTES = 768 << 10  # on one thread, each band crosses the bus while the next is gathered
_TABLES_IN_FLIGHT = 8
_ROW = struct.Struct(f"{len(TABLE_FIELDS)}q")
_write_word = cu.cuStreamWriteValue64


class ParcelBuffers(BufferPair):
    def send(self, parcels: Sequence[Parcel], stream: int) -> list[int]:
        """Queue the copies, and give each parcel's address on the GPU. The last upload must have ended."""
        total = sum(parcel.nbytes for parcel in parcels)
        room = 1 << total.bit_length()  # batches of photos all differ, and pinning memory takes milliseconds
        address, host = self.device_address(room), self._pinned(room)
        addresses, sent, end = [], 0, 0
        for parcel in parcels:
            addresses.append(address + end)
            for nbytes in _copied(parcel, np.ndarray(parcel.shape, np.uint8, host.array, end)):
                end += nbytes
                if end - sent >= BAND_BYTES or end == total:
                    call(cu.cuMemcpyHtoDAsync, address + sent, host.address + sent, end - sent, stream)
                    sent = end
        return addresses


def _copied(parcel: Parcel, pinned: np.ndarray) -> Iterator[int]:
    """The size of each part, once it is in place."""
    if parcel.nbytes >= ALL_CORES_BYTES and parcel.copy_on_all_cores(pinned):
        yield parcel.nbytes
        return
    step = -(-len(pinned) * BAND_BYTES // parcel.nbytes)
    for first in range(0, len(pinned), step):
        band = pinned[first : first + step]
        parcel.copy(band, first)
        yield band.size


class Table:
    """It stays at one address, so that no graph needs patching. Uploads take turns among a few pinned copies.

    Its methods need the GPU's context to be current, and the stream to be behind every run that reads the table.
    """

    def __init__(self, gpu: Gpu, most_rows: int) -> None:
        nbytes = most_rows * _ROW.size
        self._device = DeviceMemory(gpu, nbytes)
        self._host = PinnedMemory(gpu, nbytes * _TABLES_IN_FLIGHT)
        self._bytes = self._host.array.data
        self._turns = itertools.cycle([(turn * nbytes, Event(gpu)) for turn in range(_TABLES_IN_FLIGHT)])
        self._stream: int | None = None  # that of the last change, unless it was interrupted
        self._rows: list[Row] = []
        self.address = self._device.address

    def send(self, rows: list[Row], stream: int) -> None:
        if stream == self._stream and rows == self._rows:
            return
        self._stream = None
        start, sent = next(self._turns)
        call(cu.cuEventSynchronize, sent.handle)
        for place, row in enumerate(rows):
            _ROW.pack_into(self._bytes, start + place * _ROW.size, *row)
        call(cu.cuMemcpyHtoDAsync, self.address, self._host.address + start, len(rows) * _ROW.size, stream)
        sent.record(stream)
        self._stream, self._rows = stream, rows

    def point_at(self, address: int, stream: int) -> bool:
        """Change only the first row's address, which needs no copy engine. False where the GPU can't do that."""
        self._stream = None
        return not _write_word(stream, self.address, address, 0)[0]
