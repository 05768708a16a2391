"""The compiler's steps, in order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import onnx_ir as ir

from tensorkiln.compiler import precision
from tensorkiln.compiler.arena import place_buffers
from tensorkiln.compiler.directions import with_directions
from tensorkiln.compiler.graph import dtypes, indexing
from tensorkiln.compiler.graph.primitives import Attention, MatMul
from tensorkiln.compiler.graph.tensor import Graph, ancestors, origins_of
from tensorkiln.compiler.images import with_preprocessing
from tensorkiln.compiler.importer import import_model
from tensorkiln.compiler.kernels.template import Template
from tensorkiln.compiler.lowering import Lowering
from tensorkiln.compiler.merging import find_merges, is_safe, with_best_merges
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.plugins.cuda_kernel import with_needed_driver
from tensorkiln.compiler.plugins.operators import kernel_operators
from tensorkiln.compiler.prefetching import with_prefetches
from tensorkiln.compiler.size_intervals import find_intervals, joined
from tensorkiln.compiler.storage import Region, Storage
from tensorkiln.compiler.tuning.contest import Choice
from tensorkiln.compiler.tuning.rehearsal import rehearse
from tensorkiln.compiler.tuning.tuner import Tuner
from tensorkiln.errors import ModelError
from tensorkiln.plan import sizes
from tensorkiln.plan.dtypes import numpy_dtype
from tensorkiln.plan.program import Buffer, Kernel, Launch, Plan, Program, TensorSpec, map_steps, table_specs, walk

_THOROUGH_EFFORT = 2  # from which wide ranges are tuned at their ends too, and small graphs as a whole


def compile_plan(model: ir.Model, profiles: Sequence[tuple[TensorSpec, ...]], options: Options) -> Plan:
    """One program for each profile, which gives the inputs' shapes."""
    with Tuner(options) as tuner:
        lowering = Lowering(Storage(), options)
        output_names = [output.name or "" for output in model.graph.outputs]
        plugins = kernel_operators(model, options)
        import_for = partial(import_model, model, extra=plugins)
        is_thorough = tuner.is_timing and options.effort >= _THOROUGH_EFFORT
        tunable = options.given_sizes if is_thorough else ()
        wholes, programs = [], []  # of each profile, and of each of their intervals
        for done, inputs in enumerate(profiles):
            options.progress("Optimizing", done, len(profiles))
            graph = import_for(inputs)
            intervals = find_intervals(inputs, graph, tunable, import_for)
            wholes.append(([x.condition for x in intervals], inputs, _output_specs(graph, output_names)))
            programs += [_lower(x.graph, x.inputs, output_names, lowering) for x in intervals]
            del graph, intervals  # they hold constants that the passes have replaced
        options.progress("Optimizing", len(profiles), len(profiles))
        if tuner.is_timing:
            programs = _merged(programs, tuner)
        templates = [template for program in programs for template in _templates(program)]
        if is_thorough:
            rehearse([_templates(program) for program in programs], tuner)
        choices = tuner.choose(templates)

    kernels: dict[Kernel, int] = {}
    placed = (_placed(program, choices, kernels, options) for program in programs)
    programs = [joined(conditions, list(islice(placed, len(conditions))), *specs) for conditions, *specs in wholes]
    storage = lowering.storage
    return Plan(
        with_needed_driver(options.target, templates),
        _precision(programs, options),
        tuple(programs),
        tuple(kernels),
        tuple(storage.weights),
        tuple(storage.faults),
        options.images,
    )


def _templates(program: Program) -> list[Template[Any]]:
    return [step for step in walk(program.steps) if isinstance(step, Template)]


def _merged(programs: list[Program], tuner: Tuner) -> list[Program]:
    merges = [merge for program in programs for merge in find_merges(program.steps, tuner.first_draft)]
    times = tuner.measure([*(template for program in programs for template in _templates(program)), *merges])
    return [replace(program, steps=with_best_merges(program.steps, merges, times)) for program in programs]


def _placed(
    program: Program, choices: Mapping[Template[Any], Choice], kernels: dict[Kernel, int], options: Options
) -> Program:
    """With launches for its templates, and a place for each buffer. New kernels are numbered in `kernels`."""
    drafts = with_prefetches(with_directions({x: choices[x].draft for x in _templates(program)}), options.target)
    launches = {x: _launch(x, replace(choices[x], draft=draft), kernels) for x, draft in drafts.items()}
    steps, arena_bytes, counter_bytes = place_buffers(map_steps(program.steps, lambda x: launches.get(x, x)))
    return replace(program, steps=steps, arena_bytes=arena_bytes, counter_bytes=counter_bytes)


def _output_specs(graph: Graph, names: list[str]) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(name, x.dtype.name, x.shape) for name, x in zip(names, graph.outputs, strict=True))


def _lower(graph: Graph, inputs: tuple[TensorSpec, ...], output_names: list[str], lowering: Lowering) -> Program:
    images = lowering.options.images
    graph = with_preprocessing(graph, inputs, images)
    outputs = _output_specs(graph, output_names)
    regions = (
        [_region(space, *entry) for entry in enumerate(specs)]
        for space, specs in (("input", table_specs(inputs, images)), ("output", outputs))
    )
    return Program(inputs, outputs, tuple(lowering.lower(graph, *regions)), 0, 0)


def _region(space: Any, number: int, spec: TensorSpec) -> Region:
    dtype = numpy_dtype(spec.dtype)
    if dtype not in dtypes.TRITON_NAMES:
        raise ModelError(f"The {space} {spec.name!r} has the type {spec.dtype}, which is not supported.")
    return Region(
        Buffer(space, number, sizes.product(spec.shape) * dtype.itemsize), dtype, indexing.dense_strides(spec.shape)
    )


def _launch(template: Template[Any], choice: Choice, kernels: dict[Kernel, int]) -> Launch:
    assert is_safe(template, choice.draft), "a merge must be safe with every tactic, if it is with the first"
    group, storage = template.group, template.storage
    live = {member for part in template.parts for member in part.group.live}
    reached = ancestors(list(live), lambda x: x not in live and storage.region(x) is not None)
    computed = [x for x in reached if x in live or (x.inputs and storage.region(x) is None)]
    if isinstance(group.root.op, MatMul | Attention):
        label = group.root.op.precision or ""
    else:
        written = [region.dtype for _, region in group.stores] or [storage.results[group.root][0].dtype]
        label = _short_name(min(written, key=lambda dtype: (not dtypes.is_float(dtype), dtype.itemsize)))
    number = kernels.setdefault(choice.kernel, len(kernels))
    draft = choice.draft
    return Launch(number, draft.grid, draft.arguments, origins_of(computed), label, choice.tactic, draft.is_elastic)


def _short_name(dtype: Any) -> str:
    return dtypes.TRITON_NAMES[dtype][1] if dtypes.is_float(dtype) else dtype.name


def _precision(programs: Sequence[Program], options: Options) -> str:
    """As asked, or else the narrowest float type that the model's own types led to."""
    used = {step.precision for program in programs for step in walk(program.steps) if isinstance(step, Launch)}
    return options.precision or next((name for name in reversed(precision.STORED_AS) if name in used), "fp32")
