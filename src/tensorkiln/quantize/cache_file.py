"""TensorRT's calibration cache, and the record, beside it or in it, that says what one of ours was made from."""

from __future__ import annotations

import base64
import codecs
import json
import math
import re
import struct
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path

import xxhash

from tensorkiln.errors import InputError
from tensorkiln.plan.files import write_atomically
from tensorkiln.quantize.calibration import Span

FORMAT_VERSION = 1
_LEVELS = 127
_ALGORITHMS = {"minmax": "MinMaxCalibration", "percentile": "LegacyCalibration"}
_LARGEST_BYTES = 2**28
# A record inside a cache is cut into entries that name no tensor, as TensorRT's own for its unnamed layers do.
_RECORD_ENTRY = "(Unnamed TensorKiln record {}) {}: 3f800000"
_RECORD_PIECE = re.compile(r"\(Unnamed TensorKiln record \d+\) ([\w=-]+):")
_PIECE_LENGTH = 200


@dataclass
class Origin:
    """All that TensorRT's format has no room for."""

    model: str
    data: str  # a fingerprint of the samples and of the settings that ranges depend on
    spans: dict[str, Span] = field(default_factory=dict)
    means: dict[str, list[float]] = field(default_factory=dict)
    moved: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class CacheFile:
    spans: dict[str, Span]
    origin: Origin | None  # None if another program made it, or somebody edited it


def parse_cache(data: bytes, path: Path) -> dict[str, Span]:
    header, *lines = re.split(r"\r\n|\r|\n", _text(data).strip("\0 \t\r\n"))
    if not re.fullmatch(r"TRT-\d+-\w+\s*", header, re.IGNORECASE):
        raise InputError(
            f"'{path}' is no calibration cache: it starts with {header[:40]!r}, and not with a line such as "
            "'TRT-8600-EntropyCalibration2'."
        )
    spans = {}
    for number, line in enumerate(lines, 2):
        if not line.strip():
            continue
        name, _, digits = (part.strip() for part in line.rpartition(":"))
        # TensorRT writes a scale of zero as a single digit.
        is_entry = name and re.fullmatch(r"[0-9a-fA-F]{8}|0", digits)
        scale = struct.unpack(">f", bytes.fromhex(digits.zfill(8)))[0] if is_entry else math.nan
        if not scale >= 0:
            raise InputError(f"Line {number} of the calibration cache '{path}' is not 'NAME: SCALE': {line[:80]!r}.")
        if 0 < scale < math.inf and not name.startswith("(Unnamed "):
            spans[name] = (-scale * _LEVELS, scale * _LEVELS)
    return spans


def read_cache(path: Path) -> CacheFile | None:
    """None if the file is missing or empty."""
    if not (data := _read(path)):
        return None
    spans = parse_cache(data, path)
    try:
        record = json.loads(_record_in(data) or _read(_beside(path)))
        if record["version"] != FORMAT_VERSION or record["cache"] != _digest(spans, record["origin"]):
            return CacheFile(spans, None)
        origin = Origin(**record["origin"])
        origin.spans = {name: (float(low), float(high)) for name, (low, high) in origin.spans.items()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, zlib.error):
        return CacheFile(spans, None)
    return CacheFile(origin.spans, origin)


def write_cache(path: Path, origin: Origin, method: str, is_single_file: bool) -> None:
    lines = [f"TRT-8600-{_ALGORITHMS.get(method, 'EntropyCalibration2')}"]
    for name, (low, high) in origin.spans.items():
        if name.isprintable() and name.strip():
            lines.append(f"{name}: {struct.pack('>f', max(-low, high) / _LEVELS).hex()}")
    fields, spans = asdict(origin), parse_cache("\n".join(lines).encode(), path)
    record = json.dumps({"version": FORMAT_VERSION, "cache": _digest(spans, fields), "origin": fields}).encode()
    try:
        if is_single_file:
            lines += _as_entries(record)
        else:
            write_atomically(_beside(path), [record])
        write_atomically(path, [f"{line}\n".encode() for line in lines])
    except OSError as error:
        raise InputError(f"The calibration cache '{path}' can't be written: {error.strerror}.") from error


def cache_fingerprint(path: Path) -> list[str]:
    return [xxhash.xxh3_128_hexdigest(_read(each)) for each in (path, _beside(path))]


def _as_entries(record: bytes) -> list[str]:
    packed = base64.urlsafe_b64encode(zlib.compress(record)).decode()
    pieces = (packed[start : start + _PIECE_LENGTH] for start in range(0, len(packed), _PIECE_LENGTH))
    return [_RECORD_ENTRY.format(number, piece) for number, piece in enumerate(pieces)]


def _record_in(data: bytes) -> bytes:
    packed = base64.urlsafe_b64decode("".join(_RECORD_PIECE.findall(_text(data))))
    return zlib.decompressobj().decompress(packed, _LARGEST_BYTES)


def _text(data: bytes) -> str:
    # PowerShell's redirection writes UTF-16.
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    return data.decode(encoding, "backslashreplace")


def _beside(path: Path) -> Path:
    return path.with_name(f"{path.name}.tensorkiln.json")


def _digest(spans: dict[str, Span], origin: object) -> str:
    """Of the content, so that a change of line ends is no edit."""
    return xxhash.xxh3_128_hexdigest(json.dumps([spans, origin]).encode())


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > _LARGEST_BYTES:
            raise InputError(f"'{path}' is too large for a calibration cache: over {_LARGEST_BYTES:,} bytes.")
        return path.read_bytes()
    except FileNotFoundError:
        return b""
    except OSError as error:
        raise InputError(f"The calibration cache '{path}' can't be read: {error.strerror}.") from error
