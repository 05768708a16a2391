"""Tells the JPEGs that are cut short, and those that a GPU's decoder shows just as OpenCV does."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator

_START, _END = b"\xff\xd8", b"\xff\xd9"
_BASELINE, _HUFFMAN, _SCAN, _QUANTIZERS, _RESTARTS, _EXIF, _ADOBE, _COMMENT = b"\xc0\xc4\xda\xdb\xdd\xe1\xee\xfe"
_HARMLESS = frozenset([_HUFFMAN, _QUANTIZERS, _RESTARTS, _COMMENT, *range(0xE0, 0xF0)]) - {_ADOBE}
# 8 bits; Y, Cb and Cr; sampled as 4:4:4, 4:2:2 or 4:2:0.
_PLAIN_FRAME = re.compile(rb"\x08(....)\x03\x01[\x11\x21\x22].\x02\x11.\x03\x11.", re.DOTALL)
# Anything like EXIF's orientation tag, in either byte order, with a value other than "upright".
_TURNED = re.compile(rb"\x01\x12\0(?!\x03\0\0\0\x01\0\x01)[\x01-\x0c]|\x12\x01(?!\x03\0\x01\0\0\0\x01\0)[\x01-\x0c]\0")
_SIDES = range(64, 8193)


def is_cut(data: bytes) -> bool:
    """Whether it is a JPEG with no end. OpenCV 4 would fill the rest of the picture with whatever is at hand."""
    if not data.startswith(_START) or data.endswith(_END):
        return False
    # A thumbnail before the picture has an end of its own, and a phone may add a video after it.
    return any(marker == _SCAN and data.find(_END, end) < 0 for marker, _, end in _segments(data))


def plain_size(data: bytes) -> tuple[int, int] | None:
    """Height and width, for a whole, upright, baseline colour JPEG in one scan. None for all else."""
    if not (data.startswith(_START) and data.endswith(_END)):
        return None
    size = None
    for marker, start, end in _segments(data):
        if marker == _SCAN:
            return size if data[start] == 3 else None
        if marker == _BASELINE and not size and (frame := _PLAIN_FRAME.fullmatch(data, start, end)):
            size = struct.unpack(">HH", frame[1])
            if size[0] not in _SIDES or size[1] not in _SIDES:
                return None
        elif marker not in _HARMLESS or (marker == _EXIF and _TURNED.search(data, start, end)):
            return None
    return None


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """The marker of each up to the first scan, and where its contents start and end."""
    at, marker = len(_START), None
    while marker != _SCAN and at + 5 < len(data) and data[at] == 0xFF:
        marker, start, at = data[at + 1], at + 4, at + 2 + (data[at + 2] << 8 | data[at + 3])
        yield marker, start, at
