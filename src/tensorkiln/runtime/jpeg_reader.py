"""Reads a batch of JPEG files in another process, into memory that both share.

A thread gives up the GIL three times for each file. Among busy threads, that takes longer than the GPU's decoding.
"""

from __future__ import annotations

import functools
import logging
import mmap
import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.runtime.workers import Worker, WorkerDied
from tensorkiln.vision.files import read_bytes
from tensorkiln.vision.jpeg import plain_size

log = logging.getLogger(__name__)

_ROOM = 128 << 20  # only the pages that are written take memory
_ALIGNMENT = 64

# Where a file starts in the shared memory, its length, and the picture's height and width. None if it is left out.
Found = tuple[int, int, int, int] | None


class JpegReader:
    """For one thread at a time."""

    def __init__(self, most_pixels: int) -> None:
        self._most_pixels = most_pixels
        self._descriptor = os.memfd_create("tensorkiln-jpegs")
        weakref.finalize(self, os.close, self._descriptor)
        os.ftruncate(self._descriptor, _ROOM)
        self.pages = mmap.mmap(self._descriptor, _ROOM)
        self.address = np.frombuffer(self.pages, np.uint8).ctypes.data
        self._worker = Worker(descriptors=[self._descriptor])
        weakref.finalize(self, self._worker.close)
        self.uses_process = False

    def start_process(self) -> None:
        """Returns when it is ready. Until then, and if it can't start, files are read here."""
        self.uses_process = self._ask([]) is not None

    def read(self, sources: Sequence[Any]) -> list[Found]:
        """The plain JPEGs among these paths and encoded files. They stay in `pages` until the next call."""
        if self.uses_process and bytes not in map(type, sources):
            if (found := self._ask(list(map(os.path.expanduser, sources)))) is not None:
                return found
            self.uses_process = False
        return _read_into(self.pages, sources, self._most_pixels)

    def _ask(self, paths: list[str]) -> list[Found] | None:
        try:
            arguments = self._descriptor, os.getcwd(), paths, self._most_pixels  # noqa: PTH109
            return list(self._worker.call(f"{__name__}:_read_in_worker", *arguments))
        except (WorkerDied, OSError) as error:
            log.info("JPEG files are read by this process. %s", error)
            return None


@functools.cache
def _shared_pages(descriptor: int) -> mmap.mmap:
    return mmap.mmap(descriptor, 0)


def _read_in_worker(descriptor: int, folder: str, paths: list[str], most_pixels: int) -> list[Found]:
    os.chdir(folder)
    return _read_into(_shared_pages(descriptor), paths, most_pixels)


def _read_into(pages: mmap.mmap, sources: Sequence[Any], most_pixels: int) -> list[Found]:
    found: list[Found] = []
    start = 0
    for source in sources:
        try:
            data = source if isinstance(source, bytes) else read_bytes(source)
        except InputError:
            data = b""  # it is reported when OpenCV's threads get to it
        size, end = plain_size(data), start + len(data)
        if size is None or size[0] * size[1] > most_pixels or end > len(pages):
            found.append(None)
            continue
        pages[start:end] = data
        found.append((start, len(data), *size))
        start = end + -end % _ALIGNMENT
    return found
