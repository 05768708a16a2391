"""Several nvJPEG decoders, which take batches as they become free, once their pictures have proved right."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

from tensorkiln.errors import DeviceError
from tensorkiln.plan.images import ImagePort
from tensorkiln.runtime.cuda.gpu import Gpu
from tensorkiln.runtime.cuda.nvjpeg import Handle, Jpeg, JpegDecoder
from tensorkiln.runtime.jpeg_reader import JpegReader
from tensorkiln.vision.transform import transform_for

log = logging.getLogger(__name__)

BATCH_BYTES = 512 << 20  # for one decoder's pictures
TRIAL_AFTER = 512  # images. Starting nvJPEG takes longer than a short job.
_SAMPLES = 16
_THREAD_NAME = "tensorkiln-nvjpeg"
_ENCODED = (str, bytes, os.PathLike)


class JpegDecoders:
    def __init__(self, gpu: Gpu, ports: dict[str, ImagePort], batch_size: int, count: int) -> None:
        self.free: list[JpegDecoder] = []
        self.is_starting = self.is_in_use = False
        self.changed = threading.Condition()  # guards those three
        self._gpu, self._ports, self._count = gpu, ports, count
        self._most_pixels = BATCH_BYTES // (3 * batch_size)
        self._is_tried = False
        # What the other decoders start from. They wait for another batch, so a job that has ended pays nothing.
        self._others: list[tuple[Sequence[Any], int, Handle]] = []
        self._seen = 0
        self._difference = 0.0

    def hurry(self) -> None:
        """Try nvJPEG on the next batch."""
        self._seen = TRIAL_AFTER

    def consider(self, items: Sequence[Any], at_once: bool) -> None:
        """See a batch go by, and in time try nvJPEG on one: beside the job, or `at_once`, which raises its errors."""
        self._seen += len(items)
        if not self._is_tried and (at_once or self._seen >= TRIAL_AFTER):
            self._is_tried = self.is_starting = True
            if at_once:
                self._open_first(items)
            else:
                _beside("JPEGs are decoded by OpenCV.", self._open_first, items)
        while self._others:
            _beside("nvJPEG has fewer decoders.", self._add_decoder, *self._others.pop())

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

    def _open_first(self, items: Sequence[Any]) -> None:
        """It starts alone, since it may be all that a job gets to use. The others then start side by side."""
        try:
            if (handle := self._add_decoder(items, _SAMPLES)) is None:
                self._seen, self._is_tried = 0, False
                return
            self._others = [(items, 1, handle)] * (self._count - 1)
            log.info("nvJPEG takes batches. It differs from OpenCV by %.2f grey levels.", self._difference)
        finally:
            with self.changed:
                self.is_starting = False
                self.changed.notify()

    def _add_decoder(self, items: Sequence[Any], samples: int, handle: Handle | None = None) -> Handle | None:
        """One that has proved right on a few of these, and has allocated for them. None if none is a plain JPEG."""
        reader = JpegReader(self._most_pixels)
        if not (jpegs := list(self._read(items, reader).values())):
            return None
        handle = handle or Handle(self._gpu)
        decoder = JpegDecoder(handle, reader)
        self._difference = max(decoder.check(jpegs, samples), self._difference)
        with self.changed:
            self.free.append(decoder)
            self.is_in_use = True
            self.changed.notify()
        threading.Thread(target=reader.start_process, name=_THREAD_NAME, daemon=True).start()
        return handle


def _beside(on_failure: str, function: Callable[..., object], *arguments: Any) -> None:
    def run() -> None:
        try:
            function(*arguments)
        except (DeviceError, OSError) as error:
            log.info("%s %s", on_failure, error)

    threading.Thread(target=run, name=_THREAD_NAME).start()
