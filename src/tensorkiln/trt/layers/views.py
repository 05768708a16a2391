"""Layers that move, pick or make elements."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

import tensorkiln as tk
from tensorkiln.trt import enums
from tensorkiln.trt.enums import GatherMode, LayerType, SampleMode, choose
from tensorkiln.trt.layers.layer import ILayer

if TYPE_CHECKING:
    from tensorkiln.trt.translation import Translation

_BEFORE_THE_START = -(2**62)
_ROUNDINGS = {"HALF_UP": "round_prefer_ceil", "HALF_DOWN": "round_prefer_floor", "FLOOR": "floor", "CEIL": "ceil"}


def _sizes(t: Translation, x: tk.Tensor) -> tk.Tensor:
    if t.lead:
        raise tk.ModelError("shape tensors need an explicit batch.")
    return t.cast(x, np.int64)


def _is_shared(t: Translation, x: tk.Tensor) -> bool:
    """Whether it comes from constants alone, in a network with an implicit batch."""
    return bool(t.lead) and t.shape(x)[0] == 1


class IConstantLayer(ILayer):
    _type = LayerType.CONSTANT

    def _emit(self, t: Translation, *inputs: tk.Tensor) -> tk.Tensor:
        return t.weights(self.weights, *[1] * t.lead, *self.shape)


class IShapeLayer(ILayer):
    _type = LayerType.SHAPE

    def _emit(self, t: Translation, x: tk.Tensor) -> tk.Tensor:
        is_fixed = x.shape is not None and all(isinstance(size, int) for size in x.shape)
        return _sizes(t, t.net.constant(np.array(x.shape, np.int64)) if is_fixed else t.op("Shape", x))


class IShuffleLayer(ILayer):
    _type = LayerType.SHUFFLE
    _most_inputs = 2

    def _emit(self, t: Translation, x: tk.Tensor, shape: Any = None) -> tk.Tensor:
        x = self._transposed(t, x, self.first_transpose)
        if shape is not None or self.reshape_dims is not None:
            sizes = np.array([*[0] * t.lead, *self.reshape_dims], np.int64) if shape is None else _sizes(t, shape)
            x = t.op("Reshape", x, sizes, allowzero=None if self.zero_is_placeholder or t.lead else 1)
        return self._transposed(t, x, self.second_transpose)

    def _transposed(self, t: Translation, x: tk.Tensor, order: Any) -> tk.Tensor:
        if order is None:
            return x
        return t.net.transpose(x, [*range(t.lead), *map(t.axis, order)][: len(t.shape(x))])


class ISqueezeLayer(ILayer):
    _type = LayerType.SQUEEZE

    def _emit(self, t: Translation, *inputs: tk.Tensor) -> tk.Tensor:
        return t.op(self._type.name.title(), inputs[0], _sizes(t, inputs[1]))


class IUnsqueezeLayer(ISqueezeLayer):
    _type = LayerType.UNSQUEEZE


class IConcatenationLayer(ILayer):
    _type = LayerType.CONCATENATION

    def _emit(self, t: Translation, *inputs: tk.Tensor) -> tk.Tensor:
        parts = t.alike(*inputs)
        batched = next((x for x in parts if not _is_shared(t, x)), None)
        if batched is not None and any(_is_shared(t, x) for x in parts):
            batch = t.op("Shape", batched, end=1)
            repeats = t.net.concat([batch, np.ones(len(t.shape(batched)) - 1, np.int64)], 0)
            parts = [t.op("Expand", x, repeats) if _is_shared(t, x) else x for x in parts]
        return t.net.concat(parts, t.axis(self.axis))


class IGatherLayer(ILayer):
    _type = LayerType.GATHER

    def _emit(self, t: Translation, x: tk.Tensor, indices: tk.Tensor) -> tk.Tensor:
        mode = choose(GatherMode, self.mode)
        if mode is GatherMode.ND and not t.lead:
            return t.op("GatherND", x, t.cast(indices, np.int64), batch_dims=self.num_elementwise_dims or None)
        if self.num_elementwise_dims:
            raise tk.ModelError("num_elementwise_dims needs GatherMode.ND and an explicit batch.")
        if not t.lead:
            return t.op("Gather" if mode is GatherMode.DEFAULT else "GatherElements", x, indices, axis=self.axis)
        if mode is GatherMode.DEFAULT and _is_shared(t, indices):
            return t.op("Gather", x, t.op("Squeeze", indices, axes=[0]), axis=t.axis(self.axis))
        if mode is GatherMode.DEFAULT and _is_shared(t, x) and self.axis == 0:
            return t.op("Gather", t.op("Squeeze", x, axes=[0]), indices)
        raise tk.ModelError("this gather needs an explicit batch.")


class ISliceLayer(ILayer):
    _type = LayerType.SLICE
    _most_inputs = 5

    def _emit(self, t: Translation, x: tk.Tensor, *others: Any) -> tk.Tensor:
        *given, fill = [*others, None, None, None, None][:4]
        axes = list(map(t.axis, self.axes or range(len(t.shape(x)) - t.lead)))
        if not any(given):
            if not len(axes) == len(self.start) == len(self.shape) == len(self.stride):
                raise tk.ModelError(f"start, shape and stride need {len(axes)} entries each.")
            for entry in zip(axes, self.start, self.shape, self.stride, strict=True):
                x = self._along(t, x, fill, *entry)
            return x
        if self.mode is not SampleMode.STRICT_BOUNDS:
            raise tk.ModelError(f"{self.mode} needs a fixed start, shape and stride.")
        start, count, step = (
            _sizes(t, tensor or t.net.constant(np.array(fixed, np.int64)))
            for tensor, fixed in zip(given, (self.start, self.shape, self.stride), strict=True)
        )
        end = start + count * step
        return t.op("Slice", x, start, t.op("Where", t.op("Less", end, 0), _BEFORE_THE_START, end), axes, step)

    def _along(self, t: Translation, x: tk.Tensor, fill: Any, axis: int, start: int, count: int, step: int) -> Any:
        size, places = t.shape(x)[axis], start + step * np.arange(count)
        outside = (places < 0) | (places >= (size if isinstance(size, int) else math.inf))
        mode = choose(SampleMode, self.mode)
        if step and not outside.any() and (isinstance(size, int) or mode is SampleMode.STRICT_BOUNDS):
            end = start + step * count
            return t.op("Slice", x, [start], [end if end >= 0 else _BEFORE_THE_START], [axis], [step])
        if not isinstance(size, int) or (mode is SampleMode.STRICT_BOUNDS and outside.any()):
            raise tk.ModelError(f"{mode} can't take {count} elements from {start} of an axis of size {size}.")
        if mode is SampleMode.REFLECT:
            places = size - 1 - abs(places % max(2 * size - 2, 1) - (size - 1))
        x = t.op("Gather", x, places % size if mode is SampleMode.WRAP else places.clip(0, size - 1), axis=axis)
        if mode is not SampleMode.FILL:
            return x
        mask = outside.reshape(-1, *[1] * len(t.shape(x)[axis:][1:]))
        return t.op("Where", mask, 0 if fill is None else t.cast(fill, x.dtype), x)


class IResizeLayer(ILayer):
    _type = LayerType.RESIZE
    _most_inputs = 2

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("shape", "scales"):  # the later one counts
            vars(self)["scales" if name == "shape" else "shape"] = None

    @property
    def align_corners(self) -> bool:
        return self.coordinate_transformation is enums.ResizeCoordinateTransformation.ALIGN_CORNERS

    @align_corners.setter
    def align_corners(self, align: bool) -> None:
        self.coordinate_transformation = enums.ResizeCoordinateTransformation[
            "ALIGN_CORNERS" if align else "ASYMMETRIC"
        ]

    def _emit(self, t: Translation, x: tk.Tensor, shape: Any = None) -> tk.Tensor:
        coordinates = self.coordinate_transformation.name.lower()
        if coordinates == "half_pixel" and self.selector_for_single_pixel is enums.ResizeSelector.UPPER:
            coordinates = "pytorch_half_pixel"
        return t.op(
            "Resize",
            x,
            **({"sizes": _sizes(t, shape)} if shape else self._target(t, x)),
            mode=choose(enums.InterpolationMode, self.resize_mode).name.lower(),
            coordinate_transformation_mode=coordinates,
            nearest_mode=_ROUNDINGS[self.nearest_rounding.name],
            cubic_coeff_a=float(self.cubic_coeff),
            exclude_outside=int(self.exclude_outside),
        )

    def _target(self, t: Translation, x: tk.Tensor) -> dict[str, Any]:
        if self.scales is not None:
            return {"scales": np.array([*[1] * t.lead, *self.scales], np.float32)}
        if self.shape is None:
            raise tk.ModelError("it needs `shape` or `scales`.")
        return {"sizes": np.array(self.shape, np.int64), "axes": list(range(1, len(t.shape(x)))) if t.lead else None}
