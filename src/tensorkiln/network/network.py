"""The one format that every kind of model is turned into."""

from __future__ import annotations

import os
from pathlib import Path

import onnx
import onnx_ir as ir

from tensorkiln.errors import InputError
from tensorkiln.network import onnx_file
from tensorkiln.network.files import Bytes, PathLike, read_file
from tensorkiln.network.graphs import normalize


class Network:
    """An ONNX graph with its weights, from a path, bytes or a model object."""

    def __init__(self, source: PathLike | Bytes | onnx.ModelProto | ir.Model | Network) -> None:
        self.model = _as_model(source)

    def fingerprint(self) -> str:
        """A hash of the graph and all weights."""
        return onnx_file.fingerprint(self.model)

    def to_onnx(self) -> onnx.ModelProto:
        return ir.to_proto(self.model)

    def save(self, path: PathLike) -> None:
        """Write an ONNX file. Weights that don't fit its 2 GB go beside it, under its name plus ".data"."""
        onnx_file.save(self.model, Path(path))


def _as_model(source: object) -> ir.Model:
    if isinstance(source, str | os.PathLike):
        return onnx_file.parse(read_file(source), Path(source))
    if isinstance(source, Bytes):
        return onnx_file.parse(bytes(source), None)
    if isinstance(source, onnx.ModelProto):
        return onnx_file.from_proto(source)
    if isinstance(source, Network | ir.Model):
        model = (source.model if isinstance(source, Network) else source).clone()
        normalize(model)
        return model
    raise InputError(
        f"Expected a model as a path, bytes, an onnx.ModelProto or a tk.Network, but got {type(source).__name__}."
    )
