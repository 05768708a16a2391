"""Several nvJPEG decoders, which take batches as they become free, once their pictures have proved right."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Sequence
from typing import Any

from tensorkiln.errors import DeviceError, InputError
from tensorkiln.plan.images import ImagePort
from tensorkiln.runtime.cuda.gpu import Gpu
from tensorkiln.runtime.cuda.nvjpeg import JpegDecoder
from tensorkiln.vision.files import read_bytes
from tensorkiln.vision.jpeg import Jpeg, plain_size
from tensorkiln.vision.transform import transform_for

log = logging.getLogger(__name__)

BATCH_BYTES = 512 << 20  # for one decoder's pictures
TRIAL_AFTER = 512  # images. Starting nvJPEG takes longer than a short job.
_ENCODED = (str, bytes, os.PathLike)


class JpegDecoders:
    def __init__(self, gpu: Gpu, ports: dict[str, ImagePort], batch_size: int, count: int) -> None:
        self.free: list[JpegDecoder] = []
        self.is_in_use = False
        self._gpu, self._ports, self._count = gpu, ports, count
        self._most_pixels = BATCH_BYTES // (3 * batch_size)
        self._is_tried = False
        self._seen = 0

    def consider(self, items: Sequence[Any], at_once: bool) -> None:
        """See a batch go by, and in time try nvJPEG on one: beside the job, or `at_once`, which raises its errors."""
        self._seen += len(items)
        if self._is_tried or not (at_once or self._seen >= TRIAL_AFTER):
            return
        self._is_tried = True
        if at_once:
            self._open(items)
        else:
            threading.Thread(target=self._try_to_open, args=(items,), name="tensorkiln-nvjpeg").start()

    def decoded(self, items: Sequence[Any], decoder: JpegDecoder) -> Sequence[Any]:
        """The items, with their plain JPEGs on the GPU. If nvJPEG fails on any, they are all left as they are."""
        if not (found := self._plain_jpegs(items)):
            return items
        try:
            pictures = decoder.decode(list(found.values()))
        except DeviceError as error:
            log.debug("A batch is left to OpenCV: %s", error)
            return items
        items = list(items)
        for (place, name), placed in zip(found, pictures, strict=True):
            items[place] = {**items[place], name: placed} if type(items[place]) is dict else placed
        return items

    def _plain_jpegs(self, items: Sequence[Any]) -> dict[tuple[int, str], Jpeg]:
        """By item and input."""
        found = {}
        for name, port in self._ports.items():
            for place, item in enumerate(items):
                source = item.get(name) if type(item) is dict else item
                if not isinstance(source, _ENCODED):
                    continue
                try:
                    data = source if isinstance(source, bytes) else read_bytes(source)
                except InputError:
                    continue  # it is reported when OpenCV's threads get to it
                if (size := plain_size(data)) and size[0] * size[1] <= self._most_pixels:
                    found[place, name] = Jpeg(data, source, transform_for(port, *size))
        return found

    def _try_to_open(self, items: Sequence[Any]) -> None:
        try:
            self._open(items)
        except DeviceError as error:
            log.info("%s %s", "nvJPEG has fewer decoders." if self.is_in_use else "JPEGs are decoded by OpenCV.", error)

    def _open(self, items: Sequence[Any]) -> None:
        if not (jpegs := list(self._plain_jpegs(items).values())):
            self._seen, self._is_tried = 0, False
            return
        for number in range(self._count):
            decoder = JpegDecoder(self._gpu)
            # The check also makes it allocate, before a batch has to wait for that.
            difference = decoder.check(jpegs, 1 if number else 16)
            self.free.append(decoder)
            if not number:
                self.is_in_use = True
                log.info("nvJPEG takes batches. It differs from OpenCV by %.2f grey levels.", difference)
