"""Images for the emulator, which checks every read against an image's own bytes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tensorkiln.plan.images import ImagePort
from tensorkiln.runtime.batches import Batches
from tensorkiln.runtime.emulator.memory import AddressSpace, Region
from tensorkiln.vision.host import all_pictures
from tensorkiln.vision.tables import BLANK, Parcel, Row, table_row
from tensorkiln.vision.transform import Transform


class EmulatorFeeder:
    """Dense images go the way of an upload. Views keep their strides, as GPU arrays do."""

    def __init__(self, port: ImagePort, batches: Batches, regions: list[Region], is_first: bool) -> None:
        """`regions` are what a run's kernels can reach by address. The feeders of one session share them."""
        self._port, self._batches, self._regions, self._is_first = port, batches, regions, is_first

    def feed(self, images: Any, stream: int | None) -> tuple[Any, Sequence[Transform], int]:
        pictures = all_pictures(images, self._port)
        batch = self._batches.holding(len(pictures))
        if self._is_first:
            self._regions.clear()
        rows = [self._place(Parcel(picture, self._port)) for picture in pictures]
        table = np.array(rows + [BLANK] * (batch - len(rows)), np.int64)
        return table, [picture.transform for picture in pictures], batch

    def _place(self, parcel: Parcel) -> Row:
        label, address = f"image {len(self._regions)}", AddressSpace.address_of(len(self._regions))
        pixels = parcel.pixels
        if pixels.flags.c_contiguous:
            dense = np.empty(parcel.shape, np.uint8)
            parcel.copy(dense, 0)
            self._regions.append(Region(label, dense.ravel(), False))
            return parcel.row(address)
        spans = [(size - 1) * stride for size, stride in zip(pixels.shape, pixels.strides, strict=True)]
        start = -sum(span for span in spans if span < 0)
        data, marks = np.zeros((2, sum(map(abs, spans)) + 1), np.uint8)
        as_strided(data[start:], pixels.shape, pixels.strides)[...] = pixels
        as_strided(marks[start:], pixels.shape, pixels.strides)[...] = 1  # the gaps count as never written
        self._regions.append(Region(label, data, False, marks, 1))
        return table_row(address + start, pixels.strides, parcel.order, parcel.transform)
