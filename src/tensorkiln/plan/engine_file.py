"""The inside of an engine file: the plan as a JSON manifest, with its code and weights beside it."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.errors import EngineFileError, InputError
from tensorkiln.plan import container, images, program, sizes
from tensorkiln.plan.container import Chunk
from tensorkiln.plan.cpu_plan import CpuPlan
from tensorkiln.plan.program import Plan

# Weights lie in the file as they will on the GPU, so that one copy uploads them all.
WEIGHT_ALIGNMENT = 256

EngineSource = str | os.PathLike[str] | bytes | bytearray | memoryview

# The only classes that a manifest can make. All are plain data.
_CLASSES: dict[str, Any] = {
    name: value
    for name, value in (vars(program) | vars(images) | vars(sizes) | {"CpuPlan": CpuPlan}).items()
    if dataclasses.is_dataclass(value)
}


class _Encoder:
    def __init__(self) -> None:
        self.sections: dict[str, list[Chunk]] = {"weights": [], "code": []}
        self._ends = dict.fromkeys(self.sections, 0)

    def encode(self, value: Any) -> Any:
        """What JSON has no form for, in a form that it has."""
        if isinstance(value, bytes):
            return self._append("code", value)
        if isinstance(value, np.ndarray):
            self._append("weights", bytes(-self._ends["weights"] % WEIGHT_ALIGNMENT))
            return self._append("weights", np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        if isinstance(value, np.generic):
            return value.item()
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"is": type(value).__name__, **fields}

    def _append(self, section: str, chunk: Chunk) -> dict[str, Any]:
        self.sections[section].append(chunk)
        self._ends[section] += len(chunk)
        return {"is": section, "start": self._ends[section] - len(chunk), "end": self._ends[section]}


def write_engine(plan: Plan | CpuPlan, metadata: Mapping[str, Any]) -> Iterator[Chunk]:
    if isinstance(plan, Plan):
        if plan.target.emulated:
            raise EngineFileError("An emulator engine can't be saved. Build for the device 'cuda' or 'cpu'.")
        kernels = tuple(dataclasses.replace(kernel, source="") for kernel in plan.kernels)
        plan = dataclasses.replace(plan, kernels=kernels)
    encoder = _Encoder()
    manifest = json.dumps(plan, default=encoder.encode, separators=(",", ":")).encode()
    return container.pack({**encoder.sections, "manifest": [manifest], "metadata": [json.dumps(metadata).encode()]})


def read_engine(source: EngineSource) -> tuple[Plan | CpuPlan, dict[str, Any]]:
    """The plan and the metadata."""
    data, label = _contents(source)
    sections = container.unpack(data, label)

    def decode(entry: dict[str, Any]) -> Any:
        kind = entry.pop("is")
        if kind == "code":
            return bytes(sections["code"][entry["start"] : entry["end"]])
        if kind == "weights":
            return weights[entry["start"] : entry["end"]]
        return _CLASSES[kind](**{name: _tuples(value) for name, value in entry.items()})

    try:
        weights = np.frombuffer(sections["weights"], np.uint8)
        plan = json.loads(bytes(sections["manifest"]), object_hook=decode)
        metadata = json.loads(bytes(sections["metadata"]))
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise EngineFileError(f"{label} has a manifest that this TensorKiln can't read: {error!r}.") from error
    # The emulator would run the file's text as Python.
    if not (isinstance(plan, CpuPlan) or (isinstance(plan, Plan) and not plan.target.emulated)):
        raise EngineFileError(f"{label} holds no engine for a GPU or the CPU.")
    return plan, metadata


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _contents(source: EngineSource) -> tuple[memoryview, str]:
    if isinstance(source, bytes | bytearray | memoryview):
        return memoryview(bytes(source)), "The engine given as bytes"  # copied if the caller could change it
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"Expected an engine's path or bytes, but got {type(source).__name__}.")
    label = f"The engine file {os.fspath(source)!r}"
    try:
        return memoryview(Path(source).expanduser().read_bytes()), label
    except OSError as error:
        raise EngineFileError(f"{label} can't be read: {error.strerror}.") from error
