"""The steps from a float model to one with Q/DQ nodes, in order."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.errors import Error
from tensorkiln.quantize.calibration import EIGHT_BIT, Calibration
from tensorkiln.quantize.deviation import watched_tensors
from tensorkiln.quantize.grids import activation_grid
from tensorkiln.quantize.guard import Guard, Progress
from tensorkiln.quantize.layers import Layer, find_layers
from tensorkiln.quantize.observe import Opener, count_multiplications, observe
from tensorkiln.quantize.placement import Placement, Placer, unify_spans
from tensorkiln.quantize.prepare import prepare, widened
from tensorkiln.quantize.ranges import Ranges
from tensorkiln.quantize.recording import Arrays
from tensorkiln.quantize.rewrite import Rewriter
from tensorkiln.quantize.samples import Sample, Samples

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    settings: Calibration
    precision: str
    for_cpu: bool
    pins: Mapping[str, str]  # precisions by node name
    samples: Samples | None
    example: Arrays  # inputs of a usual shape, to count multiplications on
    open_model: Opener
    progress: Progress


def quantize_model(model: ir.Model, job: Job) -> tuple[ir.Model, dict[str, Any]]:
    """The model with Q/DQ nodes, and what `inspect` reports of it."""
    settings, samples = job.settings, job.samples
    in_floats = {name for name, precision in job.pins.items() if precision not in EIGHT_BIT}
    original = widened(model)
    ranges = Ranges(original, settings, job.precision, samples.fingerprint if samples else None)
    model = prepare(original, job.precision, in_floats)
    has_integer_kernels = job.for_cpu and job.precision == "int8" and not settings.weights_only
    layers = find_layers(model)
    watched, unchecked = watched_tensors(model, layers)
    in_floats |= unchecked
    layers = {
        name: layer
        for name, layer in layers.items()
        if name not in in_floats and (has_integer_kernels or not layer.is_depthwise)
    }
    is_guarded = samples is not None and settings.tolerance is not None and bool(layers and watched)
    calibrating, held_aside = ([], []) if not samples else samples.split() if is_guarded else (samples.all, [])

    def measure(tensors: Collection[str], needs_bins: bool) -> Any:
        return observe(model, tensors, layers, _batches(job, calibrating), job.open_model, needs_bins)

    placer = Placer(model.graph, layers, has_integer_kernels, folds_relu=not settings.symmetric)
    widest = Placement() if settings.weights_only else placer.place(in_floats)
    spans = ranges.gather(dict.fromkeys(widest.sites.values()), measure if samples and layers else None)
    spans = unify_spans(model.graph, widest, spans, settings.spans)

    def place(moved: Collection[str]) -> Placement:
        if settings.weights_only:
            return Placement([name for name in layers if name not in moved])
        return placer.place({*in_floats, *moved}, spans.__contains__, lambda a, b: spans.get(a) == spans[b])

    rewriter = Rewriter(
        model,
        layers,
        {name: activation_grid(span, job.precision, settings.symmetric, job.for_cpu) for name, span in spans.items()},
        {name: np.array(means, np.float32) for name, means in ranges.found.means.items()},
        job.precision,
        settings.per_channel,
        has_integer_kernels,
    )
    multiplications = _multiplications(model, job) if layers else {}
    errors: dict[str, float] = {}
    if samples and settings.tolerance is not None and is_guarded:
        guard = Guard(
            original, rewriter, place, watched, samples, held_aside, multiplications, job.open_model, job.progress
        )
        ranges.found.moved, errors = guard.enforce(settings.tolerance, job.pins)
    ranges.save()
    moved = [name for name in ranges.found.moved if name not in job.pins]
    placement = place(moved)
    report = {
        **_coverage(layers, placement, moved, multiplications),
        "weights_only": settings.weights_only,
        "samples": len(calibrating),
        "held_aside": len(held_aside),
        "checked": is_guarded,
        "tolerance": settings.tolerance if is_guarded else None,
        "errors": errors,
    }
    _log(report, job.precision)
    return rewriter.quantized(placement), report


def _batches(job: Job, samples: list[Sample]) -> Iterator[Arrays]:
    assert job.samples is not None
    done = 0
    for batch in job.samples.batches(samples):
        yield batch
        done += job.samples.count_in(batch)
        job.progress("Calibrating", done, len(samples))


def _multiplications(model: ir.Model, job: Job) -> dict[str, int]:
    try:
        return count_multiplications(model, job.example, job.open_model)
    except Error as error:  # made-up inputs may make no sense to the model
        log.debug("The multiplications can't be counted. %s", error)
        return {}


def _coverage(
    layers: Mapping[str, Layer], placement: Placement, moved: list[str], multiplications: Mapping[str, int]
) -> dict[str, Any]:
    total, decided = sum(multiplications.values()), {*placement.layers, *moved}
    return {
        "layers": placement.layers,
        "moved": moved,
        "without_range": list(dict.fromkeys(layer.source for name, layer in layers.items() if name not in decided)),
        "share": sum(multiplications[name] for name in placement.layers) / total if total else None,
    }


def _log(report: Mapping[str, Any], precision: str) -> None:
    if missing := report["without_range"]:
        log.warning("%d tensors have no range, so their layers stay in floats. One is '%s'.", len(missing), missing[0])
    if moved := report["moved"]:
        names = ", ".join(moved[:5]) + (", ..." if len(moved) > 5 else "")
        log.warning("To keep the outputs accurate, %d layers were moved out of %s: %s", len(moved), precision, names)
    if not report["layers"]:
        log.warning("No layer runs in %s.", precision)
    elif not report["checked"]:
        log.warning("The accuracy in %s is unchecked: that takes calibration data and a tolerance.", precision)
