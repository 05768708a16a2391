"""The ONNX and Caffe parsers."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

import tensorkiln as tk
from tensorkiln.trt.base import Only, Strict, item
from tensorkiln.trt.enums import Choice, ErrorCode, OnnxParserFlag
from tensorkiln.trt.logger import ILogger, reporting_to
from tensorkiln.trt.network import INetworkDefinition
from tensorkiln.trt.parsed import adopt
from tensorkiln.trt.plugins import COMPILED_PLUGINS
from tensorkiln.trt.tensor import ITensor
from tensorkiln.trt.values import DataType


class ParserError:
    def __init__(self, code: Choice, description: str, node: int = -1, name: str = "", operator: str = "") -> None:
        self.code, self.desc = lambda: code, lambda: description
        self.node, self.node_name, self.node_operator = lambda: node, lambda: name, lambda: operator
        self.file, self.line, self.func = lambda: __name__, lambda: 0, lambda: "parse"

    def __repr__(self) -> str:
        return f"In node {self.node()} ({self.node_name() or self.func()}): {self.code().name}: {self.desc()}"


class OnnxParser(Strict):
    flags = OnnxParserFlag.NATIVE_INSTANCENORM.bit

    def __init__(self, network: INetworkDefinition, logger: ILogger) -> None:
        self._network, self._logger = network, logger
        self._errors: list[ParserError] = []

    num_errors = property(lambda self: len(self._errors))

    def parse(self, model: Any, path: str | None = None) -> bool:
        """`path` is where the model's file is, or would be: its external weights lie beside it."""
        if isinstance(model, str | os.PathLike):
            raise tk.InputError(f"parse takes a model's bytes. For the file '{model}', call parse_from_file.")
        return self._parse(bytes(model), path)

    def parse_from_file(self, model: str | os.PathLike[str]) -> bool:
        return self._parse(model, None)

    def supports_operator(self, op_name: str) -> bool:
        return _is_known(op_name, "")

    def get_error(self, index: int) -> ParserError:
        return item(self._errors, index)

    def clear_errors(self) -> None:
        self._errors.clear()

    def set_flag(self, flag: Choice) -> None:
        self.flags |= flag.bit

    def clear_flag(self, flag: Choice) -> None:
        self.flags &= ~flag.bit

    def get_flag(self, flag: Choice) -> bool:
        return bool(self.flags & flag.bit)

    def get_layer_output_tensor(self, name: str, i: int) -> ITensor | None:
        return next((layer.get_output(i) for layer in self._network._layers if layer._parsed_name == name), None)

    def get_used_vc_plugin_libraries(self) -> list[str]:
        return []

    def _parse(self, source: Any, path: str | None) -> bool:
        try:
            model = tk.Network(source, path=path)
            errors = _unknown_operators(model)
            if not errors:
                tensors = adopt(self._network, model)
                self._network._is_implicit = False
                self._network._outputs += [tensors[x.name] for x in model.outputs]
        except tk.Error as error:
            errors = [ParserError(ErrorCode.MODEL_DESERIALIZE_FAILED, str(error))]
        for each in errors:
            self._logger.log(ILogger.ERROR, each.desc())
        self._errors += errors
        return not errors


def _is_known(operator: str, domain: str) -> bool:
    """What the compiler refuses of a known operator shows when the engine is built."""
    import onnx

    is_standard = onnx.defs.has(operator, "" if domain == "ai.onnx" else domain)
    return is_standard or any(plugin.name == operator for plugin in tk.Plugin.registered())


def _unknown_operators(model: tk.Network) -> list[ParserError]:
    functions = {(domain, name) for domain, name, _ in model.model.functions}
    return [
        ParserError(
            ErrorCode.UNSUPPORTED_NODE,
            f"Node '{node.name}' is a {node.op_type}, which is no ONNX operator or plugin. {COMPILED_PLUGINS}",
            place,
            node.name or "",
            node.op_type,
        )
        for place, node in enumerate(model.model.graph)
        if (node.domain, node.op_type) not in functions and not _is_known(node.op_type, node.domain)
    ]


class IBlobNameToTensor(Strict):
    def __init__(self, tensors: dict[str, ITensor]) -> None:
        self._tensors = tensors

    def find(self, name: str) -> ITensor | None:
        return self._tensors.get(name)


class CaffeParser(Strict):
    protobuf_buffer_size = 1 << 31
    plugin_namespace = ""
    plugin_factory_v2 = plugin_factory = Only(None, COMPILED_PLUGINS)

    def parse(self, deploy: Any, model: Any, network: INetworkDefinition, dtype: DataType = DataType.FLOAT) -> Any:
        """It marks no outputs. Weights are kept as in the file, whatever `dtype`: the builder's flags narrow them."""
        with reporting_to(network.builder.logger):
            parsed = tk.from_caffe(deploy, model)
            tensors, sizes = adopt(network, parsed), parsed.default_sizes
            network._is_implicit = network._is_implicit is not False
            for x in parsed.inputs:
                declared: list[Any] = [sizes.get(str(size), size) for size in x.shape or ()]
                tensors[x.name].shape = declared[network._is_implicit :]
            return IBlobNameToTensor(tensors)
        return None

    def parse_buffer(
        self, deploy_buffer: Any, model_buffer: Any, network: INetworkDefinition, dtype: DataType = DataType.FLOAT
    ) -> Any:
        return self.parse(bytes(deploy_buffer), bytes(model_buffer), network, dtype)

    def parse_binary_proto(self, filename: str) -> np.ndarray:
        return tk.read_caffe_mean(filename).ravel()


def shutdown_protobuf_library() -> None:
    """There is nothing to shut down."""
