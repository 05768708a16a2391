"""Where an image lies in the model's input, and the way back."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.plan.images import ImagePort

_ONE = 1 << 32


@dataclass(frozen=True)
class Transform:
    """An image of `width` by `height` was resized, and put with its corner at (`left`, `top`) of the model's input."""

    width: int
    height: int
    resized_width: int
    resized_height: int
    left: int
    top: int

    def points_to_source(self, xy: Any) -> np.ndarray:
        """Points [..., 2] in pixels of the model's input, as pixels of the image. (0, 0) is the outer corner."""
        factors = self.width / self.resized_width, self.height / self.resized_height
        return (_coordinates(xy, 2, "points") - (self.left, self.top)) * factors

    def boxes_to_source(self, xyxy: Any, clip: bool = True) -> np.ndarray:
        """The same for boxes [..., 4] of left, top, right and bottom. They are cut off at the image's edges."""
        boxes = _coordinates(xyxy, 4, "boxes")
        corners = self.points_to_source(boxes.reshape(-1, 2))
        return (np.clip(corners, 0, (self.width, self.height)) if clip else corners).reshape(boxes.shape)


def transform_for(port: ImagePort, height: int, width: int) -> Transform:
    options = port.options
    return _transform(height, width, port.height, port.width, options.resize, options.align, options.crop_fraction)


@lru_cache(maxsize=4096)
def _transform(height: int, width: int, rows: int, columns: int, resize: str, align: str, fraction: float) -> Transform:
    if resize == "stretch":
        return Transform(width, height, columns, rows, 0, 0)
    if resize == "letterbox":
        ratio = min(rows / height, columns / width)
        down, across = max(round(height * ratio), 1), max(round(width * ratio), 1)
        left, top = ((columns - across) // 2, (rows - down) // 2) if align == "center" else (0, 0)
        return Transform(width, height, across, down, left, top)
    # Rounded as torchvision's Resize and CenterCrop do.
    down, across = int(rows / fraction + 1e-6), int(columns / fraction + 1e-6)
    if down * width >= across * height:
        across = down * width // height
    else:
        down = across * height // width
    return Transform(width, height, across, down, -round((across - columns) / 2), -round((down - rows) / 2))


def visible(offset: int, resized: int, room: int) -> range:
    """Along one axis, the resized image's pixels that fall inside the model's input."""
    return range(max(-offset, 0), min(resized, room - offset))


def fixed_scale(size: int, resized: int) -> int:
    """In fixed point, so that the host and the kernel agree exactly on the pixels that are read."""
    return size * _ONE // resized


def bilinear_taps(pixels: range, size: int, resized: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For pixels of the resized image along one axis: the two source pixels, and the second one's weight."""
    centres = (2 * np.arange(pixels.start, pixels.stop, dtype=np.int64) + 1) * fixed_scale(size, resized) >> 1
    first, rest = np.divmod(np.maximum(centres - _ONE // 2, 0), _ONE)
    return first, np.minimum(first + 1, size - 1), rest / _ONE


def _coordinates(values: Any, count: int, what: str) -> np.ndarray:
    array = np.asarray(values.cpu() if hasattr(values, "cpu") else values, np.float64)
    if array.shape == (0,):
        return array.reshape(0, count)
    if array.shape[-1:] != (count,):
        raise InputError(f"Expected {what} with {count} numbers on the last axis, but got the shape {array.shape}.")
    return array
