"""A tensor of a network that is being defined."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import tensorkiln as tk
from tensorkiln.trt.base import Only, Strict
from tensorkiln.trt.enums import TensorFormat, TensorLocation, choose
from tensorkiln.trt.values import DataType, Dims, data_type, open_as_minus_one

if TYPE_CHECKING:
    from tensorkiln.trt.layers.layer import ILayer
    from tensorkiln.trt.network import INetworkDefinition


class ITensor(Strict):
    name = ""
    location = Only(TensorLocation.DEVICE, "All inputs and outputs are on the device.")
    broadcast_across_batch = Only(False, "Use an explicit batch of 1 for such an input.")
    is_shape_tensor = Only(False, "")
    is_execution_tensor = Only(True, "")

    def __init__(
        self, network: INetworkDefinition, name: str, layer: ILayer | None = None, parsed_name: str | None = None
    ) -> None:
        self.name = name
        self._network, self._layer, self._parsed_name = network, layer, parsed_name
        self._sizes: list[int | str | None] | None = None  # of an input: a name or None where it is open
        self._dtype: DataType | None = None  # where it was set
        self._range: tuple[float, float] | None = None
        self._formats = TensorFormat.LINEAR.bit

    def __repr__(self) -> str:
        return f"<ITensor {self.name!r}>"

    @property
    def is_network_input(self) -> bool:
        return self in self._network._inputs

    @property
    def is_network_output(self) -> bool:
        return self in self._network._outputs

    @property
    def shape(self) -> Dims:
        if self._sizes is not None:
            return open_as_minus_one(self._sizes)
        draft = self._network._drafted()
        return open_as_minus_one(draft.shape(draft.tensor(self))[draft.lead :])

    @shape.setter
    def shape(self, shape: Sequence[int]) -> None:
        self._expect_input("its shape")
        before = self._sizes if self._sizes and len(self._sizes) == len(shape) else [None] * len(shape)
        pairs = zip(Dims(shape), before, strict=True)
        self._sizes = [size if size >= 0 else old if isinstance(old, str) else None for size, old in pairs]
        self._network._edited()

    def set_dimension_name(self, index: int, name: str) -> None:
        self._expect_input("the name of a dimension")
        if self._sizes and self.shape[index] < 0:
            self._sizes[index] = name
            self._network._edited()

    def get_dimension_name(self, index: int) -> str:
        size = self._sizes[index] if self._sizes else None
        return size if isinstance(size, str) else ""

    @property
    def dtype(self) -> DataType:
        return self._dtype or data_type(self._network._drafted().tensor(self).dtype, self.name)

    @dtype.setter
    def dtype(self, dtype: DataType) -> None:
        self._dtype = choose(DataType, dtype)
        if self.is_network_input:
            self._network._edited()

    @property
    def allowed_formats(self) -> int:
        return self._formats

    @allowed_formats.setter
    def allowed_formats(self, formats: int) -> None:
        if not formats & TensorFormat.LINEAR.bit:
            asked = ", ".join(str(each) for each in TensorFormat if formats & each.bit)
            raise tk.InputError(f"TensorKiln's inputs and outputs are linear, so '{self.name}' can't be {asked}.")
        self._formats = formats

    @property
    def dynamic_range(self) -> tuple[float, float] | None:
        return self._range

    @dynamic_range.setter
    def dynamic_range(self, limits: Sequence[float]) -> None:
        self.set_dynamic_range(*limits)

    def set_dynamic_range(self, min: float, max: float) -> bool:
        if not -float("inf") < min <= max < float("inf"):
            raise tk.InputError(f"The dynamic range of '{self.name}' needs finite min <= max, but got {min}, {max}.")
        self._range = float(min), float(max)
        return True

    def reset_dynamic_range(self) -> None:
        self._range = None

    def _expect_input(self, what: str) -> None:
        if not self.is_network_input:
            raise tk.InputError(f"'{self.name}' is no input of the network, so {what} can't be set.")
