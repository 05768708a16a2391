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
from tensorkiln.runtime.cuda.session import CudaSession
from tensorkiln.runtime.cuda.streams import is_capturing
from tensorkiln.vision.pictures import host_pictures, image_shape, listed
from tensorkiln.vision.tables import BLANK, Parcel, Placed, table_row
from tensorkiln.vision.transform import Transform, transform_for


class GpuFeeder:
    def __init__(self, port: ImagePort, batches: Batches, session: CudaSession, info: TensorInfo) -> None:
        self._port, self._batches = port, batches
        self._gpu, self._timeline, self._own = session.gpu, session.timeline, session.stream
        self._info = info
        self._table, self._parcels = Table(self._gpu, batches.most), ParcelBuffers(self._gpu)
        # Of the last call. The layout is None unless all was on the GPU.
        self._layout: Any = None
        self._addresses: list[int] = []
        self._transforms: Sequence[Transform] = ()
        self._shape = 0, len(TABLE_FIELDS)
        self._to_red = 0  # from the first array's address to the one in its row

    def feed(self, images: Any, stream: int | None) -> tuple[Any, Sequence[Transform], int]:
        images, order = listed(images, self._port)
        gpu, own = self._gpu, self._own
        switched = gpu.enter()
        try:
            if stream and stream != own:
                _refuse_capture(stream)
            arrays, on_gpu, addresses, layout = [], [], [], []
            for image in images:
                array = image_reader_for(type(image))(image, self._info, gpu.index, own)
                arrays.append(array)
                if array is not None:
                    (address, shape, ready_on, _), dtype, strides = array
                    on_gpu.append(array)
                    addresses.append(address)
                    layout.append((shape, dtype, strides, order, ready_on))
            if len(arrays) > 1 or not on_gpu:
                ready_on = self._join({view[2] for view, _, _ in on_gpu}, len(on_gpu) == len(arrays))
            stream = own if ready_on is None else ready_on
            is_known = layout == self._layout and len(on_gpu) == len(arrays)
            if not is_known or addresses != self._addresses:
                if stream and stream != own:
                    _refuse_capture(stream)
                self._layout = None
                self._timeline.follow(stream)
                # A camera's next frame differs only in its address.
                is_one = is_known and len(self._transforms) == 1
                if not (is_one and self._table.point_at(addresses[0] + self._to_red, stream)):
                    self._send(images, arrays, order, stream)
                self._layout, self._addresses = layout if len(on_gpu) == len(arrays) else None, addresses
        finally:
            if switched:
                gpu.leave()
        return Staged((self._table.address, self._shape, ready_on, on_gpu)), self._transforms, self._shape[0]

    def _join(self, streams: set[int | None], is_all_on_gpu: bool) -> int | None:
        """The one stream that all arrays are on, or else ours. None: ours, which their owners don't wait for."""
        if len(streams) == 1 and is_all_on_gpu:
            return streams.pop()
        for other in streams:
            if other is not None and other != self._own:
                _refuse_capture(other)
                self._timeline.order(other, self._own)
        return None if streams - {self._own} else self._own

    def _send(self, images: Sequence[Any], arrays: list[Strided | None], order: str | None, stream: int) -> None:
        items: list[Any] = []
        for image, array in zip(images, arrays, strict=True):
            if type(image) is Placed:
                items.append(image)
            else:
                items += host_pictures(image, order, self._port) if array is None else self._placed(array, order)
        batch = self._batches.holding(len(items))
        if places := [place for place, item in enumerate(items) if type(item) is not Placed]:
            self._timeline.last.settle()  # it may still be reading the buffers
            parcels = [Parcel(items[place], self._port) for place in places]
            for place, parcel, address in zip(places, parcels, self._parcels.send(parcels, stream), strict=True):
                items[place] = Placed(parcel.row(address), items[place].transform)
        rows, self._transforms = zip(*items, strict=True)
        self._table.send([*rows, *[BLANK] * (batch - len(rows))], stream)
        self._shape = batch, len(TABLE_FIELDS)
        if arrays[0] is not None:
            self._to_red = rows[0][0] - arrays[0][0][0]

    def _placed(self, array: Strided, order: str | None) -> list[Placed]:
        (address, shape, _, _), dtype, strides = array
        count, height, width, _, order = image_shape(shape, str(dtype), order)
        step, *inner = image_strides(shape, strides)
        transform = transform_for(self._port, height, width)
        return [Placed(table_row(address + n * step, inner, order, transform), transform) for n in range(count)]


def _refuse_capture(stream: int) -> None:
    if stream and is_capturing(stream):
        raise InputError("An engine that takes images can't be captured in a graph: it describes them on each run.")
