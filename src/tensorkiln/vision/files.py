"""Finds and decodes image and video files."""

from __future__ import annotations

import importlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.vision.jpeg import is_cut

IMAGE_ENDINGS = frozenset(
    f".{ending}"
    for ending in "avif bmp gif heic heif jfif jp2 jpe jpeg jpg pbm pgm png pnm ppm tif tiff webp".split()  # noqa: SIM905
)
# Netpbm files of floats, or with another white than 255 or 65535. OpenCV would give them as nearly black.
_UNSCALED = re.compile(rb"P[Ff]\s|P[56](?:(?:\s|#.*\n)+\d+){2}(?:\s|#.*\n)+(?!255\s|65535\s)\d")
_FIRST_READ_BYTES = 127 << 10  # from 128 KiB, malloc asks the system for new pages

FilePath = str | os.PathLike[str]
Encoded = bytes | bytearray | memoryview


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(f"This needs the module {name}. Install it with: pip install 'tensorkiln[images]'") from error


def image_files(folder: FilePath) -> list[Path]:
    """The images in a folder and those below it, sorted. Hidden files and folders are left out."""

    def refuse(error: OSError) -> None:
        raise InputError(f"The folder {error.filename!r} can't be read: {error.strerror}.") from error

    def is_new(path: Path) -> bool:
        """Links are followed, but never upwards, and to no folder twice."""
        target = path.resolve()
        if not path.is_symlink():
            return target not in trees
        if any(map(target.is_relative_to, trees)) or trees[0].is_relative_to(target):
            return False
        trees.append(target)
        return True

    found, top = [], Path(folder).expanduser()
    trees = [top.resolve()]
    for parent, folders, names in os.walk(top, onerror=refuse, followlinks=True):
        folders[:] = [name for name in sorted(folders) if not name.startswith(".") and is_new(Path(parent, name))]
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        found += [path for path in paths if path.suffix.lower() in IMAGE_ENDINGS]
    if not found:
        raise InputError(f"The folder {os.fspath(folder)!r} has no images, such as .jpg or .png files.")
    return found


def read_bytes(path: FilePath) -> bytes:
    # Fewer system calls than `open`. Each one passes the GIL around among all decoding threads.
    try:
        descriptor = os.open(os.path.expanduser(path), os.O_RDONLY | getattr(os, "O_BINARY", 0))  # noqa: PTH111
        try:
            data = os.read(descriptor, _FIRST_READ_BYTES)
            if len(data) == _FIRST_READ_BYTES:
                data += os.read(descriptor, max(os.fstat(descriptor).st_size - len(data), 0))
            return data
        finally:
            os.close(descriptor)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"The image {os.fspath(path)!r} can't be read: {reason}.") from error


def decode(source: FilePath | Encoded) -> np.ndarray:
    """Upright 8-bit BGR, without alpha."""
    cv2 = library("cv2")
    data = bytes(source) if isinstance(source, Encoded) else read_bytes(source)
    if _UNSCALED.match(data):
        reason = "its values have neither 8 nor 16 bits"
    elif is_cut(data):
        reason = "it is damaged: it is cut short"
    else:
        reason = "it is damaged, too large, or in an unknown format"
        with suppress(cv2.error):
            if (pixels := cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)) is not None:
                return np.asarray(pixels)
    label = f"given as {len(source)} bytes" if isinstance(source, Encoded) else repr(os.fspath(source))
    raise InputError(f"The image {label} can't be decoded: {reason}.")


class Video:
    """A video file's frames, as BGR arrays. `frames` is the count that the file states, if any."""

    ENDINGS = frozenset([".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ts", ".webm", ".wmv"])

    def __init__(self, path: FilePath) -> None:
        file = Path(path).expanduser()
        self._file, self._label = file.resolve(), repr(os.fspath(path))
        self._counts_frames = file.suffix.lower() in (".avi", ".m4v", ".mov", ".mp4")  # the others only estimate
        self.frames = max(int(self._open().get(library("cv2").CAP_PROP_FRAME_COUNT)), 0) or None

    def __iter__(self) -> Iterator[np.ndarray]:
        capture, count = self._open(), 0
        while (frame := capture.read()[1]) is not None:
            count += 1
            yield frame
        capture.release()
        if not count or (self._counts_frames and count < 0.9 * (self.frames or 0) - 2):
            raise InputError(f"The video {self._label} is damaged: it ends after {count} of {self.frames} frames.")

    def _open(self) -> Any:
        cv2 = library("cv2")
        # Anything but a file could be a URL, which FFmpeg would open.
        if not (self._file.is_file() and (capture := cv2.VideoCapture(str(self._file), cv2.CAP_FFMPEG)).isOpened()):
            raise InputError(f"The video {self._label} can't be read: it is missing, damaged, or in an unknown format.")
        return capture
