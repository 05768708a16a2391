"""A model's weights as arrays. Those in files beside the model are mapped, and read only when used."""

from __future__ import annotations

import mmap
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx_ir as ir

from tensorkiln.errors import ModelError
from tensorkiln.network.graphs import all_graphs


def replace_tensors(model: ir.Model, replace: Callable[[ir.TensorProtocol], ir.TensorProtocol]) -> None:
    """Apply `replace` to every initializer and tensor attribute."""
    for graph in all_graphs(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = replace(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    node.attributes[name] = ir.AttrTensor(name, replace(attribute.value))


class WeightReader:
    """Turns the tensors of one model into checked arrays, with one mapping for each external file."""

    def __init__(self, model_path: Path | None) -> None:
        self._model_path = model_path
        self._files: dict[str, np.ndarray] = {}

    def __call__(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype == ir.DataType.STRING:
            return tensor
        try:
            if isinstance(tensor, ir.ExternalTensor):
                return self._external(tensor)
            return ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name)
        except (ValueError, TypeError, AssertionError) as error:
            raise ModelError(
                f"Weight '{tensor.name}' is declared as {tensor.dtype} {tensor.shape}, but its data differ: {error}"
            ) from error

    def _external(self, tensor: ir.ExternalTensor) -> ir.TensorProtocol:
        location = str(tensor.location)
        if location not in self._files:
            self._files[location] = _map(self._locate(location))
        start = tensor.offset or 0
        stored = self._files[location][start : start + (tensor.length or tensor.nbytes)]
        if start < 0 or stored.size != tensor.nbytes:
            raise ModelError(
                f"Weight '{tensor.name}' needs {tensor.nbytes:,} bytes at offset {start:,} of '{location}', but "
                f"{stored.size:,} are there. The file is truncated, or belongs to another model."
            )
        if tensor.dtype.bitwidth < 8:
            return ir.PackedTensor(stored, tensor.dtype, shape=tensor.shape, name=tensor.name)
        array = stored.view(tensor.dtype.numpy()).reshape(tensor.shape.numpy())
        return ir.Tensor(array, tensor.dtype, name=tensor.name)

    def _locate(self, location: str) -> Path:
        if self._model_path is None:
            raise ModelError(
                f"The model keeps weights in the file '{location}', which can't be found for a model in memory. "
                "Give the model's path, or load its weights into it first."
            )
        # A model that is itself a link, as in Hugging Face's cache, has its weights beside the link or its target.
        folders = (self._model_path.parent.resolve(), self._model_path.resolve().parent)
        path = (self._model_path.parent / location).resolve()
        if not any(path.is_relative_to(folder) for folder in folders):
            raise ModelError(f"External weights must be in the model's folder '{folders[0]}', but '{location}' is not.")
        if not path.is_file():
            raise ModelError(f"The model's weights file '{location}' is missing from '{folders[0]}'.")
        return path


def _map(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
    except OSError as error:
        raise ModelError(f"Can't read the model's weights file '{path}': {error.strerror}.") from error
    return np.frombuffer(mapped, np.uint8)
