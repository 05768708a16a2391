"""Describes images to the preprocessing kernel, and tells which of their bytes it needs."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tensorkiln.plan.images import TABLE_FIELDS, ImagePort
from tensorkiln.vision.pictures import Picture
from tensorkiln.vision.transform import Transform, bilinear_taps, fixed_scale, visible

Row = tuple[int, ...]
BLANK: Row = (0,) * len(TABLE_FIELDS)


class Placed(NamedTuple):
    """A picture that is on the device already."""

    row: Row
    transform: Transform


def table_row(address: int, strides: Sequence[int], order: str, transform: Transform, packed_rows: int = 0) -> Row:
    """For an image at `address`, with these strides in bytes for rows, columns and channels."""
    row_step, column_step, channel_step = strides
    if order == "bgr":
        address, channel_step = address + 2 * channel_step, -channel_step
    height, width, down, across = transform.height, transform.width, transform.resized_height, transform.resized_width
    steps = row_step, column_step, 0 if order == "gray" else channel_step
    scales = fixed_scale(height, down), fixed_scale(width, across)
    return address, *steps, packed_rows, height, width, *scales, down, across, transform.top, transform.left


class Parcel:
    """What the device needs of a picture on the host: `pixels`, or only their `rows`."""

    __slots__ = ("nbytes", "order", "packed_rows", "period", "pixels", "rows", "shape", "transform")

    def __init__(self, picture: Picture, port: ImagePort) -> None:
        pixels, order, transform, is_fitted = picture
        height, width, channels = pixels.shape
        if is_fitted:
            transform = Transform(width, height, width, height, max(transform.left, 0), max(transform.top, 0))
        if channels == 3 and pixels.strides[2] == -1:  # image[..., ::-1], which NumPy would copy byte by byte
            pixels, order = pixels[..., ::-1], order[::-1]
        self.pixels, self.order, self.transform = pixels, order, transform
        self.rows: np.ndarray | None = None
        self.packed_rows, self.period = 0, 1
        if not port.options.antialias and height > transform.resized_height:
            sampled = _sampled_rows(height, transform.resized_height, transform.top, port.height)
            self.rows, self.packed_rows, self.period = sampled
        self.shape = height if self.rows is None else len(self.rows), width, channels
        self.nbytes = self.shape[0] * width * channels

    def row(self, address: int) -> Row:
        """The table's row, for a dense copy at `address`."""
        _, width, channels = self.shape
        return table_row(address, (width * channels, channels, 1), self.order, self.transform, self.packed_rows)

    def copy(self, destination: np.ndarray, start: int) -> None:
        """Fill `destination` with the rows from `start` on."""
        band = slice(start, start + len(destination))
        if self.rows is None:
            destination[...] = self.pixels[band]
        elif self.pixels.flags.c_contiguous:
            self.pixels.take(self.rows[band], 0, destination, "clip")  # the default mode copies twice
        else:
            destination[...] = self.pixels[self.rows[band]]

    def copy_on_all_cores(self, destination: np.ndarray) -> bool:
        """Fill all of `destination`, where the program uses OpenCV and the rows are evenly spaced. Call `row` after it.

        OpenCV's threads need no GIL and stay awake between frames. It shares out no plain copy, but a swap of red
        and blue is as fast, and the kernel reads either order.
        """
        cv2 = sys.modules.get("cv2")
        if not (cv2 and self.period and self.pixels.strides[1:] == (3, 1) and self.shape[2] == 3):
            return False
        firsts = [0] if self.rows is None else self.rows[: self.packed_rows].tolist()
        for place, first in enumerate(firsts):
            part = destination[place :: len(firsts)]
            cv2.cvtColor(self.pixels[first :: self.period][: len(part)], cv2.COLOR_BGR2RGB, part)
        self.order = self.order[::-1]
        return True


@lru_cache(maxsize=1024)
def _sampled_rows(height: int, resized: int, top: int, room: int) -> tuple[np.ndarray | None, int, int]:
    """The rows that bilinear sampling reads, if fewer than all; how many for each resized row; their period, or 0."""
    above, below, shares = bilinear_taps(visible(top, resized, room), height, resized)
    taps = np.stack([above, below], 1) if shares.any() else above[:, None]
    if taps.size >= height:
        return None, 0, 1
    steps = np.unique(np.diff(taps, axis=0))
    return taps.ravel(), taps.shape[1], int(steps[0]) if len(steps) == 1 else 0
