"""Model files as bytes. Nothing here imports onnx, so that a cached build never pays for it."""

from __future__ import annotations

import os
from pathlib import Path

from tensorkiln.errors import ModelError

PathLike = str | os.PathLike[str]
Bytes = bytes | bytearray | memoryview

PROTOBUF_LIMIT = 2**31 - 1

_EXPORT = "export the model with torch.onnx.export"
_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the file itself with `git lfs pull`",
    b"PK\x03\x04": f"a zip archive, as PyTorch checkpoints are; unpack it, or {_EXPORT}",
    b"\x80\x02": f"a pickle, as older PyTorch checkpoints are; {_EXPORT}",
    b"\x89HDF": "an HDF5 file, as Keras models are; convert it with tf2onnx",
    b"\x1f\x8b": "a gzip archive; unpack it first",
    b"ptrt": "a TensorRT engine; give the ONNX model that it was built from",
    b"ftrt": "a TensorRT engine; give the ONNX model that it was built from",
    b"<!DOCTYPE": "a web page; download the raw file",
    b"<html": "a web page; download the raw file",
}


def read_file(path: PathLike, what: str = "model") -> bytes:
    try:
        with Path(path).open("rb") as file:
            if (size := os.fstat(file.fileno()).st_size) > PROTOBUF_LIMIT:
                found = foreign_kind(file.read(4096)) or "too large; save a model this large with external weights"
                raise ModelError(f"Expected a {what} file under 2 GiB, but '{path}' ({size:,} bytes) is {found}.")
            return file.read()
    except OSError as error:
        raise ModelError(f"Can't read the {what} '{path}': {error.strerror}.") from error


def foreign_kind(data: bytes) -> str | None:
    """What a file is that was taken for a model, and what to do about it."""
    head = data[:4096]
    if not head:
        return "empty"
    if head[8:10] == b'{"':
        if b"tensorkiln-engine" in head:
            return "a TensorKiln engine already; load it, or give the model that it was built from"
        return "a safetensors file, which holds weights but no graph"
    if head[4:8] == b"TFL3":
        return "a TensorFlow Lite model; convert it with tf2onnx"
    return next((kind for signature, kind in _SIGNATURES.items() if head.lstrip().startswith(signature)), None)


def may_have_external_weights(data: bytes) -> bool:
    """False only if no tensor names a file: each that does holds the key "location" in this encoding."""
    return b"\x0a\x08location" in data
