"""Caffe's named blobs, and the tensors that they turn into."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from tensorkiln.errors import ModelError
from tensorkiln.network.builder import not_found
from tensorkiln.network.graphs import Names
from tensorkiln.network.network import Network
from tensorkiln.network.tensor import Tensor


class Blobs:
    """Layers overwrite blobs in place. A blob's name goes to its last value, as in TensorRT's calibration caches."""

    def __init__(self, net: Network) -> None:
        self._net = net
        self._current: dict[str, Tensor] = {}
        self._unread: dict[str, None] = {}
        self._named_nodes = 0

    def read(self, name: str) -> Tensor:
        if name not in self._current:
            raise not_found("blob", name, self._current)
        self._unread.pop(name, None)
        return self._current[name]

    def write(self, layer_name: str, names: Sequence[str], tensors: Sequence[Tensor], read: Sequence[Tensor]) -> None:
        """Record the tops of a layer that has `read` its bottoms, and name the nodes that it added."""
        if len(names) != len(tensors):
            raise ModelError(f"it gives {len(tensors)} results, but has {len(names)} tops.")
        for name, tensor in zip(names, tensors, strict=True):
            if tensor.shape is not None and any(isinstance(size, int) and size < 1 for size in tensor.shape):
                raise ModelError(f"its top '{name}' would have shape {tensor.shape}.")
            is_alias = tensor in read and tensor != self._current.get(name)
            self._current[name] = self._net.op("Identity", tensor) if is_alias else tensor
            self._unread[name] = None
        graph = self._net.model.graph
        for age, node in enumerate(itertools.islice(reversed(graph), len(graph) - self._named_nodes)):
            node.name = f"{layer_name}/{node.op_type}" if age else layer_name
        self._named_nodes = len(graph)

    def unread(self) -> list[str]:
        return list(self._unread)

    def name_tensors(self) -> None:
        """Other tensors are named after their nodes. An input keeps its name, even if its blob is overwritten."""
        graph = self._net.model.graph
        inputs = {value.name for value in graph.inputs}
        blobs: dict[ir.Value, str] = {x.value: name for name, x in self._current.items() if name not in inputs}
        names = Names([*self._current, *graph.initializers])
        for name in self._current.keys() & graph.initializers.keys():
            graph.initializers[name].name = names.fresh(name)
        for node in graph:
            for value in node.outputs:
                value.name = blobs.get(value) or names.fresh(f"{node.name}/output")
