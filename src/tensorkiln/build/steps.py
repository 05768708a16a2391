"""The order of steps from a model to an engine."""

from __future__ import annotations

import dataclasses
import logging
import time
from pathlib import Path
from typing import TYPE_CHECKING

from tensorkiln.build.images import image_ports
from tensorkiln.build.profiles import resolve_profiles
from tensorkiln.build.request import Request, gpu_index, match_nodes
from tensorkiln.build.source import Source
from tensorkiln.network.graphs import all_nodes
from tensorkiln.plan.program import Plan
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
    metadata = {"model": source.path.name if source.path else model.graph.name, "effort": request.effort}

    # Each branch imports its own libraries: Triton exists only for Linux.
    if request.target is None:
        from tensorkiln.build.cpu import cpu_engine

        engine = cpu_engine(model, profiles, request.precision, metadata, images)
    else:
        from tensorkiln.compiler.options import Options
        from tensorkiln.compiler.pipeline import compile_plan

        options = Options(
            target=request.target,
            precision=request.precision,
            node_precisions=node_precisions,
            images=images,
            gpu=None if request.is_offline else gpu_index(device),
            effort=request.effort,
            workspace_bytes=request.workspace_bytes,
            timing_cache=timing_cache,
            progress=progress or (lambda stage, done, total: None),
        )
        engine = Engine.from_plan(_with_own_weights(compile_plan(model, profiles, options)), device, metadata)

    log.info("Built an engine for %s in %.1f s.", device or "another GPU", time.perf_counter() - started)
    return engine


def _with_own_weights(plan: Plan) -> Plan:
    """A read-only weight may be a view of a mapped file, which can change before the engine is saved."""
    return dataclasses.replace(plan, weights=tuple(w if w.flags.writeable else w.copy() for w in plan.weights))
