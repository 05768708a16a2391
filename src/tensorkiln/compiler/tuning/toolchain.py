"""Runs Triton's compiler. This module is imported only in worker processes."""

from __future__ import annotations

import os
import re
import subprocess
from contextlib import suppress
from dataclasses import replace
from functools import partial
from json import JSONDecodeError
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language import NVMMASharedLayout

from tensorkiln.compiler.tuning import hazards
from tensorkiln.plan.program import Kernel, MapFormat, Target
from tensorkiln.runtime.sources import load_module

_DRIVER_ELEMENTS = {8: 10, 9: 8, 10: 9}  # the GPU and the driver number a tensor map's types alike, but for these


def start() -> None:
    """Called early, so that Triton's import and the hash of its files overlap the graph's passes."""
    triton.runtime.cache.triton_key()


def build(
    kernel: Kernel, stages: int, target: Target, most_registers: int | None = None, is_secret: bool = False
) -> Kernel | str:
    """The kernel with its cubin, or why it can't be had."""
    if kernel.cubin:
        return kernel
    try:
        compiled = _compile(kernel, stages, target, most_registers, is_secret)
    except Exception as error:  # Triton has no one type for its failures, and they don't all pickle
        causes: list[BaseException] = [error]
        while causes[-1].__cause__:  # one for each jit function on the way to the fault
            causes.append(causes[-1].__cause__)
        return "\n".join(f"{type(cause).__name__}: {cause}" for cause in causes)
    if compiled.metadata.shared > target.shared_bytes:
        return f"it needs {compiled.metadata.shared} bytes of shared memory, and the GPU has {target.shared_bytes}"
    if compiled.metadata.global_scratch_size:
        return "it needs scratch memory from Triton's own runtime"
    if hazards.is_at_risk(compiled.asm["ptx"]) and hazards.loses_an_operand(_disassemble(compiled.asm["cubin"])):
        return "this Triton's assembler compiles it wrongly, which Triton 3.9 on a CUDA 13 driver does not"
    entry = re.search(r"\.entry\s+\w+\s*\((.*?)\)", compiled.asm["ptx"], re.DOTALL)
    assert entry is not None
    maps = tuple(
        MapFormat(
            _DRIVER_ELEMENTS.get(x["elem_type"], x["elem_type"]), x["elem_size"], tuple(x["block_size"]), x["swizzle"]
        )
        for x in getattr(compiled.metadata, "tensordesc_meta", None) or ()
    )
    return replace(
        kernel,
        source="",
        cubin=compiled.asm["cubin"],
        warps=compiled.metadata.num_warps,
        shared_bytes=compiled.metadata.shared,
        hidden_parameters=entry[1].count(".param") - len(kernel.parameters) - 4 * len(maps),  # sizes and strides
        maps=maps,
    )


def _disassemble(cubin: bytes) -> str:
    with NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        tools = triton.knobs.nvidia
        environment = os.environ | {"NVDISASM_PATH": str(Path(tools.nvdisasm.path).parent)}
        command = [tools.cuobjdump.path, "-sass", file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True, env=environment).stdout


def _with_layout(parameter: str) -> str:
    """Gluon wants to be told how a tensor map's tiles lie in shared memory."""
    if not parameter.startswith("tensordesc"):
        return parameter
    tile = triton.language.str_to_ty(parameter, None).block_type
    layout = NVMMASharedLayout.get_default_for([int(extent) for extent in tile.shape], tile.element_ty)
    return f"{parameter.removesuffix('>')},{layout!r}>"


def ptx(kernel: Kernel, stages: int, target: Target) -> str:
    return _compile(kernel, stages, target).asm["ptx"]


def _compile(
    kernel: Kernel, stages: int, target: Target, most_registers: int | None = None, is_secret: bool = False
) -> CompiledKernel:
    function = getattr(load_module(kernel.source), kernel.name)
    aligned = {(place,): [["tt.divisibility", 16]] for place, kind in enumerate(kernel.parameters) if kind[0] == "*"}
    kind, parameters = (
        (GluonASTSource, map(_with_layout, kernel.parameters))
        if function.is_gluon()
        else (ASTSource, kernel.parameters)
    )
    source = kind(function, dict(zip(function.arg_names, parameters, strict=True)), {}, aligned)
    options = {
        "num_warps": kernel.warps,
        "num_stages": stages,
        "maxnreg": most_registers,
        "enable_fp_fusion": True,
        "enable_reflect_ftz": False,
    }
    knobs = triton.knobs
    with knobs.nvidia.scope(), knobs.compilation.scope():
        knobs.compilation.disable_line_info = True
        # A cubin loads on any driver of its assembler's major version. Triton ships an older and a newer assembler.
        if int(knobs.nvidia.ptxas_blackwell.version.split(".")[0]) > target.driver_version // 1000:
            knobs.nvidia.ptxas_blackwell = knobs.nvidia.ptxas.path
            options["ptx_version"] = triton.backends.nvidia.compiler.ptx_get_version(knobs.nvidia.ptxas.version)
        run = partial(triton.compile, source, target=GPUTarget("cuda", target.arch, 32), options=options)
        if not is_secret:
            with suppress(OSError, JSONDecodeError):  # Triton's own cache is full, read-only or damaged
                return run()
        with TemporaryDirectory() as folder, knobs.cache.scope():
            knobs.cache.dir = folder
            return run()
