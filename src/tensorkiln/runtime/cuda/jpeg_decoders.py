"""Several nvJPEG decoders, which take batches as they become free, once their pictures have proved right."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Sequence
from typing import Any

from tensorkiln.errors import DeviceError
from tensorkiln.plan.images import ImagePort
from tensorkiln.runtime.cuda.gpu import Gpu
from tensorkiln.runtime.cuda.nvjpeg import Jpeg, JpegDecoder
from tensorkiln.runtime.jpeg_reader import JpegReader
from tensorkiln.vision.transform import transform_for

log = logging.getLogger(__name__)

BATCH_BYTES = 512 << 20  # for one decoder's pictures
TRIAL_AFTER = 512  # images. Starting nvJPEG takes longer than a short job.
_SAMPLES = 16
_ENCODED = (str, bytes, os.PathLike)


class JpegDecoders:
    def __init__(self, gpu: Gpu, ports: dict[str, ImagePort], batch_size: int, count: int) -> None:
        self.free: list[JpegDecoder] = []
        self.is_in_use = False
        self._gpu, self._ports, self._count = gpu, ports, count
        self._most_pixels = BATCH_BYTES // (3 * batch_size)
        self._is_tried = False
        self._seen = 0
        self._difference = 0.0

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
        if not (found := self._read(items, decoder.reader)):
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

    def _read(self, items: Sequence[Any], reader: JpegReader) -> dict[tuple[int, str], Jpeg]:
        """The plain JPEGs, by item and input."""
        sources = {}
        for name in self._ports:
            for place, item in enumerate(items):
                if isinstance(source := item.get(name) if type(item) is dict else item, _ENCODED):
                    sources[place, name] = source
        jpegs = {}
        for key, found in zip(sources, reader.read(list(sources.values())) if sources else (), strict=True):
            if found:
                start, nbytes, height, width = found
                jpegs[key] = Jpeg(start, nbytes, transform_for(self._ports[key[1]], height, width))
        return jpegs

    def new_decoder(self, items: Sequence[Any], samples: int = 1) -> JpegDecoder | None:
        """One that has proved right on a few of these, and has allocated for them. None if none is a plain JPEG."""
        reader = JpegReader(self._most_pixels)
        if not (jpegs := list(self._read(items, reader).values())):
            return None
        decoder = JpegDecoder(self._gpu, reader)
        self._difference = max(self._difference, decoder.check(jpegs, samples))
        threading.Thread(target=reader.start_process, name="tensorkiln-nvjpeg", daemon=True).start()
        return decoder

    def _try_to_open(self, items: Sequence[Any]) -> None:
        try:
            self._open(items)
        except (DeviceError, OSError) as error:
            log.info("%s %s", "nvJPEG has fewer decoders." if self.is_in_use else "JPEGs are decoded by OpenCV.", error)

    def _open(self, items: Sequence[Any]) -> None:
        for _ in range(self._count):
            if (decoder := self.new_decoder(items, 1 if self.is_in_use else _SAMPLES)) is None:
                self._seen, self._is_tried = 0, self.is_in_use
                return
            self.free.append(decoder)
            self.is_in_use = True
        log.info("nvJPEG takes batches. It differs from OpenCV by %.2f grey levels.", self._difference)
