"""Turns a batch of images, wherever they are, into the table that the preprocessing kernel reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln.errors import InputError
from tensorkiln.plan.images import TABLE_FIELDS, ImagePort
from tensorkiln.plan.signature import TensorInfo
from tensorkiln.runtime.batches import Batches
from tensorkiln.runtime.cuda.foreign import Staged, Strided
from tensorkiln.runtime.cuda.foreign_images import image_reader_for, image_strides
from tensorkiln.runtime.cuda.image_upload import ParcelBuffers, Table
from tensorkiln.runtime.cuda.nvjpeg import JpegBuffers
from tensorkiln.runtime.cuda.session import CudaSession
from tensorkiln.runtime.cuda.streams import is_capturing
from tensorkiln.vision.jpeg import Jpeg
from tensorkiln.vision.pictures import Picture, host_pictures, image_shape, listed
from tensorkiln.vision.tables import BLANK, Parcel, Row, table_row
from tensorkiln.vision.transform import Transform, transform_for

# Where a GPU image lies: its address, strides, channel order and transform.
Located = tuple[int, tuple[int, ...], str, Transform]


class GpuFeeder:
    def __init__(self, port: ImagePort, batches: Batches, session: CudaSession, info: TensorInfo) -> None:
        self._port, self._batches = port, batches
        self._gpu, self._timeline, self._own = session.gpu, session.timeline, session.stream
        self._info = info
        self._table = Table(self._gpu, batches.most)
        self._parcels, self._jpegs = ParcelBuffers(self._gpu), JpegBuffers(self._gpu)
        self._sent: tuple[int, list[Row]] | None = None  # the table on the GPU, and the stream that it went on
        self._last: tuple[Any, Sequence[Transform], int] = None, (), 0  # the last call, if all was on the GPU

    def feed(self, images: Any, stream: int | None) -> tuple[Any, Sequence[Transform], int]:
        images, order = listed(images, self._port)
        gpu, own = self._gpu, self._own
        switched = gpu.enter()
        try:
            if stream and stream != own:
                _refuse_capture(stream)
            arrays = [image_reader_for(type(image))(image, self._info, gpu.index, own) for image in images]
            on_gpu = [array for array in arrays if array is not None]
            streams = {view[2] for view, _, _ in on_gpu}
            # The one stream that all arrays are on, or else ours. None: ours, which their owners don't wait for.
            ready_on = next(iter(streams)) if len(streams) == 1 and len(on_gpu) == len(arrays) else own
            if ready_on == own and streams - {own}:
                ready_on = None
                for other in filter(lambda other: other not in (None, own), streams):
                    _refuse_capture(other)
                    self._timeline.order(other, own)  # type: ignore[arg-type]
            # A camera or an allocator offers the same few buffers again and again.
            key = order, ready_on, [(view[0], view[1], dtype, strides) for view, dtype, strides in on_gpu]
            if key != self._last[0] or len(on_gpu) < len(arrays):
                self._last = None, (), 0
                transforms, batch = self._send(images, arrays, order, own if ready_on is None else ready_on)
                self._last = key if len(on_gpu) == len(arrays) else None, transforms, batch
        finally:
            if switched:
                gpu.leave()
        _, transforms, batch = self._last
        return Staged((self._table.address, (batch, len(TABLE_FIELDS)), ready_on, on_gpu)), transforms, batch

    def _send(
        self, images: Sequence[Any], arrays: list[Strided | None], order: str | None, stream: int
    ) -> tuple[Sequence[Transform], int]:
        items: list[Any] = []
        for image, array in zip(images, arrays, strict=True):
            if array is not None:
                items += self._located(array, order)
            else:
                items += [image] if type(image) is Jpeg else host_pictures(image, order, self._port)
        batch = self._batches.holding(len(items))
        transforms = tuple(item[3] if type(item) is tuple else item.transform for item in items)
        if stream != self._own:
            _refuse_capture(stream)
        if None in arrays:
            self._timeline.last.settle()  # it may still be reading the buffers
            rows = self._upload(items, stream)
        else:
            rows = [table_row(*item) for item in items]
        rows += [BLANK] * (batch - len(rows))
        if self._sent != (stream, rows):
            self._sent = None
            self._timeline.last.event.hold_back(stream)
            self._table.send(rows, stream)
            self._sent = stream, rows
        return transforms, batch

    def _located(self, array: Strided, order: str | None) -> list[Located]:
        (address, shape, _, _), dtype, strides = array
        count, height, width, _, order = image_shape(shape, str(dtype), order)
        step, *inner = image_strides(shape, strides)
        transform = transform_for(self._port, height, width)
        return [(address + place * step, tuple(inner), order, transform) for place in range(count)]

    def _upload(self, items: list[Any], stream: int) -> list[Row]:
        if places := [place for place, item in enumerate(items) if type(item) is Jpeg]:
            decoded = self._jpegs.decode([items[place] for place in places], stream)
            for number, place in enumerate(places):
                jpeg = items[place]
                items[place] = (*decoded[number], "rgb", jpeg.transform) if decoded else jpeg.picture()
        parcels = {place: Parcel(item, self._port) for place, item in enumerate(items) if type(item) is Picture}
        addresses = dict(zip(parcels, self._parcels.send(list(parcels.values()), stream), strict=True))
        return [
            parcels[place].row(addresses[place]) if place in parcels else table_row(*item)
            for place, item in enumerate(items)
        ]


def _refuse_capture(stream: int | None) -> None:
    if stream and is_capturing(stream):
        raise InputError("An engine that takes images can't be captured in a graph: it describes them on each run.")
