"""A network in TensorRT's terms: layers that can be edited, on top of a parsed model if there is one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import tensorkiln as tk
from tensorkiln.trt.base import item
from tensorkiln.trt.enums import Choice, LayerType, NetworkDefinitionCreationFlag
from tensorkiln.trt.layer_calls import LayerCalls
from tensorkiln.trt.layers.layer import ILayer
from tensorkiln.trt.tensor import ITensor
from tensorkiln.trt.translation import Translation
from tensorkiln.trt.values import DataType

if TYPE_CHECKING:
    from tensorkiln.trt.builder import Builder


class INetworkDefinition(LayerCalls):
    name = "Unnamed Network 0"

    def __init__(self, builder: Builder, flags: int) -> None:
        self._builder, self._flags = builder, flags
        self._inputs: list[ITensor] = []
        self._outputs: list[ITensor] = []
        self._layers: list[ILayer] = []
        self._parsed: tk.Network | None = None
        self._draft: Translation | None = None
        # No flags means an implicit batch in TensorRT 8, and an explicit one in 10. What the script does next tells.
        self._is_implicit: bool | None = False if flags else None

    builder = property(lambda self: self._builder)
    flags = property(lambda self: self._flags)
    num_layers = property(len)
    num_inputs = property(lambda self: len(self._inputs))
    num_outputs = property(lambda self: len(self._outputs))

    @property
    def has_implicit_batch_dimension(self) -> bool:
        return self._builder._max_batch_size is not None if self._is_implicit is None else self._is_implicit

    def get_flag(self, flag: Choice) -> bool:
        if flag is NetworkDefinitionCreationFlag.EXPLICIT_BATCH:
            return not self.has_implicit_batch_dimension
        return bool(self._flags & flag.bit)

    def add_input(self, name: str, dtype: DataType, shape: Sequence[int]) -> ITensor:
        tensor = ITensor(self, name)
        self._inputs.append(tensor)
        tensor.shape, tensor.dtype = shape, dtype
        return tensor

    def mark_output(self, tensor: ITensor) -> None:
        if self._own(tensor) not in self._outputs:
            self._outputs.append(tensor)

    def unmark_output(self, tensor: ITensor) -> None:
        if tensor in self._outputs:
            self._outputs.remove(tensor)

    def remove_tensor(self, tensor: ITensor) -> None:
        if tensor in self._outputs or any(tensor in layer._inputs for layer in self._layers):
            raise tk.InputError(f"'{tensor.name}' can't be removed: it is an output, or a layer reads it.")
        if tensor in self._inputs:
            self._inputs.remove(tensor)

    def set_weights_name(self, weights: object, name: str) -> bool:
        """Only refitting would read it."""
        return True

    def get_input(self, index: int) -> ITensor:
        return item(self._inputs, index)

    def get_output(self, index: int) -> ITensor:
        return item(self._outputs, index)

    def get_layer(self, index: int) -> ILayer:
        return self[index] if 0 <= index < len(self) else item((), index)

    def __getitem__(self, index: int) -> ILayer:
        layer = self._layers[index]
        if layer.type in LayerType:
            return layer
        # The `type` of an activation or pooling layer is its function, but here scripts expect the kind of layer.
        view = object.__new__(ILayer)
        view.__dict__ = vars(layer)
        return view

    def __len__(self) -> int:
        return len(self._layers)

    def __bool__(self) -> bool:
        return True

    def _own(self, tensor: ITensor) -> ITensor:
        if not isinstance(tensor, ITensor) or tensor._network is not self:
            raise tk.InputError(f"Expected a tensor of this network, such as layer.get_output(0), but got {tensor!r}.")
        return tensor

    def _tensors(self) -> Iterator[ITensor]:
        yield from self._inputs
        yield from (tensor for layer in self._layers for tensor in layer._outputs)

    def _notice_batch(self, x: ITensor, rank_without_batch: int) -> None:
        if self._is_implicit is None and not self.has_implicit_batch_dimension:
            self._is_implicit = len(self._own(x).shape) == rank_without_batch

    def _drafted(self) -> Translation:
        if self._draft is None or self._draft.lead != self.has_implicit_batch_dimension:
            self._draft = Translation(self, is_draft=True)
        return self._draft

    def _edited(self, layer: ILayer | None = None) -> None:
        if self._draft is not None and (layer is None or not self._draft.forget(layer)):
            self._draft = None
