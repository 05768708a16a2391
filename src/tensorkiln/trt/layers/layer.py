"""What all layers share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import tensorkiln as tk
from tensorkiln.trt.base import Strict, item, unsupported
from tensorkiln.trt.enums import Choice, choose
from tensorkiln.trt.tensor import ITensor
from tensorkiln.trt.values import FLOATS, DataType, Dims, data_type, nptype

if TYPE_CHECKING:
    from tensorkiln.trt.network import INetworkDefinition
    from tensorkiln.trt.translation import Translation

_PRECISIONS = {DataType.FLOAT: "fp32", DataType.HALF: "fp16", DataType.BF16: "bf16", DataType.INT8: "int8"}


class ILayer(Strict):
    """A subclass has its `LayerType` as `_type`, and takes its settings as keywords."""

    name = metadata = ""
    _type: Choice
    _most_inputs = 1

    def __init__(
        self, network: INetworkDefinition, inputs: Sequence[ITensor | None], outputs: int = 1, **settings: Any
    ) -> None:
        self._network, self._type = network, self._type
        self._inputs = [x and network._own(x) for x in inputs]
        self._parsed_name: str | None = None
        self._rewired: dict[int, ITensor] = {}
        self._precision: DataType | None = None
        self._output_types: dict[int, DataType] = {}
        kind = self._type.name.title().replace("_", " ").replace("wise", "Wise")
        self.name = f"(Unnamed Layer* {len(network)}) [{kind}]"
        suffixes = [""] if outputs == 1 else [f"_{place + 1}" for place in range(outputs)]
        self._outputs = [ITensor(network, f"{self.name}_output{suffix}", self) for suffix in suffixes]
        vars(self).update({name: _kept(name, value) for name, value in settings.items()})
        network._layers.append(self)

    def __setattr__(self, name: str, value: Any) -> None:
        is_setting = not name.startswith("_") and name not in ("name", "metadata", "precision")
        if is_setting and self._parsed_name is not None:
            raise unsupported(f"way to set '{name}' of the parsed layer '{self.name}'", "Put a new layer in its place.")
        super().__setattr__(name, _kept(name, value) if is_setting else value)
        if is_setting:
            self._network._edited(self)

    def __eq__(self, other: object) -> bool:
        """A layer and the view of it that `get_layer` gives are one."""
        return isinstance(other, ILayer) and vars(self) is vars(other)

    def __hash__(self) -> int:
        return id(vars(self))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    @property
    def type(self) -> Choice:
        return self._type

    @property
    def num_inputs(self) -> int:
        return len(self._inputs)

    @property
    def num_outputs(self) -> int:
        return len(self._outputs)

    def get_input(self, index: int) -> ITensor | None:
        return item(self._inputs, index)

    def get_output(self, index: int) -> ITensor:
        return item(self._outputs, index)

    def set_input(self, index: int, tensor: ITensor) -> None:
        if not 0 <= index < max(self._most_inputs, len(self._inputs)):
            raise tk.InputError(f"Layer '{self.name}' has no input {index}.")
        self._inputs += [None] * (index + 1 - len(self._inputs))
        self._inputs[index] = self._rewired[index] = self._network._own(tensor)
        self._network._edited(self if self._parsed_name is None else None)

    @property
    def precision(self) -> DataType:
        return self._precision or DataType.FLOAT

    @precision.setter
    def precision(self, precision: DataType) -> None:
        if choose(DataType, precision) is DataType.FP8:
            raise tk.InputError(f"Layer '{self.name}' can't be pinned to FP8. Put quantize layers around it.")
        self._precision = DataType(precision)

    @property
    def precision_is_set(self) -> bool:
        return self._precision is not None

    def reset_precision(self) -> None:
        self._precision = None

    def set_output_type(self, index: int, dtype: DataType) -> None:
        dtype = choose(DataType, dtype)
        if self._parsed_name is not None and dtype not in _PRECISIONS and dtype != self._outputs[index].dtype:
            raise unsupported(f"way to make the parsed layer '{self.name}' give {dtype}", "Add a cast layer.")
        self._output_types[index] = dtype
        self._network._edited(self)

    def get_output_type(self, index: int) -> DataType:
        return self._output_types.get(index) or self._outputs[index].dtype

    def output_type_is_set(self, index: int) -> bool:
        return index in self._output_types

    def reset_output_type(self, index: int) -> None:
        self._output_types.pop(index, None)
        self._network._edited(self)

    def _emit(self, t: Translation, *inputs: Any) -> Any:
        raise NotImplementedError

    def _typed(self, t: Translation, place: int, made: tk.Tensor) -> tk.Tensor:
        """How floats are stored between layers follows from the precision. Other output types are conversions."""
        wanted = self._output_types.get(place)
        if wanted is None or (wanted in _PRECISIONS and data_type(made.dtype, self.name) in FLOATS):
            return made
        return t.cast(made, nptype(wanted))

    def _pinned(self) -> str | None:
        if self._precision is None:
            return "fp32" if DataType.FLOAT in self._output_types.values() else None
        return _PRECISIONS.get(self._precision)


def _kept(name: str, value: Any) -> Any:
    """Shapes are copied, since scripts reuse their lists. Weights are not."""
    is_shape = isinstance(value, list | tuple) and name != "scales"
    return Dims(value) if is_shape else value
