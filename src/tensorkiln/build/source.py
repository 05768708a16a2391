"""The model that a build starts from, parsed only when it has to be."""

from __future__ import annotations

import os
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from tensorkiln.errors import InputError
from tensorkiln.network.files import Bytes, may_have_external_weights, read_file

if TYPE_CHECKING:
    import onnx_ir as ir

    from tensorkiln.network.plugins.definition import Plugin


class Source:
    """A file is read once, so the bytes that are hashed are the bytes that are compiled."""

    def __init__(self, model: Any, plugins: Any = (), languages: Collection[str] = ("triton", "cuda")) -> None:
        """`languages` are those of the plugins' kernels that the device can run."""
        if model is None:
            raise InputError("Expected a model as a path, bytes, an onnx.ModelProto or a tk.Network, but got None.")
        self.path = Path(model) if isinstance(model, str | os.PathLike) else None
        self._given = read_file(model) if self.path else bytes(model) if isinstance(model, Bytes) else model
        self._languages = languages
        self._plugins: tuple[Plugin, ...] = ()
        if plugins:
            from tensorkiln.network.plugins.loading import read_plugins

            self._plugins = read_plugins(plugins)

    @cached_property
    def model(self) -> ir.Model:
        """This build's own copy, with plugins in their composed forms unless their kernels are to run."""
        from tensorkiln.network import onnx_file
        from tensorkiln.network.network import Network, finished
        from tensorkiln.network.plugins.expansion import expand

        if isinstance(self._given, bytes):
            model = finished(onnx_file.parse(self._given, self.path))
        else:
            model = (self._given if isinstance(self._given, Network) else Network(self._given)).finished()
        expand(model, self._plugins, self._languages)
        return model

    @cached_property
    def may_use_plugins(self) -> bool:
        """Other than the built-in ones. This parses nothing."""
        return not isinstance(self._given, bytes) or any(each.name.encode() in self._given for each in self._plugins)

    def fingerprint(self) -> str:
        if isinstance(self._given, bytes) and not self.may_use_plugins and not may_have_external_weights(self._given):
            return xxhash.xxh3_128_hexdigest(self._given)
        from tensorkiln.network import onnx_file

        return onnx_file.fingerprint(self.model)
