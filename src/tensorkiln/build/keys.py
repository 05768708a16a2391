"""The cache key: everything that an engine depends on."""

from __future__ import annotations

import functools
import importlib.util
import os
from pathlib import Path

import xxhash

from tensorkiln.build.request import Request

_PACKAGE = Path(__file__).resolve().parent.parent


def engine_key(fingerprint: str, request: Request) -> str:
    parts = (fingerprint, request, _own_source(), _toolchain() if request.target else None)
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


@functools.cache
def _own_source() -> str:
    digest = xxhash.xxh3_128()
    for path in sorted(_PACKAGE.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _toolchain() -> list[object]:
    """Tells versions of Triton and ptxas apart by their files, since importing or running them is slow."""
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None:
        return []
    entry = Path(spec.origin)  # holds Triton's version
    binaries = [*entry.parent.glob("_C/libtriton*"), *entry.parent.glob("backends/nvidia/bin/ptxas*")]
    overrides = [Path(value) for name, value in os.environ.items() if name.startswith("TRITON_PTXAS")]
    sizes = sorted((path.name, path.stat().st_size) for path in binaries + overrides if path.is_file())
    return [xxhash.xxh3_128_hexdigest(entry.read_bytes()), sizes]
