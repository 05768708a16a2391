"""Parse a prototxt, a caffemodel and a mean file."""

from __future__ import annotations

import io
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from google.protobuf import text_format
from google.protobuf.message import DecodeError

from tensorkiln.errors import ModelError
from tensorkiln.network.caffe.schema import enum_name, new_message
from tensorkiln.network.files import Bytes, PathLike, foreign_kind, read_file

File = PathLike | Bytes


def read_prototxt(file: File, check_layers: Callable[[list[Any]], None]) -> Any:
    """A field that we don't know might change the result, so it is an error. Unknown layers are reported first."""
    data, label = _read(file, "prototxt")
    text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig", errors="replace").read()
    try:
        net = text_format.Parse(text, new_message("Net"), allow_unknown_field=True)
        if not active_layers(net):
            raise text_format.ParseError("it has no layers")
        check_layers(active_layers(net))
        return text_format.Parse(text, new_message("Net"))
    except (text_format.ParseError, RecursionError) as error:
        kind = foreign_kind(data) or ("\0" in text and "not UTF-8 text")
        reason = f"it is {kind}" if kind else str(error)[:300].rstrip(".")
        raise ModelError(f"Can't read {label} as a Caffe prototxt: {reason}.") from error


def layer_type(layer: Any) -> str:
    return layer.type if isinstance(layer.type, str) else enum_name(layer, "type")


def active_layers(net: Any) -> list[Any]:
    """The layers that run at inference."""

    def applies(rule: Any) -> bool:
        level, stages = net.state.level, set(net.state.stage)
        return (
            enum_name(rule, "phase") == "TEST"
            and (not rule.HasField("min_level") or level >= rule.min_level)
            and (not rule.HasField("max_level") or level <= rule.max_level)
            and stages.issuperset(rule.stage)
            and stages.isdisjoint(rule.not_stage)
        )

    return [
        layer
        for layer in (*net.layer, *net.layers)
        if (any(map(applies, layer.include)) if layer.include else not any(map(applies, layer.exclude)))
    ]


def read_weights(file: File) -> dict[str, list[np.ndarray]]:
    """Each layer's blobs, by its name."""
    stored, label = _read_binary(file, "Weights", "caffemodel")
    weights: dict[str, list[np.ndarray]] = {}
    for layer in (*stored.layer, *stored.layers):
        name = layer.name.decode(errors="replace")
        if layer.blobs and name in weights:
            raise ModelError(f"Two layers with weights are named '{name}' in {label}.")
        if layer.blobs:
            weights[name] = [_as_array(blob, f"A weight of layer '{name}' in {label}") for blob in layer.blobs]
    return weights


def read_caffe_mean(file: File) -> np.ndarray:
    """The array in a .binaryproto file."""
    blob, label = _read_binary(file, "Blob", "binaryproto")
    return _as_array(blob, f"The mean in {label}")


def _read(file: File, what: str) -> tuple[bytes, str]:
    return (bytes(file), "the data given") if isinstance(file, Bytes) else (read_file(file, what), f"'{file}'")


def _read_binary(file: File, message_name: str, what: str) -> tuple[Any, str]:
    data, label = _read(file, what)
    message = new_message(message_name)
    try:
        message.ParseFromString(data)
    except DecodeError:
        message.Clear()
    if not message.ListFields():
        kind = foreign_kind(data) or "truncated, damaged or in another format"
        raise ModelError(f"Expected a Caffe {what}, but {label} ({len(data):,} bytes) is {kind}.")
    return message, label


def _as_array(blob: Any, what: str) -> np.ndarray:
    shape = (blob.num, blob.channels, blob.height, blob.width) if blob.HasField("num") else tuple(blob.shape.dim)
    dtype, data = (np.dtype("<f8"), blob.double_data) if blob.double_data else (np.dtype("<f4"), blob.data)
    packed = b"".join(data)
    if len(shape) > 32 or min(shape, default=1) < 1 or len(packed) != math.prod(shape) * dtype.itemsize:
        raise ModelError(f"{what} has shape {shape}, but {len(packed) // dtype.itemsize:,} values.")
    return np.frombuffer(packed, dtype).astype(np.float32, copy=False).reshape(shape)
