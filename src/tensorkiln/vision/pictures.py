"""What callers pass as images, in one form."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.plan.choices import read_choice
from tensorkiln.plan.images import COLOUR_ORDERS, ImagePort
from tensorkiln.vision.files import Encoded, decode
from tensorkiln.vision.transform import Transform, transform_for

MOST_SIDE = 1 << 20


class Picture(NamedTuple):
    pixels: np.ndarray  # uint8 [height, width, channels], with any strides
    order: str  # "rgb", "bgr" or "gray"
    transform: Transform  # from the image as it was given
    is_fitted: bool = False  # whether `pixels` have been resized and cropped already


class Ordered(NamedTuple):
    """Images, with the channel order that a call gave for arrays."""

    images: Any
    array_channels: str


def with_order(images: Any, array_channels: str | None) -> Any:
    if array_channels is None:
        return images
    return Ordered(images, read_choice("array_channels", array_channels, COLOUR_ORDERS))


def listed(images: Any, port: ImagePort) -> tuple[Sequence[Any], str | None]:
    """One image, batch array or list as a list, and the channel order of its arrays."""
    order = port.options.array_channels
    if type(images) is Ordered:
        images, order = images
    is_list = type(images) in (list, tuple)
    if is_list and not images:
        raise InputError(f"Input {port.name!r} got an empty list of images.")
    return images if is_list else (images,), order


def host_pictures(image: Any, order: str | None, port: ImagePort) -> list[Picture]:
    """One picture, or several for an array with a batch axis."""
    if type(image) is Picture:
        return [image]
    if isinstance(image, str | os.PathLike | Encoded):
        image, order = decode(image), "bgr"
    elif hasattr(image, "getbands"):  # Pillow's
        if image.mode[0] in "IF":
            raise InputError(f"Images must have 8 bits a channel, but this Pillow image has the mode {image.mode!r}.")
        try:
            image, order = image.convert("RGB"), "rgb"
        except (OSError, ValueError) as error:  # Pillow reads its file only now
            raise InputError(f"The Pillow image {getattr(image, 'filename', '')!r} can't be read: {error}") from error
    try:
        array = np.asarray(image)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"An image for {port.name!r} can't be read as an array on the host: {error}") from error
    if array.dtype.kind in "OUS" or not array.ndim:
        raise InputError(f"Expected a path, encoded bytes or an array as an image, but got {type(image).__name__}.")
    dtype = "uint8" if array.dtype.char == "B" else array.dtype.name  # the name takes microseconds
    count, height, width, channels, order = image_shape(array.shape, dtype, order)
    transform = transform_for(port, height, width)
    return [Picture(pixels, order, transform) for pixels in array.reshape(count, height, width, channels)]


def image_shape(shape: tuple[int, ...], dtype: str, order: str | None) -> tuple[int, int, int, int, str]:
    """An array's count of images, their height, width and channels, and their channel order."""
    if dtype != "uint8":
        raise InputError(
            f"Images must be uint8, from 0 to 255, but got {dtype}. The engine does the scaling and the rest itself. "
            "For floats from 0 to 1, pass (image * 255).round().astype('uint8')."
        )
    full = (1, *shape, 1) if len(shape) == 2 else (1, *shape) if len(shape) == 3 else shape
    if len(full) != 4 or full[3] not in (1, 3, 4) or 0 in full or max(full[1:3]) > MOST_SIDE:
        raise InputError(
            f"An image must have the shape (height, width) or (height, width, 1, 3 or 4), with sides from 1 to "
            f"{MOST_SIDE:,}, but has {tuple(shape)}. Pass one with its channels first as a transposed view."
        )
    count, height, width, channels = full
    if channels == 1:
        return count, height, width, channels, "gray"
    if order is None:
        raise InputError(
            "The channel order of an array is never guessed. Give array_channels='bgr' (as from OpenCV) or 'rgb' "
            "(as from Pillow), to tk.ImageInput or with the call."
        )
    return count, height, width, channels, order
