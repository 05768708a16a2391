"""Read, write and fingerprint ONNX models."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import xxhash
from google.protobuf.message import DecodeError, Message

from tensorkiln.errors import ModelError
from tensorkiln.network.files import PROTOBUF_LIMIT, foreign_kind
from tensorkiln.network.graphs import all_graphs, normalize
from tensorkiln.network.limits import TOO_DEEP, refuse_deep_graphs
from tensorkiln.network.weights import WeightReader, replace_tensors

# Leaves room in the file for the graph itself.
INLINE_WEIGHTS_LIMIT = PROTOBUF_LIMIT - 2**27
_TENSOR_TEXT = [onnx.TensorProto.DESCRIPTOR.fields_by_name[name] for name in ("name", "external_data")]


def parse(data: bytes, path: Path | None) -> ir.Model:
    try:
        proto = onnx.ModelProto.FromString(data)
    except DecodeError as error:
        if "MaxDepth" in str(error):
            raise ModelError(f"The model is damaged, or {TOO_DEEP}.") from error
        proto = onnx.ModelProto()
    # The operator sets follow the graph in a file, so they are what a cut between two fields loses.
    if not (proto.HasField("graph") and proto.opset_import):
        source = f"'{path}'" if path else "the data given"
        raise ModelError(f"Expected an ONNX model, but {source} ({len(data):,} bytes) is {_diagnose(data, path)}.")
    _escape_invalid_text(proto)
    return from_proto(proto, path)


def _escape_invalid_text(message: Any) -> None:
    """Protobuf gives text that is not UTF-8 as bytes, which it then refuses to write."""

    def escaped(text: str | bytes) -> str:
        return text.decode(errors="backslashreplace") if isinstance(text, bytes) else text

    # Listing a tensor's fields would copy its data.
    is_tensor = isinstance(message, onnx.TensorProto)
    fields = [(each, getattr(message, each.name)) for each in _TENSOR_TEXT] if is_tensor else message.ListFields()
    for field, value in fields:
        if field.type == field.TYPE_MESSAGE:
            for inner in [value] if isinstance(value, Message) else value:
                _escape_invalid_text(inner)
        elif field.type == field.TYPE_STRING and isinstance(value, bytes):
            setattr(message, field.name, escaped(value))
        elif field.type == field.TYPE_STRING and not isinstance(value, str):
            value[:] = [escaped(text) for text in value]


def _diagnose(data: bytes, path: Path | None) -> str:
    if kind := foreign_kind(data):
        return kind
    if path and path.suffix.lower() in (".prototxt", ".caffemodel"):
        return "part of a Caffe model; open it with tk.from_caffe"
    starts_with_ir_version = data.startswith(b"\x08")
    return "truncated or damaged" if starts_with_ir_version else f"in another format: it starts with {data[:16]!r}"


def from_proto(proto: onnx.ModelProto, path: Path | None = None) -> ir.Model:
    refuse_deep_graphs(proto)
    if proto.graph.sparse_initializer:
        raise ModelError(f"Weight '{proto.graph.sparse_initializer[0].values.name}' is sparse. Store it as dense.")
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        raise ModelError(f"The ONNX model is invalid: {_root_cause(error)}") from error
    replace_tensors(model, WeightReader(path))
    normalize(model)
    return model


def _root_cause(error: BaseException) -> BaseException:
    return _root_cause(error.__cause__) if error.__cause__ else error


def fingerprint(model: ir.Model) -> str:
    """Weights are hashed one by one, since a whole model may not fit a protobuf message."""

    def as_digest(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        digest = xxhash.xxh3_128(f"{tensor.dtype} {tensor.shape}".encode())
        is_text = tensor.dtype == ir.DataType.STRING
        digest.update(repr(tensor.numpy().tolist()).encode() if is_text else tensor.tobytes())
        return ir.tensor(np.frombuffer(digest.digest(), np.uint8), name=tensor.name)

    outline = model.clone()
    replace_tensors(outline, as_digest)
    return xxhash.xxh3_128_hexdigest(ir.to_proto(outline).SerializeToString(deterministic=True))


def needs_external_weights(model: ir.Model) -> bool:
    weights = (value.const_value for graph in all_graphs(model) for value in graph.initializers.values())
    return sum(tensor.nbytes for tensor in weights if tensor is not None) > INLINE_WEIGHTS_LIMIT


def save(model: ir.Model, path: Path) -> None:
    weights_name = f"{path.name}.data" if needs_external_weights(model) else None
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".tensorkiln-") as folder:
            ir.save(model, Path(folder, path.name), format="protobuf", external_data=weights_name)
            for name in filter(None, (weights_name, path.name)):
                with Path(folder, name).open("r+b") as file:
                    os.fsync(file.fileno())
                Path(folder, name).replace(path.with_name(name))
    except OSError as error:
        raise ModelError(f"Can't write the model '{path}': {error.strerror}.") from error
