"""The one format that every kind of model is turned into."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import DTypeLike

from tensorkiln.errors import InputError, ModelError
from tensorkiln.network import graphs, onnx_file
from tensorkiln.network.builder import not_found
from tensorkiln.network.default_sizes import default_sizes
from tensorkiln.network.files import Bytes, PathLike, read_file
from tensorkiln.network.layers import Layers
from tensorkiln.network.tensor import Tensor

OPSET = 20
IR_VERSION = 10
_MARKS_OF_QUANTIZATION = ("QuantizeLinear", "DequantizeLinear", "QLinear", "Integer", "MatMulNBits")


class Network(Layers):
    """An ONNX graph with its weights: empty in `opset`, or from a path, bytes or an object, which stays as it is."""

    def __init__(
        self,
        source: PathLike | Bytes | onnx.ModelProto | ir.Model | Network | None = None,
        *,
        opset: int = OPSET,
        path: PathLike | None = None,
    ) -> None:
        """`path` says where a model given as bytes came from, so that its external weights can be found."""
        super().__init__(_empty_model(opset) if source is None else _as_model(source, path))
        self._has_types = source is None
        self.quantization: dict[str, Any] | None = None  # what `tk.quantize` reports

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(Tensor(self, value) for value in self.model.graph.inputs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(Tensor(self, value) for value in self.model.graph.outputs)

    def tensor(self, name: str) -> Tensor:
        """An input, a weight or any node's output."""
        if not self._has_types:
            graphs.normalize(self.model)
            graphs.infer_shapes(self.model)
            self._has_types = True
        values = {value.name: value for value in graphs.values_of(self.model.graph)}
        if name not in values:
            raise not_found("tensor", name, values)
        return Tensor(self, values[name])

    def output(self, tensor: Tensor | str, name: str | None = None) -> Tensor:
        """Make any tensor an output, under `name` or else its own."""
        value = self._resolve(tensor)
        if name not in (None, value.name):
            value = self.op("Identity", Tensor(self, value), name=name).value
        if not value.is_graph_output():
            self.model.graph.outputs.append(value)
        return Tensor(self, value)

    def rename(self, tensor: Tensor | str, name: str) -> None:
        value = self._resolve(tensor)
        if name != value.name:
            self._claim(name)
            self._tensor_names.taken.discard(value.name)
            value.name = name

    def set_outputs(self, *tensors: Tensor | str) -> None:
        """Make these the only outputs. What none of them needs is neither built nor saved."""
        self.model.graph.outputs[:] = list(dict.fromkeys(map(self._resolve, tensors)))

    def replace(self, old: Tensor | str, new: Tensor | str) -> None:
        """Make all that read `old` read `new`, except the layers that compute `new` itself.

        So `replace(x, x - mean)` inserts a step. An output keeps its name, and an input that is left unread goes.
        """
        before, after = self._resolve(old), self._resolve(new)
        if before is after:
            return
        sources = graphs.upstream(after)
        self._redirect([use for use in before.uses() if use.node not in sources], before, after)
        graph = self.model.graph
        if before.is_graph_output() and not before.is_graph_input():
            name = before.name or ""
            self.rename(Tensor(self, before), self._tensor_names.unused(name))
            graph.outputs[graph.outputs.index(before)] = self.op("Identity", Tensor(self, after), name=name).value
        if before.is_graph_input() and not before.uses() and not before.is_graph_output():
            graph.inputs.remove(before)

    def rewire(self, node: str, place: int, new: Tensor | str) -> None:
        """Make the input at `place` of one node read `new`."""
        nodes = {each.name: each for each in self.model.graph}
        if node not in nodes:
            raise not_found("node", node, nodes)
        reader, after = nodes[node], self._resolve(new)
        if not 0 <= place < len(reader.inputs):
            raise ModelError(f"Node '{node}' has {len(reader.inputs)} inputs, so none at place {place}.")
        if reader in graphs.upstream(after):
            raise ModelError(f"Node '{node}' can't read '{after.name}', which is computed from its own output.")
        self._redirect([(reader, place)], reader.inputs[place], after)

    def set_type(self, tensor: Tensor | str, dtype: DTypeLike) -> None:
        """Give an input or an output another element type. The layers keep theirs, behind a cast."""
        value, wanted = self._resolve(tensor), ir.DataType.from_numpy(np.dtype(dtype))
        if value.is_graph_input() == value.is_graph_output():
            raise ModelError(f"'{value.name}' must be either an input or an output to get another type.")
        if value.dtype == wanted:
            return
        if value.is_graph_input():
            uses, inner = [(node, place) for node, place in value.uses()], value.dtype
            value.type = ir.TensorType(wanted)
            self._redirect(uses, None, self.op("Cast", Tensor(self, value), to=inner).value)
        else:
            name, outputs = value.name or "", self.model.graph.outputs
            self.rename(Tensor(self, value), self._tensor_names.unused(name))
            outputs[outputs.index(value)] = self.cast(Tensor(self, value), dtype, name=name).value

    @property
    def default_sizes(self) -> dict[str, int]:
        """What open dimensions take unless `shapes=` says otherwise, such as the sizes that a prototxt declares."""
        return default_sizes(self.model)

    @property
    def is_quantized(self) -> bool:
        return is_quantized(self.model)

    @property
    def has_16_bit_floats(self) -> bool:
        narrow = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
        return any(value.dtype in narrow for value in graphs.all_values(self.model))

    def finished(self) -> ir.Model:
        """A checked copy that shares the weights, without what no output needs."""
        return finished(self.model)

    def fingerprint(self) -> str:
        """A hash of the graph and all weights."""
        return onnx_file.fingerprint(self.finished())

    def to_onnx(self) -> onnx.ModelProto:
        return ir.to_proto(self.finished())

    def save(self, path: PathLike) -> None:
        """Write an ONNX file. Weights that don't fit its 2 GB go beside it, under its name plus ".data"."""
        onnx_file.save(self.finished(), Path(path))

    def _resolve(self, tensor: Tensor | str) -> ir.Value:
        return self._own(self.tensor(tensor) if isinstance(tensor, str) else tensor)

    def _redirect(self, uses: list[tuple[ir.Node, int]], before: ir.Value | None, after: ir.Value) -> None:
        if uses and before is not None and None not in (before.dtype, after.dtype) and before.dtype != after.dtype:
            raise ModelError(f"'{before.name}' is {before.dtype}, so '{after.name}', {after.dtype}, can't replace it.")
        for node, place in uses:
            node.replace_input_with(place, after)
        if before is None or before.shape != after.shape:
            graphs.forget_shapes(node for node, _ in uses)


def is_quantized(model: ir.Model) -> bool:
    return any(mark in node.op_type for node in graphs.all_nodes(model) for mark in _MARKS_OF_QUANTIZATION)


def finished(model: ir.Model) -> ir.Model:
    if not model.graph.outputs:
        raise ModelError("The network has no outputs. Mark one with `network.output(tensor)`.")
    graphs.normalize(model)
    model = model.clone()
    graphs.remove_unused(model.graph)
    return model


def _empty_model(opset: int) -> ir.Model:
    graph = ir.Graph([], [], nodes=[], opset_imports={"": opset}, name="network")
    return ir.Model(graph, ir_version=IR_VERSION, producer_name="tensorkiln")


def _as_model(source: object, path: PathLike | None) -> ir.Model:
    if isinstance(source, str | os.PathLike):
        return onnx_file.parse(read_file(source), Path(source))
    if isinstance(source, Bytes):
        return onnx_file.parse(bytes(source), Path(path) if path else None)
    if isinstance(source, onnx.ModelProto):
        return onnx_file.from_proto(source)
    if isinstance(source, Network):
        graphs.normalize(source.model)
        return source.model.clone()
    if isinstance(source, ir.Model):
        model = source.clone()
        graphs.normalize(model)
        return model
    raise InputError(
        f"Expected a model as a path, bytes, an onnx.ModelProto or a tk.Network, but got {type(source).__name__}."
    )
