"""How images become a model's input, as plain data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from tensorkiln.errors import InputError
from tensorkiln.plan.choices import read_choice

COLOUR_ORDERS = ("rgb", "bgr")
# What a kernel knows of each image: one row of int64. A row of zeros is an image that is all padding.
TABLE_FIELDS = (
    "address",  # of the first pixel's red
    "row_step",  # in bytes, like the next two
    "column_step",
    "channel_step",  # from red to green; 0 for grey
    "packed_rows",  # 0, or the rows that memory holds for each resized row: only those that it samples
    "height",
    "width",
    "row_scale",  # source pixels for each resized one, times 2**32
    "column_scale",
    "resized_height",
    "resized_width",
    "top",  # of the resized image in the model's input; negative where it is cropped
    "left",
)

PerChannel = float | Sequence[float]


@dataclass(frozen=True)
class ImageInput:
    """An image is resized and padded to the input's size, and each value becomes (x * scale - mean) / std.

    Args:
        model_channels: what the model takes: "rgb", "bgr" or "gray". Values per channel are in this order.
        array_channels: "rgb" or "bgr", the order of colour arrays passed in. It can also be given with each call.
        resize: "letterbox" fits the image inside, "crop" keeps its centre, and "stretch" changes its proportions.
        align: where a letterbox puts the image: "top-left" or "center".
        pad: the letterbox's colour, from 0 to 255.
        crop_fraction: the share of the shorter side that a crop keeps, such as 224 / 256.
        antialias: False resizes as OpenCV's bilinear does. True or "bilinear", and "bicubic", resize as Pillow does.
        layout: "nchw" or "nhwc". It is needed only where the model's shape fits both.
    """

    model_channels: str
    array_channels: str | None = None
    resize: str = "letterbox"
    align: str = "top-left"
    pad: PerChannel = 0
    scale: PerChannel = 1 / 255
    mean: PerChannel = 0
    std: PerChannel = 1
    crop_fraction: float = 1.0
    antialias: bool | str = False
    layout: str | None = None

    def __post_init__(self) -> None:
        if self.antialias is True:
            object.__setattr__(self, "antialias", "bilinear")
        for name, choices in _CHOICES.items():
            object.__setattr__(self, name, read_choice(name, getattr(self, name), choices))
        for name in ("pad", "scale", "mean", "std"):
            object.__setattr__(self, name, _per_channel(name, getattr(self, name), self.channels))
        if not all(0 <= level <= 255 for level in self.per_channel("pad")):
            raise InputError(f"Expected pad as grey levels from 0 to 255, but got {self.pad}.")
        if 0 in self.per_channel("std"):
            raise InputError(f"std divides, so it can't be 0, but got {self.std}.")
        if not isinstance(self.crop_fraction, Real) or not 0.01 <= float(self.crop_fraction) <= 1:
            raise InputError(f"Expected crop_fraction to be from 0.01 to 1, but got {self.crop_fraction!r}.")
        if self.crop_fraction != 1 and self.resize != "crop":
            raise InputError(f"crop_fraction goes with resize='crop', but resize is {self.resize!r}.")

    @property
    def channels(self) -> int:
        return 1 if self.model_channels == "gray" else 3

    def per_channel(self, name: str) -> tuple[float, ...]:
        return tuple(getattr(self, name))

    def gains_and_offsets(self) -> tuple[list[float], list[float]]:
        """For each channel, so that a grey level x becomes x * gain + offset."""
        channels = list(zip(*map(self.per_channel, ("scale", "mean", "std")), strict=True))
        return [scale / std for scale, _, std in channels], [-mean / std for _, mean, std in channels]


_CHOICES: dict[str, tuple[Any, ...]] = {
    "model_channels": (*COLOUR_ORDERS, "gray"),
    "array_channels": (*COLOUR_ORDERS, None),
    "resize": ("letterbox", "crop", "stretch"),
    "align": ("top-left", "center"),
    "antialias": (False, "bilinear", "bicubic"),
    "layout": ("nchw", "nhwc", None),
}


@dataclass(frozen=True)
class ImagePort:
    """An `ImageInput` at one input of a model."""

    name: str
    options: ImageInput
    height: int
    width: int
    channels_last: bool
    dtype: str

    def shape(self, batch: Any) -> tuple[Any, ...]:
        if self.channels_last:
            return batch, self.height, self.width, self.options.channels
        return batch, self.options.channels, self.height, self.width


def image_port(name: str, options: ImageInput, shape: Sequence[Any], dtype: str) -> ImagePort:
    """Find the layout and size in the input's shape. Only its first size, the batch, may be open."""
    fits = [
        layout
        for layout, axis in (("nchw", 1), ("nhwc", 3))
        if len(shape) == 4 and shape[axis] == options.channels and options.layout in (None, layout)
    ]
    found = f"input {name!r} has the shape ({', '.join(map(str, shape))})"
    if not fits:
        wanted = (options.layout or "nchw or nhwc").upper().replace("OR", "or")
        raise InputError(f"{options.model_channels} images need {wanted} with C = {options.channels}, but {found}.")
    if len(fits) > 1:
        raise InputError(f"Give the ImageInput a layout, 'nchw' or 'nhwc', since {found}, which fits both.")
    height, width = shape[1:3] if fits == ["nhwc"] else shape[2:]
    if not all(isinstance(size, Integral) and int(size) > 0 for size in (height, width)):
        raise InputError(f"Images are resized to one size, but {found}. Fix its height and width with shapes=.")
    if dtype == "bool":
        raise InputError(f"Images can't become input {name!r}, which has the type bool.")
    return ImagePort(name, options, int(height), int(width), fits == ["nhwc"], dtype)


def _per_channel(what: str, value: Any, channels: int) -> tuple[float, ...]:
    try:
        numbers = (float(value),) if isinstance(value, Real | str) else tuple(map(float, value))
    except (TypeError, ValueError):
        numbers = ()
    if len(numbers) not in (1, channels) or not all(map(math.isfinite, numbers)):
        raise InputError(f"Expected {what} as a number, or one for each of {channels} channels, but got {value!r}.")
    return numbers * (channels // len(numbers))
