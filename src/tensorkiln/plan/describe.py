"""A plan as `inspect` shows it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from tensorkiln.plan.cpu_plan import CpuPlan
from tensorkiln.plan.lives import live_bytes
from tensorkiln.plan.program import Launch, Plan, Pointer, Program, walk
from tensorkiln.plan.signature import TensorInfo, describe_tensors
from tensorkiln.plan.sizes import variables


def device_kind(plan: Plan | CpuPlan) -> str:
    if isinstance(plan, CpuPlan):
        return "cpu"
    return "emulator" if plan.target.emulated else "cuda"


def describe(plan: Plan | CpuPlan, metadata: Mapping[str, Any]) -> dict[str, Any]:
    description: dict[str, Any] = {
        "device": device_kind(plan),
        "target": None,
        "precision": plan.precision,
        "profiles": len(plan.programs),
        "inputs": [_tensor(info) for info in describe_tensors([program.inputs for program in plan.programs])],
        "outputs": [_tensor(info) for info in describe_tensors([program.outputs for program in plan.programs])],
        "images": {port.name: asdict(port.options) for port in plan.images},
        "kernels": [],
        "arena_bytes": max(program.arena_bytes for program in plan.programs),
        "live_bytes": 0,
        "weight_bytes": sum(weight.nbytes for weight in plan.weights),
        "quantization": metadata.get("quantization"),
        "metadata": {key: value for key, value in metadata.items() if key != "quantization"},
    }
    if isinstance(plan, CpuPlan):
        description["weight_bytes"] += len(plan.model)
        return description
    description["live_bytes"] = max(live_bytes(program.steps) for program in plan.programs)
    if not plan.target.emulated:
        description["target"] = {**asdict(plan.target), "arch": f"sm_{plan.target.arch}"}
    description["kernels"] = [
        describe_launch(plan, step, profile)
        for profile, program in enumerate(plan.programs)
        for step in walk(program.steps)
        if isinstance(step, Launch)
    ]
    return description


def describe_launch(plan: Plan, launch: Launch, profile: int) -> dict[str, Any]:
    kernel = plan.kernels[launch.kernel]
    return {
        "name": kernel.name,
        "nodes": list(launch.nodes),
        "precision": launch.precision,
        "tactic": launch.tactic,
        "grid": [size if isinstance(size, int) else str(size) for size in launch.grid],
        "warps": kernel.warps,
        "shared_bytes": kernel.shared_bytes,
        "profile": profile,
        "tuned_for": _tuned_for(launch, plan.programs[profile]),
    }


def _tuned_for(launch: Launch, program: Program) -> dict[str, int]:
    """The values of the inputs' open sizes that its tactic was chosen at. They tell a profile's intervals apart."""
    names = {atom.name for spec in program.inputs for size in spec.shape for atom in variables(size)}
    used = (*launch.grid, *(x.buffer.nbytes if isinstance(x, Pointer) else x for x in launch.arguments))
    return dict(sorted((atom.name, atom.typical) for size in used for atom in variables(size) if atom.name in names))


def _tensor(info: TensorInfo) -> dict[str, Any]:
    return {
        "name": info.name,
        "dtype": info.dtype.name,
        "shape": list(info.shape),
        "ranges": [{bound: list(shape) for bound, shape in shapes._asdict().items()} for shapes in info.ranges],
    }
