"""From layers to a `tk.Network`. Layers are edited after they are added, so they are translated only when needed."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import numpy as np

import tensorkiln as tk
from tensorkiln.trt.values import FLOATS, DataType, Weights, data_type, nptype

if TYPE_CHECKING:
    from tensorkiln.trt.layers.layer import ILayer
    from tensorkiln.trt.network import INetworkDefinition
    from tensorkiln.trt.tensor import ITensor

BATCH = "implicit batch"
# Calibration skips a cache's unnamed tensors, since TensorRT's parsers number their own. Added layers' must count.
UNNAMED, ADDED = "(Unnamed Layer*", "(Added Layer*"
# The first whose pooling says what becomes of a last window in the padding.
_OPSET = 22


class Translation:
    """A draft serves only to learn shapes and types, and leaves out the layers' own weights."""

    def __init__(self, network: INetworkDefinition, is_draft: bool) -> None:
        self.net = tk.Network(network._parsed, opset=_OPSET)
        self.op = self.net.op
        self.lead = int(network.has_implicit_batch_dimension)  # the axes ahead of those that the user sees
        self._network, self._is_draft = network, is_draft
        self._made: dict[ITensor, tk.Tensor] = {}
        self._nodes: dict[ILayer, list[Any]] = {}
        self._read: set[ITensor] = set()
        self._numbers = itertools.count()
        self._parsed = {value.name: tk.Tensor(self.net, value) for value in self._values()}
        self._take_over_inputs()
        self._take_over_layers()

    def tensor(self, wanted: ITensor) -> tk.Tensor:
        pending, entered = [wanted], set()
        while pending:  # a network may be deeper than Python's stack
            tensor = pending[-1]
            if tensor in self._made:
                pending.pop()
            elif tensor._parsed_name is not None:
                self._made[tensor] = self._parsed[tensor._parsed_name]
            elif (layer := tensor._layer) is None:
                self._made[tensor] = self._new_input(tensor)
            elif missing := [x for x in layer._inputs if x is not None and x not in self._made]:
                if layer in entered:
                    raise tk.ModelError(f"Layer '{layer.name}' needs its own output.")
                entered.add(layer)
                pending += missing
            else:
                self._translate(layer)
        return self._made[wanted]

    def forget(self, layer: ILayer) -> bool:
        """Whether that was possible: nothing may have been made from the layer's outputs."""
        for tensor in layer._outputs:
            self._made.pop(tensor, None)
        return self._read.isdisjoint(layer._outputs)

    def finish(self) -> None:
        """Mark the outputs, and give tensors their names."""
        network = self._network
        if not network._outputs:
            raise tk.ModelError("The network has no outputs. Mark one with network.mark_output(tensor).")
        inputs = [self.tensor(x) for x in network._inputs]
        outputs = [self._as_output(x) for x in network._outputs]
        self.net.set_outputs(*outputs)
        self.net.model.graph.inputs[:] = [x.value for x in inputs]
        self.net.model.graph.name = network.name
        names = [x.name for x in (*network._inputs, *network._outputs)]
        if twice := sorted({name for name in names if names.count(name) > 1}):
            raise tk.ModelError(f"Inputs and outputs need names of their own, but {twice} are used twice.")
        named = dict(zip(names, inputs + outputs, strict=True))
        taken = set(named.values())
        for tensor in network._tensors():
            made = self._made.get(tensor) or self._parsed.get(tensor._parsed_name)
            if made is not None and made not in taken:
                named.setdefault(
                    tensor.name.replace(UNNAMED, ADDED) if tensor._parsed_name is None else tensor.name, made
                )
        for value in list(self._values()):
            if value.name in named and named[value.name].value is not value:
                self.net.rename(tk.Tensor(self.net, value), self._fresh(value.name))
        for name, made in named.items():
            self.net.rename(made, name)

    def precisions(self) -> dict[str, str]:
        """By node name, for the layers that have one and are needed."""
        pinned = {layer: precision for layer in self._nodes if (precision := layer._pinned())}
        needed = {node.name for node in self.net.finished().graph} if pinned else ()
        return {node.name: pinned[layer] for layer in pinned for node in self._nodes[layer] if node.name in needed}

    def ranges(self) -> dict[str, float]:
        """The largest magnitude of each tensor that has a dynamic range and is needed. 0 to 0 counts as none."""
        ranged = {
            x: max(map(abs, x._range))
            for x in self._network._tensors()
            if x._range and any(x._range) and (x in self._made or x._parsed_name)
        }
        graph = self.net.finished().graph
        needed = {value.name for value in (*graph.inputs, *(value for node in graph for value in node.outputs))}
        return {name: limit for x, limit in ranged.items() if (name := self.tensor(x).name) in needed}

    def shape(self, x: tk.Tensor) -> tuple[Any, ...]:
        if x.shape is None:
            raise tk.ModelError(f"The rank of '{x.name}' is not known until the engine is built.")
        return x.shape

    def axis(self, axis: int) -> int:
        return axis if axis < 0 else axis + self.lead

    def axes(self, mask: int) -> list[int]:
        return [self.axis(axis) for axis in range(int(mask).bit_length()) if mask >> axis & 1]

    def weights(self, weights: Any, *shape: int, like: tk.Tensor | None = None) -> tk.Tensor:
        array = Weights(weights).numpy()
        try:
            array = array.reshape(shape)
        except ValueError:
            raise tk.ModelError(f"{array.size} weights don't fill the shape {shape}.") from None
        dtype = array.dtype if like is None or like.dtype is None else like.dtype
        if self._is_draft and like is not None:
            return self.net.input(self._fresh("weights"), array.shape, dtype)
        return self.net.constant(array.astype(dtype, copy=False))

    def cast(self, x: tk.Tensor, dtype: Any) -> tk.Tensor:
        if x.dtype == dtype:
            return x
        known = x.value.const_value
        if known is not None and np.can_cast(known.dtype.numpy(), dtype):  # so that shapes can follow from it
            return self.net.constant(known.numpy().astype(dtype))
        return self.net.cast(x, dtype)

    def alike(self, *tensors: tk.Tensor) -> list[tk.Tensor]:
        """In one type. TensorRT mixes widths, and its shapes were int32 until version 10."""
        dtypes = {x.dtype for x in tensors if x.dtype is not None}
        if len(dtypes) < 2:
            return list(tensors)
        widest = np.int64 if all(dtype.kind in "iub" for dtype in dtypes) else np.float32
        return [self.cast(x, widest) for x in tensors]

    def _translate(self, layer: ILayer) -> None:
        graph = self.net.model.graph
        count, inputs = len(graph), [x and self._made[x] for x in layer._inputs]
        self._read.update(filter(None, layer._inputs))
        try:
            results = layer._emit(self, *inputs)
            for place, made in enumerate(results if isinstance(results, tuple) else [results]):
                made = layer._typed(self, place, made)
                # Each tensor needs a value of its own, to carry its name.
                self._made[layer._outputs[place]] = self.op("Identity", made) if made in inputs else made
        except (tk.Error, TypeError) as error:  # a setting may be of any type
            raise tk.ModelError(f"Layer '{layer.name}': {error}") from error
        self._nodes[layer] = list(itertools.islice(reversed(graph), len(graph) - count))
        for age, node in enumerate(self._nodes[layer]):
            node.name = f"{layer.name}/{age}" if age else layer.name

    def _new_input(self, tensor: ITensor) -> tk.Tensor:
        if not tensor.is_network_input:
            raise tk.ModelError(f"'{tensor.name}' was removed from the network, but a layer still reads it.")
        return self.net.input(self._fresh("input"), self._sizes(tensor), nptype(tensor.dtype))

    def _sizes(self, tensor: ITensor) -> list[int | str]:
        sizes = enumerate(tensor._sizes or ())
        return [*[BATCH] * self.lead, *(f"{tensor.name}[{axis}]" if size is None else size for axis, size in sizes)]

    def _take_over_inputs(self) -> None:
        import onnx_ir as ir

        for tensor in self._network._inputs:
            if tensor._parsed_name is None:
                continue
            made = self.tensor(tensor)
            if tensor._sizes is not None and (self.lead or tuple(tensor._sizes) != made.shape):
                made.value.shape = ir.Shape(self._sizes(tensor))
                for value in (value for node in self.net.model.graph for value in node.outputs):
                    value.shape = None if value.shape is None else ir.Shape([None] * len(value.shape))
            if tensor._dtype is not None:
                self.net.set_type(made, self._boundary_type(tensor, made))

    def _take_over_layers(self) -> None:
        nodes = {node.name: node for node in self.net.model.graph}
        layers = [layer for layer in self._network._layers if layer._parsed_name is not None]
        self._nodes |= {layer: [nodes[layer._parsed_name]] for layer in layers}
        if layers and (self._is_draft or len(layers) < len(self._network)):
            self.net.tensor(next(filter(None, self._parsed)))  # has the types and shapes worked out
        for layer in layers:
            for place, tensor in layer._rewired.items():
                self._read.add(tensor)
                self.net.rewire(layer._parsed_name or "", place, self.tensor(tensor))
        for layer in layers:
            self._nodes[layer][0].name = layer.name

    def _as_output(self, tensor: ITensor) -> tk.Tensor:
        made = self.tensor(tensor)
        if tensor._dtype is not None:
            made = self.cast(made, self._boundary_type(tensor, made))
        return made if made.value.producer() else self.op("Identity", made)

    def _boundary_type(self, tensor: ITensor, made: tk.Tensor) -> Any:
        is_narrow = tensor.dtype in (DataType.INT8, DataType.FP8)
        if is_narrow and made.dtype is not None and data_type(made.dtype, tensor.name) in FLOATS:
            raise tk.InputError(
                f"TensorKiln has no scaled inputs or outputs, so '{tensor.name}' can't be {tensor.dtype}."
            )
        return nptype(tensor.dtype)

    def _values(self) -> Any:
        graph = self.net.model.graph
        return itertools.chain(graph.inputs, graph.initializers.values(), *(node.outputs for node in graph))

    def _fresh(self, stem: str) -> str:
        return f"{stem} (unnamed {next(self._numbers)})"
