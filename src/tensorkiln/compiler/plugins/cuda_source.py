"""A user's CUDA kernel, inlined into an entry point that takes only pointers and open sizes.

The C++ compiler then checks and converts each argument, deduces template parameters, and folds the constants.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.compiler.kernels.code import is_wide
from tensorkiln.errors import ModelError
from tensorkiln.network.plugins.launcher import Buffer, Launch
from tensorkiln.plan import sizes

_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "int",
    "uint32": "unsigned int",
    "int64": "long long",
    "uint64": "unsigned long long",
    "float16": "__half",
    "bfloat16": "__nv_bfloat16",
    "float32": "float",
    "float64": "double",
}
_HEADERS = {"__half": "cuda_fp16.h", "__nv_bfloat16": "cuda_bf16.h"}

_FRAME = """\
{includes}
#undef __global__
#undef __launch_bounds__
#define __global__ __device__ __forceinline__
#define __launch_bounds__(...)
#line 1 "{name}.cu"
{source}

#line 1 "launch"
extern "C" __attribute__((global)) void __attribute__((launch_bounds({threads}))) {name}({parameters}) {{
    {kernel}({arguments});
}}
"""


def entry_source(name: str, launch: Launch, parameters: Sequence[Buffer | sizes.Expr]) -> str:
    types = {parameter: _parameter_type(parameter, launch) for parameter in parameters}
    names = {parameter: f"given_{place}" for place, parameter in enumerate(parameters)}
    arguments = [names[x] if isinstance(x, Buffer | sizes.Expr) else _literal(x) for x in launch.arguments]
    headers = [header for kind, header in _HEADERS.items() if any(kind in each for each in types.values())]
    return _FRAME.format(
        includes="".join(f"#include <{header}>\n" for header in headers),
        name=name,
        source=launch.kernel.source.removeprefix("\ufeff"),
        threads=launch.kernel.threads,
        kernel=launch.kernel.name,
        parameters=", ".join(f"{types[x]} {names[x]}" for x in parameters),
        arguments=", ".join(arguments),
    )


def _parameter_type(parameter: Buffer | sizes.Expr, launch: Launch) -> str:
    if isinstance(parameter, sizes.Expr):
        return "long long" if is_wide(parameter) else "int"
    if parameter.dtype.name not in _TYPES:
        raise ModelError(f"a CUDA kernel can't take a tensor of {parameter.dtype}")
    return f"{'' if parameter in launch.written else 'const '}{_TYPES[parameter.dtype.name]}*"


def _literal(value: Any) -> str:
    if value is None:
        return "nullptr"
    if isinstance(value, bool | int):
        return str(value).lower()
    if not isinstance(value, float):
        raise ModelError(f"a CUDA kernel takes tensors, arrays, numbers and None, but got {value!r:.200}")
    if not math.isfinite(value):
        return f"__uint_as_float({np.float32(value).view(np.uint32)}u)"
    # ONNX's attributes are FP32. Other numbers keep all their digits, for a parameter that is a double.
    return f"{value!r}f" if abs(value) < 2**127 and float(np.float32(value)) == value else repr(value)
