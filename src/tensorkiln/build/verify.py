"""`tk.verify`: compare an engine with ONNX Runtime, and find the first node that goes wrong."""

from __future__ import annotations

import bisect
import functools
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.build.api import build
from tensorkiln.build.differences import Difference, Verification, WrongNode, compare
from tensorkiln.build.random_inputs import random_input
from tensorkiln.build.reference import Arrays, reference
from tensorkiln.build.request import read_count
from tensorkiln.build.source import Source
from tensorkiln.errors import Error, InputError
from tensorkiln.network import graphs
from tensorkiln.network.network import Network
from tensorkiln.network.plugins.loading import read_plugins
from tensorkiln.runtime.engine import Engine
from tensorkiln.runtime.tensors import host_array

log = logging.getLogger(__name__)

TOLERANCES = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 1e-2, "bf16": 5e-2, "int8": 0.15, "fp8": 0.15}
_NARROW_TYPES = {ir.DataType.FLOAT16: "fp16", ir.DataType.BFLOAT16: "bf16"}

# Builds an engine that has these tensors as outputs too, and gives those that differ.
Probe = Callable[[Sequence[ir.Value]], dict[ir.Value, Difference]]


def verify(
    model: Any, inputs: Any = None, *, tolerance: float | None = None, seed: int = 0, **options: Any
) -> Verification:
    """Build `model` with `options`, which are those of `tk.build`, and compare the engine with ONNX Runtime.

    Args:
        inputs: a dict by name, or the only input by itself. Those left out are random.
        tolerance: the relative L2 error to accept. By default it follows from the precision.
        seed: of the random inputs.
    """
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= float(tolerance) < math.inf):
        raise InputError(f"Expected tolerance as a number from 0, but got {tolerance!r}.")
    if options.get("preprocess") is not None:
        raise InputError("ONNX Runtime can't preprocess images. Verify without preprocess=, on the model's own inputs.")
    seed = read_count("seed", seed)
    options["plugins"] = read_plugins(options.get("plugins") or ())
    source = Source(model, options["plugins"]).model
    given = _by_name(inputs, source)
    if options.get("shapes") is None:
        options["shapes"] = {name: np.shape(array) for name, array in given.items()}
    with build(model, **options) as engine:
        feed, expected = _feed_and_answers(source, engine, given, seed)
        actual = engine.run(feed)
    limit = default_tolerance(source, options) if tolerance is None else tolerance
    outputs = tuple(compare(name, actual[name], answer, limit) for name, answer in expected.items())
    wrong = [value for value, output in zip(source.graph.outputs, outputs, strict=True) if not output.ok]
    # A copy with more outputs would be quantized in other places.
    if not wrong or options.get("calibration") is not None:
        return Verification(outputs, limit)
    try:
        return Verification(outputs, limit, _first_wrong(source, wrong, _prober(source, feed, limit, options)))
    except Error as error:
        log.warning("The first wrong node can't be found, since a copy of the model with more outputs fails: %s", error)
        return Verification(outputs, limit)


def _by_name(inputs: Any, model: ir.Model) -> Mapping[str, Any]:
    names = [value.name or "" for value in model.graph.inputs]
    inputs = {} if inputs is None else inputs
    if isinstance(inputs, Mapping):
        if not set(inputs) <= set(names):
            raise InputError(f"Expected some of the inputs {names}, but got {list(inputs)}.")
        return inputs
    if len(names) != 1:
        raise InputError(f"Expected a dict with the inputs {names}, but got {type(inputs).__name__}.")
    return {names[0]: inputs}


def default_tolerance(model: ir.Model, options: Mapping[str, Any]) -> float:
    """That of the coarsest arithmetic in either run."""
    used = [options.get("precision") or "fp32", *(options.get("layer_precisions") or {}).values()]
    used += [_NARROW_TYPES[value.dtype] for value in graphs.all_values(model) if value.dtype in _NARROW_TYPES]
    used += ["int8" for node in graphs.all_nodes(model) if node.op_type.endswith("QuantizeLinear")]
    return max(TOLERANCES[precision.lower()] for precision in used)


def _feed_and_answers(model: ir.Model, engine: Engine, given: Mapping[str, Any], seed: int) -> tuple[Arrays, Arrays]:
    arrays = {info.name: host_array(given[info.name], info) for info in engine.inputs if info.name in given}
    known = {
        size: real
        for info in engine.inputs
        for size, real in zip(info.shape, np.shape(arrays.get(info.name, 0)), strict=False)
    }
    generator, run = np.random.default_rng(seed), reference(model)

    def attempt(is_tame: bool) -> tuple[Arrays, Arrays]:
        feed = dict(arrays)
        for value, info in zip(model.graph.inputs, engine.inputs, strict=True):
            if info.name not in feed:
                shape = tuple(
                    known.get(size, usual) for size, usual in zip(info.shape, info.ranges[0].opt, strict=True)
                )
                feed[info.name] = random_input(value, shape, info.dtype, generator, is_tame)
        return feed, run(feed)

    if len(arrays) < len(engine.inputs):
        try:
            feed, answers = attempt(is_tame=False)
            if not any(np.isnan(answer).any() for answer in answers.values()):
                return feed, answers
        except InputError as error:
            log.info("Trying tamer random inputs. %s", error)
    return attempt(is_tame=True)


def _exposing(model: ir.Model, values: Sequence[ir.Value]) -> ir.Model:
    copy, names = model.clone(), {value.name for value in values}
    for value in graphs.values_of(copy.graph):
        if value.name in names and not value.is_graph_output():
            value.shape = None
            copy.graph.outputs.append(value)
    return copy


def _prober(model: ir.Model, feed: Arrays, tolerance: float, options: Mapping[str, Any]) -> Probe:
    uncached: dict[str, Any] = {**options, "cache_dir": None}

    def probe(values: Sequence[ir.Value]) -> dict[ir.Value, Difference]:
        expected = reference(_exposing(model, values))(feed)
        tensors = {value: value.name or "" for value in values if isinstance(expected[value.name or ""], np.ndarray)}
        with build(Network(_exposing(model, list(tensors))), **uncached) as engine:
            actual = engine.run(feed)
        found = {value: compare(name, actual[name], expected[name], tolerance) for value, name in tensors.items()}
        return {value: difference for value, difference in found.items() if not difference.ok}

    return probe


def _first_wrong(model: ir.Model, outputs: Sequence[ir.Value], probe: Probe) -> WrongNode | None:
    needed = graphs.upstream(*outputs)
    places = {node: place for place, node in enumerate(model.graph) if node in needed and node.op_type != "Constant"}
    made = {
        value: place for node, place in places.items() for value in node.outputs if value.uses() or value in outputs
    }

    readers: dict[ir.Value | None, list[ir.Node]] = defaultdict(list)
    for node in places:
        for inner in ir.traversal.RecursiveGraphIterator([node]):  # type: ignore[arg-type]
            for value in inner.inputs:
                readers[value].append(node)

    def blame(wrong: Mapping[ir.Value, Difference]) -> WrongNode | None:
        value = min(wrong, key=made.__getitem__, default=None)
        node = value and value.producer()
        return WrongNode(node.name or "", node.op_type, wrong[value]) if value and node else None

    # A difference that dies out on its way to the outputs is harmless, so only unbroken chains of them count.
    differing = probe(list(made))
    chain: dict[ir.Value, Difference] = {}
    for value in reversed(made):
        results = (result for node in readers[value] for result in node.outputs)
        if value in differing and (value in outputs or not chain.keys().isdisjoint(results)):
            chain[value] = differing[value]
    if chain:
        return blame(chain)

    # Storing every tensor undoes fusion, and has hidden the fault. Cut the graph in just one place at a time.
    def is_read_after(value: ir.Value, cut: int) -> bool:
        return value in outputs or any(places[node] > cut for node in readers[value])

    @functools.cache
    def wrong_at(cut: int) -> dict[ir.Value, Difference]:
        return probe([value for value, place in made.items() if place <= cut and is_read_after(value, cut)])

    cuts = list(places.values())
    return blame(wrong_at(cuts[bisect.bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: bool(wrong_at(cut)))]))
