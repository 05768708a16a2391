"""trtexec's flags. Each works, is logged as having no effect, or is refused by name."""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import tensorkiln as tk

_TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"} | {
    name: name for name in ("int32", "int64", "int8", "uint8", "bool")
}
_UNIT_BYTES = {"b": 1, "k": 2**10, "m": 2**20, "": 2**20, "g": 2**30}
# CUDA graphs are always used, and the others steer only TensorRT's search for tactics, or how it waits.
_SWITCHES_WITHOUT_EFFECT = (
    "explicitBatch useCudaGraph noCudaGraph useSpinWait threads separateProfileRun directIO noCompilationCache "
    "versionCompatible excludeLeanRuntime heuristic monitorMemory"
)
_VALUES_WITHOUT_EFFECT = (
    "precisionConstraints profilingVerbosity tacticSources avgTiming minTiming maxAuxStreams sparsity nvtxMode preview "
    "maxTactics tilingOptimizationLevel"
)


def _pairs(convert: Callable[[str], Any]) -> Callable[[str], dict[str, Any]]:
    """NAME:VALUE,... A name may hold colons, and commas too if it is in single quotes."""

    def pairs(text: str) -> dict[str, Any]:
        parts = [part.rpartition(":") for part in re.findall(r"(?:'[^']*'|[^,])+", text)]
        if not parts or not all(name for name, _, _ in parts):
            raise argparse.ArgumentTypeError(f"expected NAME:VALUE,... but got '{text}'")
        return {name.strip().strip("'"): convert(value.strip()) for name, _, value in parts}

    return pairs


def _shape(text: str) -> tuple[int, ...]:
    sizes = [] if text in ("", "scalar") else text.lower().split("x")
    if not all(size.isdecimal() for size in sizes):
        raise argparse.ArgumentTypeError(f"expected a shape such as 1x3x224x224, but got '{text}'")
    return tuple(map(int, sizes))


def _bytes(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([bkmg]?)(?:i?b)?", text.lower())):
        raise argparse.ArgumentTypeError(f"expected a size in MiB, or such as 2G, but got '{text}'")
    return int(float(match[1]) * _UNIT_BYTES[match[2]])


def _formats(text: str) -> list[str]:
    entries = [entry.partition(":") for entry in text.lower().split(",")]
    if not all(kind in _TYPES and "chw" in layouts.split("+") for kind, _, layouts in entries):
        raise argparse.ArgumentTypeError(f"TensorKiln has only linear formats, such as fp16:chw, but got '{text}'")
    return [_TYPES[kind] for kind, _, _ in entries]


def _within(kind: type, least: float, most: float = 1e9) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not (math.isfinite(value := kind(text)) and least <= value <= most):
            raise argparse.ArgumentTypeError(f"expected a number from {least} to {most:g}, but got {text}")
        return value

    return number


def _names(text: str) -> list[str]:
    return text.split(",")


def _percentiles(text: str) -> list[float]:
    return list(map(_within(float, 0, 100), text.split(",")))


def _path(text: str) -> Path:
    return Path(text).expanduser()  # a shell leaves the ~ in --flag=~/file alone


# Names, what reads the value (None for a switch), the default, and the help.
Flag = tuple[str, Any, Any, str]
BUILD_FLAGS: list[Flag] = [
    ("onnx", _path, None, "An ONNX model."),
    ("deploy", _path, None, "A Caffe prototxt."),
    ("model", _path, None, "Its caffemodel."),
    ("output", _names, None, "The blobs to return. It may be repeated."),
    ("minShapes", _pairs(_shape), None, "The least shapes, as a:1x3x224x224,b:1x128."),
    ("optShapes", _pairs(_shape), None, "The shapes to tune for."),
    ("maxShapes", _pairs(_shape), None, "The largest shapes."),
    ("maxBatch", _within(int, 1), None, "The largest batch of a Caffe model."),
    ("fp16", None, False, "Compute in FP16."),
    ("bf16", None, False, "Compute in BF16."),
    ("int8", None, False, "Compute in INT8."),
    ("fp8", None, False, "Compute in FP8."),
    ("best", None, False, "INT8 where there are scales for it, else FP16."),
    ("calib", _path, None, "A calibration cache."),
    ("noTF32", None, False, "Compute in full FP32."),
    ("stronglyTyped", None, False, "Keep the model's types."),
    ("layerPrecisions", _pairs(str), None, "Such as '/head/*:fp32'."),
    ("layerOutputTypes", _pairs(str), None, "The same form. fp32 pins a layer, and other types change nothing."),
    ("inputIOFormats", _formats, None, "The inputs' types, such as fp16:chw."),
    ("outputIOFormats", _formats, None, "The outputs' types."),
    ("memPoolSize", _pairs(_bytes), None, "workspace:N, in MiB."),
    ("workspace", _bytes, None, "The same."),
    ("builderOptimizationLevel", _within(int, 0, 5), 3, "0 times no kernels, and 5 the most."),
    ("timingCacheFile", _path, None, "Where to remember kernel timings."),
    ("noBuilderCache", None, False, "Remember none."),
    ("plugins staticPlugins dynamicPlugins", _names, None, "Python files that define plugins. They are run."),
]
_OTHER_FLAGS: list[Flag] = [
    ("loadEngine", _path, None, "An engine, in place of a model."),
    ("saveEngine", _path, None, "Where to save the engine."),
    ("skipInference buildOnly", None, False, "Only build."),
    ("device", str, None, "A GPU's number, or cpu."),
    ("useDLACore", int, -1, "An error, unless --allowGPUFallback is given."),
    ("allowGPUFallback", None, False, "Let the GPU run all that was meant for DLA."),
    ("shapes", _pairs(_shape), None, "The shapes to run, and to build for if no others are given."),
    ("batch", _within(int, 1), None, "The batch to run a Caffe model at, and to build for without --maxBatch."),
    ("loadInputs", _pairs(_path), None, "NAME:FILE,... of raw bytes. Other inputs are made up."),
    ("warmUp", _within(float, 0), 200.0, "Milliseconds before timing starts."),
    ("duration", _within(float, 0), 3.0, "The least seconds to time."),
    ("iterations", _within(int, 0), 10, "The least number of timed runs on each stream."),
    ("avgRuns", _within(int, 1), 10, "Runs in each line of averages."),
    ("percentile", _percentiles, [90.0, 95.0, 99.0], "Such as 50,99."),
    ("infStreams streams", _within(int, 1, 256), 1, "Contexts that run side by side."),
    ("noDataTransfers", None, False, "Time without copies to and from the GPU."),
    ("includeDataTransfers", None, False, "Time with them, as by default."),
    ("verbose", None, False, "Log more."),
    ("dumpOutput", None, False, "Print the outputs."),
    ("exportOutput", _path, None, "Write them as JSON."),
    ("dumpProfile", None, False, "Print each kernel's time."),
    ("exportProfile", _path, None, "Write them as JSON."),
    ("dumpLayerInfo", None, False, "Print the kernels."),
    ("exportLayerInfo", _path, None, "Write them as JSON."),
    ("exportTimes", _path, None, "Write each run's times as JSON."),
]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise tk.InputError(f"{message}.")


class _Gather(argparse.Action):
    """A repeated flag adds to its list of names or pairs. Any other value replaces the earlier one."""

    def __call__(self, parser: object, flags: argparse.Namespace, value: Any, option: str | None = None) -> None:
        earlier = getattr(flags, self.dest)
        if earlier is not self.default and isinstance(value, dict | list):
            value = earlier | value if isinstance(value, dict) else earlier + value
        setattr(flags, self.dest, value)


def parse_flags(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser("tensorkiln exec", "%(prog)s --onnx=FILE | --loadEngine=FILE [flags]", allow_abbrev=False)
    for names, reader, default, text in (*BUILD_FLAGS, *_OTHER_FLAGS):
        kind: dict[str, Any] = (
            {"type": reader, "action": _Gather, "metavar": "X"} if reader else {"action": "store_true"}
        )
        parser.add_argument(*(f"--{name}" for name in names.split()), default=default, help=text, **kind)
    idle = [*_SWITCHES_WITHOUT_EFFECT.split(), *_VALUES_WITHOUT_EFFECT.split()]
    for name in idle:
        kind = {"action": "store_true"} if name in _SWITCHES_WITHOUT_EFFECT.split() else {"metavar": "X"}
        parser.add_argument(f"--{name}", help="No effect.", **kind)
    flags, unknown = parser.parse_known_args(arguments)
    if unknown:
        raise tk.InputError(f"TensorKiln has no {', '.join(unknown)}. `tensorkiln exec --help` lists its flags.")
    if sum(path is not None for path in (flags.onnx, flags.deploy, flags.loadEngine)) != 1:
        raise tk.InputError("Give one of --onnx, --deploy and --loadEngine.")
    if flags.noDataTransfers and flags.includeDataTransfers:
        raise tk.InputError("--noDataTransfers and --includeDataTransfers can't go together.")
    if flags.sparsity == "force":
        raise tk.InputError("--sparsity=force is refused: TensorKiln doesn't prune weights.")
    if (flags.batch or flags.maxBatch) and (flags.onnx or flags.shapes or flags.optShapes):
        raise tk.InputError("--batch and --maxBatch go with a Caffe model, in place of --shapes and --optShapes.")
    flags.without_effect = [name for name in idle if getattr(flags, name)]
    return flags
