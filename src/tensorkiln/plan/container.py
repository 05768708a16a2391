"""The outside of an engine file: safetensors of plain bytes, the last of which is a checksum of all before it.

The safetensors package would copy every section on the way in and out, and can't checksum its own header.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence

import xxhash

from tensorkiln.errors import EngineFileError

FORMAT_VERSION = 1

Chunk = bytes | memoryview

_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 16
_HEADER_LIMIT = 1 << 16
_SIGNATURE = b'{"__metadata__":{"format":"tensorkiln-engine"'
_TENSORRT_SIGNATURES = (b"ptrt", b"ftrt")
_TENSORRT_SEARCH_BYTES = 1 << 16  # some exporters put a length and their own JSON ahead of the engine


def pack(sections: Mapping[str, Sequence[Chunk]]) -> Iterator[Chunk]:
    """The file, chunk by chunk."""
    header: dict[str, object] = {"__metadata__": {"format": "tensorkiln-engine", "version": str(FORMAT_VERSION)}}
    lengths = {name: sum(map(len, chunks)) for name, chunks in sections.items()} | {"checksum": _CHECKSUM_BYTES}
    start = 0
    for name, length in lengths.items():
        header[name] = {"dtype": "U8", "shape": [length], "data_offsets": [start, start + length]}
        start += length
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    checksum = xxhash.xxh3_128()
    for chunks in ([len(text).to_bytes(_LENGTH_BYTES, "little"), text], *sections.values()):
        for chunk in chunks:
            checksum.update(chunk)
            yield chunk
    yield checksum.digest()


def unpack(data: memoryview, label: str) -> dict[str, memoryview]:
    """The sections, as views of `data`. `label` names the file in errors."""
    if data[_LENGTH_BYTES : _LENGTH_BYTES + len(_SIGNATURE)] != _SIGNATURE:
        raise EngineFileError(f"{label} {_what_else(bytes(data[:_TENSORRT_SEARCH_BYTES]))}")
    damaged = EngineFileError(f"{label} is damaged: its contents don't match its checksum. Build or copy it again.")
    body = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
    if body > _HEADER_LIMIT:
        raise damaged
    _expect_length(data, body, label)
    try:
        header = json.loads(bytes(data[_LENGTH_BYTES:body]))
        version = header.pop("__metadata__")["version"]
        spans = {name: slice(*(body + at for at in entry["data_offsets"])) for name, entry in header.items()}
        _expect_length(data, spans["checksum"].stop, label)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise damaged from None
    if xxhash.xxh3_128_digest(data[:-_CHECKSUM_BYTES]) != data[-_CHECKSUM_BYTES:]:
        raise damaged
    if version != str(FORMAT_VERSION):
        raise EngineFileError(
            f"{label} has format version {version}, and this TensorKiln reads version {FORMAT_VERSION}. "
            "Upgrade TensorKiln, or build the engine again."
        )
    return {name: data[span] for name, span in spans.items()}


def _expect_length(data: memoryview, length: int, label: str) -> None:
    if len(data) < length:
        raise EngineFileError(f"{label} is truncated: expected at least {length:,} bytes, but it has {len(data):,}.")


def _what_else(start: bytes) -> str:
    if not start:
        return "is empty, where a TensorKiln engine was expected."
    after_prefix = 4 + int.from_bytes(start[:4], "little")
    if start.startswith(_TENSORRT_SIGNATURES) or start.startswith(_TENSORRT_SIGNATURES, after_prefix):
        return "was made by TensorRT, whose engines TensorKiln can't read. Rebuild it from the model with TensorKiln."
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not a TensorKiln engine. Fetch the real file with `git lfs pull`."
    if start[_LENGTH_BYTES:] and _SIGNATURE.startswith(start[_LENGTH_BYTES:]):
        return f"is truncated: it has only {len(start)} bytes."
    if start.startswith(b"\x08"):  # the tag of ir_version
        return "is not a TensorKiln engine. It looks like an ONNX model: build an engine from it first."
    return f"is not a TensorKiln engine: it starts with {start[:16]!r}."
