"""From trtexec's flags to an engine."""

from __future__ import annotations

import time
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import numpy as np

import tensorkiln as tk
from tensorkiln.cli.display import progress_bars
from tensorkiln.cli.trtexec.flags import BUILD_FLAGS
from tensorkiln.cli.trtexec.inputs import by_input
from tensorkiln.cli.trtexec.report import say

_EFFORTS = (0, 1, 1, 2, 3, 3)  # by optimization level


def open_engine(flags: Namespace) -> tk.Engine:
    if flags.useDLACore >= 0:
        why = "DLA can be reached only through NVIDIA's own library"
        if not flags.allowGPUFallback:
            raise tk.DeviceError(f"--useDLACore is refused: {why}. Add --allowGPUFallback to let the GPU run it all.")
        say(f"{why}, so the GPU runs the whole network.", "W")
    _check_destinations(flags)
    started = time.perf_counter()
    engine = _load(flags) if flags.loadEngine else _build(flags)
    say(f"Engine {'loaded' if flags.loadEngine else 'built'} in {time.perf_counter() - started:.6g} sec.")
    return engine


def _check_destinations(flags: Namespace) -> None:
    """Before the build, which may take minutes."""
    sources = {"model": (flags.onnx, flags.deploy, flags.model), "calibration cache": (flags.calib,)}
    sources |= {"input": tuple((flags.loadInputs or {}).values()), "engine": (flags.loadEngine,)}
    taken = {path.resolve(): kind for kind, paths in sources.items() for path in paths if path}
    for flag in ("saveEngine", "exportOutput", "exportProfile", "exportLayerInfo", "exportTimes"):
        if (path := getattr(flags, flag)) is None:
            continue
        if not path.parent.is_dir():
            raise tk.InputError(f"--{flag} can't be written: there is no folder '{path.parent}'.")
        if (kind := taken.get(path.resolve())) and (flag, kind) != ("saveEngine", "engine"):
            raise tk.InputError(f"--{flag} would overwrite the {kind} '{path}'.")


def _device(flags: Namespace) -> str | None:
    if flags.device in (None, "0"):  # which is the CPU where there is no GPU
        return None
    return f"cuda:{flags.device}" if flags.device.isdecimal() else flags.device


def _load(flags: Namespace) -> tk.Engine:
    for names, _, default, _ in BUILD_FLAGS:
        if getattr(flags, name := names.split()[0]) != default:
            say(f"--{name} has no effect, since the engine is already built.", "W")
    return tk.load(flags.loadEngine, _device(flags))


def _build(flags: Namespace) -> tk.Engine:
    if flags.onnx and (flags.model or flags.output):
        raise tk.InputError("--model and --output go with a Caffe model's --deploy, not with --onnx.")
    net = tk.Network(flags.onnx) if flags.onnx else tk.from_caffe(flags.deploy, flags.model, outputs=flags.output)
    _set_types(net, net.inputs, flags.inputIOFormats, "--inputIOFormats")
    _set_types(net, net.outputs, flags.outputIOFormats, "--outputIOFormats")
    pools = flags.memPoolSize or {}
    if others := [name for name in pools if name != "workspace" and not name.startswith("dla")]:
        raise tk.InputError(f"--memPoolSize can limit only the workspace, not {', '.join(others)}.")
    shapes, precision = _shapes(net, flags), _precision(net, flags)
    with progress_bars() as progress:
        return tk.build(
            net,
            device=_device(flags),
            shapes=shapes,
            precision=precision,
            calibration=_calibration(net, flags, precision, shapes),
            layer_precisions=_layer_precisions(flags),
            plugins=flags.plugins or (),
            workspace_bytes=pools.get("workspace", flags.workspace),
            effort=_EFFORTS[flags.builderOptimizationLevel],
            timing_cache=None if flags.noBuilderCache else flags.timingCacheFile or ...,
            progress=progress,
        )


def _layer_precisions(flags: Namespace) -> dict[str, str]:
    """In trtexec, "*" stands for the layers that are not named, wherever it comes. In tk.build, later entries win."""
    precisions, types = flags.layerPrecisions or {}, flags.layerOutputTypes or {}
    if unknown := {kind for each in types.values() for kind in each.split("+")} - {"fp32", "fp16", "bf16", "int8"}:
        raise tk.InputError(f"--layerOutputTypes can't convert a layer's output to {', '.join(sorted(unknown))}.")
    pinned = {name: "fp32" for name, each in types.items() if "fp32" in each.split("+")} | precisions
    return dict(sorted(pinned.items(), key=lambda entry: entry[0] != "*"))


def _set_types(net: tk.Network, tensors: Sequence[tk.Tensor], types: list[str] | None, flag: str) -> None:
    if types is None:
        return
    if len(types) not in (1, len(tensors)):
        raise tk.InputError(f"{flag} needs one entry, or one for each of {[x.name for x in tensors]}.")
    for x, dtype in zip(tensors, types * len(tensors), strict=False):
        if dtype == "int8" and x.dtype != np.int8:
            raise tk.InputError(f"{flag} can't make '{x.name}' int8: TensorKiln has no scaled inputs or outputs.")
        net.set_type(x, dtype)


def _shapes(net: tk.Network, flags: Namespace) -> dict[str, Any]:
    if batch := flags.maxBatch or flags.batch:  # TensorRT tunes for the largest batch
        return {str(x.shape[0]): tk.Range(1, batch, batch) for x in net.inputs if x.shape}
    names = [x.name for x in net.inputs]
    least, usual, most = (by_input(flags, f"{corner}Shapes", names) for corner in ("min", "opt", "max"))
    if (least or most) and not least.keys() == usual.keys() == most.keys():
        raise tk.InputError("--minShapes, --optShapes and --maxShapes must all name the same inputs.")
    fixed = by_input(flags, "shapes", names) | usual
    shapes: dict[str, Any] = fixed | {name: tk.Range(least[name], usual[name], most[name]) for name in least}
    known = net.default_sizes | _named_sizes(net, fixed)
    for x in net.inputs:
        if x.name in shapes or x.shape is None or all(size in known or _is_fixed(size) for size in x.shape):
            continue
        shapes[x.name] = tuple(size if _is_fixed(size) else known.get(str(size), 1) for size in x.shape)
        say(f"No shape is given for '{x.name}', so it is built for {shapes[x.name]}.", "W")
    return shapes


def _is_fixed(size: object) -> bool:
    return isinstance(size, int) and size >= 0


def _named_sizes(net: tk.Network, shapes: dict[str, Any]) -> dict[str, int]:
    pairs = (pair for x in net.inputs for pair in zip(x.shape or (), shapes.get(x.name, ()), strict=False))
    return {name: size for name, size in pairs if isinstance(name, str)}


def _precision(net: tk.Network, flags: Namespace) -> str | None:
    """The flags allow precisions, and the narrowest is taken."""
    allowed = [name for name in ("fp8", "int8", "best", "fp16", "bf16") if getattr(flags, name)]
    if allowed and flags.stronglyTyped:
        raise tk.InputError(f"--stronglyTyped keeps the model's types, so --{allowed[0]} can't apply.")
    if allowed[:1] == ["best"]:
        return "int8" if flags.calib or net.is_quantized else "fp16"
    if allowed:
        return allowed[0]
    return None if flags.noTF32 or net.has_16_bit_floats else "tf32"


def _calibration(net: tk.Network, flags: Namespace, precision: str | None, shapes: dict[str, Any]) -> Any:
    if precision not in ("int8", "fp8") or net.is_quantized:
        if flags.calib:
            say("--calib has no effect without --int8, or on a model that has its own scales.", "W")
        return None
    if flags.calib:
        if not flags.calib.is_file():
            raise tk.InputError(f"The calibration cache '{flags.calib}' is missing.")
        return tk.Calibration(cache=flags.calib)
    if flags.saveEngine or flags.exportOutput or flags.dumpOutput:
        raise tk.InputError(
            f"Without --calib, --{precision} takes its scales from noise. That serves for timing, but gives wrong "
            "outputs, so neither they nor the engine are saved. Give --calib, or `tensorkiln build --calibration`."
        )
    say(f"Without --calib, --{precision} takes its scales from noise: only the timings mean anything.", "W")
    with tk.build(net, device="cpu", shapes=shapes, plugins=flags.plugins or ()) as in_floats:
        return tk.Calibration(in_floats.sample_inputs(), method="minmax", tolerance=None)
