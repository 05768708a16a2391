"""Turns generated kernel text into a module, without a file."""

from __future__ import annotations

import linecache
import sys
from types import ModuleType

import xxhash


def load_module(source: str) -> ModuleType:
    """Execute `source`, once per process. `inspect`, which Triton reads kernels with, finds its lines."""
    name = f"tensorkiln_kernel_{xxhash.xxh3_128_hexdigest(source.encode())}"
    if name not in sys.modules:
        module = ModuleType(name)
        module.__file__ = filename = f"{name}.py"
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        exec(compile(source, filename, "exec", dont_inherit=True), module.__dict__)
        sys.modules[name] = module
    return sys.modules[name]
