"""Preprocessing on the host, by OpenCV and Pillow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.plan.dtypes import numpy_dtype
from tensorkiln.plan.images import ImageInput, ImagePort, image_port
from tensorkiln.vision.files import library
from tensorkiln.vision.pictures import Picture, host_pictures, listed, with_order
from tensorkiln.vision.transform import Transform, bilinear_taps, visible

# A crop of a very thin image keeps a sliver of the resized one, which is then not worth making.
_MOST_WASTE = 64


def preprocess(
    images: Any, options: ImageInput, shape: Sequence[Any], dtype: Any = "float32", array_channels: str | None = None
) -> tuple[np.ndarray, list[Transform]]:
    """The tensor for a model input of this shape and type, and each image's transform. The batch size is ignored."""
    if not isinstance(options, ImageInput):
        raise InputError(f"Expected options as a tk.ImageInput, but got {options!r}.")
    try:
        type_name = (numpy_dtype(dtype) if isinstance(dtype, str) else np.dtype(dtype)).name
    except TypeError:
        raise InputError(f"Expected dtype as a NumPy type or its name, but got {dtype!r}.") from None
    port = image_port("images", options, shape, type_name)
    pictures = all_pictures(with_order(images, array_channels), port)
    return to_tensor(pictures, port, len(pictures)), [picture.transform for picture in pictures]


def all_pictures(images: Any, port: ImagePort) -> list[Picture]:
    images, order = listed(images, port)
    return [picture for image in images for picture in host_pictures(image, order, port)]


def to_tensor(pictures: Sequence[Picture], port: ImagePort, batch: int) -> np.ndarray:
    """Places beyond the pictures are all padding."""
    options, dtype = port.options, numpy_dtype(port.dtype)
    tensor = np.empty(port.shape(batch), np.float32)
    planes = tensor.transpose(0, 3, 1, 2) if port.channels_last else tensor
    gains, offsets = (np.array(numbers, np.float32)[:, None, None] for numbers in options.gains_and_offsets())
    padding = np.array(options.pad, np.float32)[:, None, None] * gains + offsets
    planes[len(pictures) :] = padding
    for place, picture in enumerate(pictures):
        pixels, order, transform, _ = fitted(picture, port)
        height, width, _ = pixels.shape
        if (height, width) != (port.height, port.width):
            planes[place] = padding
        top, left = max(transform.top, 0), max(transform.left, 0)
        inside = planes[place, :, top : top + height, left : left + width]
        levels = pixels.transpose(2, 0, 1)[:3]
        inside[...] = levels if order == options.model_channels else levels[::-1]
        inside *= gains
        inside += offsets
    if dtype.kind in "iu":
        tensor = np.clip(np.rint(tensor), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return tensor.astype(dtype, copy=False)


def fitted(picture: Picture, port: ImagePort) -> Picture:
    """Resized and cropped, and grey if the model is."""
    if picture.is_fitted:
        return picture
    pixels, order, transform, _ = picture
    if port.options.channels == 1 and order != "gray":
        cv2 = library("cv2")
        pixels, order = cv2.cvtColor(pixels, getattr(cv2, f"COLOR_{order.upper()}2GRAY"))[..., None], "gray"
    rows = visible(transform.top, transform.resized_height, port.height)
    columns = visible(transform.left, transform.resized_width, port.width)
    size = transform.resized_width, transform.resized_height
    if size == (transform.width, transform.height):
        pixels = pixels[rows.start : rows.stop, columns.start : columns.stop]
    elif port.options.antialias:
        pixels = _antialiased(pixels, transform, rows, columns, str(port.options.antialias))
    elif size[0] * size[1] > _MOST_WASTE * len(rows) * len(columns):
        pixels = _bilinear_part(pixels, transform, rows, columns)
    else:
        pixels = library("cv2").resize(pixels, size)[rows.start : rows.stop, columns.start : columns.stop]
    return Picture(pixels.reshape(len(rows), len(columns), -1), order, transform, True)


def _antialiased(pixels: np.ndarray, transform: Transform, rows: range, columns: range, kind: str) -> np.ndarray:
    pillow = library("PIL.Image")
    image = pillow.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else np.ascontiguousarray(pixels[..., :3]))
    size, method = (transform.resized_width, transform.resized_height), pillow.Resampling[kind.upper()]
    box = columns.start, rows.start, columns.stop, rows.stop
    if size[0] * size[1] <= _MOST_WASTE * len(rows) * len(columns):
        return np.asarray(image.resize(size, method).crop(box))
    return np.asarray(image.resize((len(columns), len(rows)), method, tuple(_in_source(box, transform))))


def _in_source(box: tuple[int, ...], transform: Transform) -> np.ndarray:
    return transform.boxes_to_source(np.add(box, (transform.left, transform.top) * 2))


def _bilinear_part(pixels: np.ndarray, transform: Transform, rows: range, columns: range) -> np.ndarray:
    above, below, down = bilinear_taps(rows, transform.height, transform.resized_height)
    before, after, across = bilinear_taps(columns, transform.width, transform.resized_width)
    upper, lower = (
        pixels[np.ix_(taps, before)] * (1 - across[:, None]) + pixels[np.ix_(taps, after)] * across[:, None]
        for taps in (above, below)
    )
    return np.asarray(np.rint(upper + (lower - upper) * down[:, None, None]), np.uint8)
