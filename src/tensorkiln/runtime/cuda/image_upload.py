"""Takes images on the host, and the table that describes a batch, to the GPU."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Sequence
from concurrent.futures import wait

import numpy as np

from tensorkiln.plan.images import TABLE_FIELDS
from tensorkiln.runtime.cuda.driver import call, cu
from tensorkiln.runtime.cuda.gpu import Gpu
from tensorkiln.runtime.cuda.memory import DeviceMemory, PinnedMemory
from tensorkiln.runtime.cuda.staging import BufferPair, copiers
from tensorkiln.runtime.cuda.streams import Event
from tensorkiln.vision.tables import Parcel, Row

# Below this, waking another thread takes longer than the copy that it would do.
SHARE_BYTES = 768 << 10
_MOST_SHARES = 4
_TABLES_IN_FLIGHT = 8


class ParcelBuffers(BufferPair):
    def send(self, parcels: Sequence[Parcel], stream: int) -> list[int]:
        """Queue the copies, and give each parcel's address on the GPU. The last upload must have ended."""
        *starts, total = itertools.accumulate((parcel.nbytes for parcel in parcels), initial=0)
        room = 1 << total.bit_length()  # batches of photos all differ, and pinning memory takes milliseconds
        address, host = self.device_address(room), self._pinned(room)

        def pin(low: int, high: int) -> tuple[int, int]:
            """Copy the rows that start in this range of bytes, and give the range that they fill."""
            begin, end = total, 0
            for parcel, start in zip(parcels, starts, strict=True):
                if start < high and low < start + parcel.nbytes:
                    row_bytes = parcel.nbytes // parcel.shape[0]
                    first, last = (-(-min(max(at - start, 0), parcel.nbytes) // row_bytes) for at in (low, high))
                    parcel.copy(np.ndarray(parcel.shape, np.uint8, host.array, start)[first:last], first)
                    begin, end = min(begin, start + first * row_bytes), start + last * row_bytes
            return begin, end

        shares = max(min(total // SHARE_BYTES, _MOST_SHARES), 1)
        own, *others = itertools.pairwise(total * share // shares for share in range(shares + 1))
        helpers = [copiers.submit(pin, *span) for span in others]
        try:
            for begin, end in itertools.chain([pin(*own)], (helper.result() for helper in helpers)):
                if end > begin:
                    call(cu.cuMemcpyHtoDAsync, address + begin, host.address + begin, end - begin, stream)
        except BaseException:
            wait(helpers)  # they write to memory that the next run uses
            raise
        return [address + start for start in starts]


class Table:
    """It stays at one address, so that no graph needs patching. Uploads take turns among a few pinned copies."""

    def __init__(self, gpu: Gpu, most_rows: int) -> None:
        self._row = struct.Struct(f"{len(TABLE_FIELDS)}q")
        self._nbytes = most_rows * self._row.size
        self._device = DeviceMemory(gpu, self._nbytes)
        self._host = PinnedMemory(gpu, self._nbytes * _TABLES_IN_FLIGHT)
        self._bytes = self._host.array.data
        self._turns = itertools.cycle([(turn * self._nbytes, Event(gpu)) for turn in range(_TABLES_IN_FLIGHT)])
        self.address = self._device.address

    def send(self, rows: Sequence[Row], stream: int) -> None:
        """The GPU's context must be current."""
        start, sent = next(self._turns)
        call(cu.cuEventSynchronize, sent.handle)
        for place, row in enumerate(rows):
            self._row.pack_into(self._bytes, start + place * self._row.size, *row)
        call(cu.cuMemcpyHtoDAsync, self.address, self._host.address + start, len(rows) * self._row.size, stream)
        sent.record(stream)
