"""The order of steps from a model to an engine."""

from __future__ import annotations

import dataclasses
import logging
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorkiln.build.images import image_ports
from tensorkiln.build.profiles import given_sizes, resolve_profiles
from tensorkiln.build.request import Request, gpu_index, match_nodes
from tensorkiln.build.source import Source
from tensorkiln.errors import InputError
from tensorkiln.network.graphs import all_nodes
from tensorkiln.plan.program import Plan
from tensorkiln.plan.targets import FIRST_FP8_ARCH
from tensorkiln.quantize.calibration import EIGHT_BIT
from tensorkiln.runtime.engine import Engine

if TYPE_CHECKING:
    from tensorkiln.compiler.options import Progress

log = logging.getLogger(__name__)


def make_engine(
    source: Source, request: Request, device: str | None, timing_cache: Path | None, progress: Progress | None
) -> Engine:
    started = time.perf_counter()
    model = source.model
    profiles = resolve_profiles(model, request.profiles)
    images = image_ports(request.preprocess, profiles)
    node_precisions = match_nodes(request.layer_precisions, [node.name or "" for node in all_nodes(model)])
    metadata: dict[str, Any] = {
        "model": source.path.name if source.path else model.graph.name,
        "effort": request.effort,
    }
    if request.target is not None:
        from tensorkiln.compiler.tuning.tuner import start_compilers

        start_compilers(request.target, len(model.graph))
    eight_bit = request.precision if request.precision in EIGHT_BIT else None
    if eight_bit:
        from tensorkiln.build.quantizing import quantized

        _check_fp8(request)
        for_cpu, spare_device = request.target is None, None if request.target is None else device
        model, metadata["quantization"] = quantized(
            model, request.calibration, eight_bit, for_cpu, node_precisions, profiles, images, spare_device, progress
        )
        node_precisions = {name: pin for name, pin in node_precisions.items() if pin != eight_bit}

    # Each branch imports its own libraries: Triton exists only for Linux.
    if request.target is None:
        from tensorkiln.build.cpu import cpu_engine

        engine = cpu_engine(model, profiles, request.precision, metadata, images)
    else:
        from tensorkiln.compiler.options import Options
        from tensorkiln.compiler.pipeline import compile_plan

        options = Options(
            target=request.target,
            precision="fp16" if eight_bit else request.precision,  # of all that Q/DQ nodes leave in floats
            node_precisions=node_precisions,
            is_secret=request.is_secret,
            images=images,
            gpu=None if request.is_offline else gpu_index(device),
            effort=request.effort,
            given_sizes=given_sizes(source.model, request.profiles),
            workspace_bytes=request.workspace_bytes,
            timing_cache=timing_cache,
            progress=progress or (lambda stage, done, total: None),
        )
        plan = _with_own_weights(compile_plan(model, profiles, options))
        engine = Engine.from_plan(dataclasses.replace(plan, precision=eight_bit or plan.precision), device, metadata)

    log.info("Built an engine for %s in %.1f s.", device or "another GPU", time.perf_counter() - started)
    return engine


def _check_fp8(request: Request) -> None:
    target = request.target
    if request.precision == "fp8" and target and not target.emulated and target.arch < FIRST_FP8_ARCH:
        raise InputError(f"FP8 needs sm_{FIRST_FP8_ARCH} or later, but the GPU is sm_{target.arch}. Use 'int8'.")


def _with_own_weights(plan: Plan) -> Plan:
    """A read-only weight may be a view of a mapped file, which can change before the engine is saved."""
    return dataclasses.replace(plan, weights=tuple(w if w.flags.writeable else w.copy() for w in plan.weights))
