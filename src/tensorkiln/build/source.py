"""The model that a build starts from, parsed only when it has to be."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from tensorkiln.errors import InputError
from tensorkiln.network.files import Bytes, may_have_external_weights, read_file

if TYPE_CHECKING:
    import onnx_ir as ir


class Source:
    """A file is read once, so the bytes that are hashed are the bytes that are compiled."""

    def __init__(self, model: Any) -> None:
        if model is None:
            raise InputError("Expected a model as a path, bytes, an onnx.ModelProto or a tk.Network, but got None.")
        self.path = Path(model) if isinstance(model, str | os.PathLike) else None
        self._given = read_file(model) if self.path else bytes(model) if isinstance(model, Bytes) else model

    @cached_property
    def model(self) -> ir.Model:
        """This build's own copy."""
        from tensorkiln.network import onnx_file
        from tensorkiln.network.network import Network, finished

        if isinstance(self._given, bytes):
            return finished(onnx_file.parse(self._given, self.path))
        return (self._given if isinstance(self._given, Network) else Network(self._given)).finished()

    def fingerprint(self) -> str:
        if isinstance(self._given, bytes) and not may_have_external_weights(self._given):
            return xxhash.xxh3_128_hexdigest(self._given)
        from tensorkiln.network import onnx_file

        return onnx_file.fingerprint(self.model)
