"""Compile CUDA C++ to a cubin. It needs no GPU."""

from __future__ import annotations

import functools
from typing import Any

from cuda.bindings import nvrtc

from tensorkiln.errors import ModelError


@functools.cache
def version() -> int:
    """In the form of a driver's version."""
    try:
        major, minor = _call(nvrtc.nvrtcVersion)
    except RuntimeError as error:  # the bindings look for the library at their first call
        raise ModelError("NVRTC, which compiles CUDA C, is missing: pip install 'tensorkiln[nvrtc]'") from error
    return 1000 * major + 10 * minor


@functools.lru_cache(maxsize=256)
def compile_cubin(source: str, arch: int) -> bytes:
    from cuda.pathfinder import find_nvidia_header_directory

    version()
    headers = filter(None, map(find_nvidia_header_directory, ("cudart", "cccl")))
    options = [f"--gpu-architecture=sm_{arch}", "--std=c++17", *(f"--include-path={path}" for path in headers)]
    (program,) = _call(nvrtc.nvrtcCreateProgram, source.encode(), b"plugin.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            text = log.decode(errors="replace").rstrip("\0\n. ")
            raise ModelError(f"the plugin's CUDA C doesn't compile:\n{text or status.name}")
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, get_size: Any, get: Any) -> bytes:
    (size,) = _call(get_size, program)
    contents = bytearray(size)
    _call(get, program, contents)
    return bytes(contents)


def _call(function: Any, *arguments: Any) -> list[Any]:
    status, *results = function(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise ModelError(f"{function.__name__} failed with {status.name}")
    return results
