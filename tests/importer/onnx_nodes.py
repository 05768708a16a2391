"""Run ONNX's own node tests through tensorkiln.backend: python -m tests.importer.onnx_nodes --help"""

import argparse
import collections
import functools
import json
import multiprocessing
import os
import random
import re
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner
from onnx.reference import ReferenceEvaluator

import tensorkiln as tk
from tensorkiln import backend
from tensorkiln.compiler.graph.constants import computed
from tensorkiln.compiler.importer import import_model
from tensorkiln.runtime.workers import shared_pool
from tests.support import reference

RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
TRAINING_DOMAIN = "ai.onnx.preview.training"


@functools.cache
def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name: case for case in load_model_tests(kind="node")}


def exclusion(case):
    """Why a case is left out of the pass rate, or None. It must still be right or refused."""
    graph = ir.from_proto(case.model).graph
    for value in (*graph.inputs, *graph.outputs):
        if not isinstance(value.type, ir.TensorType):
            return "sequence or optional type"
        if value.dtype == ir.DataType.STRING:
            return "string type"
        if value.dtype.bitwidth < 8 or value.dtype.name.startswith("FLOAT8"):
            return "sub-byte or 8-bit float type"
    for node in graph.all_nodes():
        inputs = case.data_sets[0][0]
        drops = node.op_type == "Dropout" and len(inputs) == 3 and inputs[1] > 0 and inputs[2]
        if node.op_type in RANDOM or drops:
            return "random output"
        if node.domain == TRAINING_DOMAIN:
            return "training operator"
    return None


class SkippedError(Exception):
    pass


def folded(model, inputs):
    """The outputs that the importer works out on the host when every input is a constant."""
    network = tk.Network(model)
    if not all(isinstance(value.type, ir.TensorType) for value in network.model.graph.inputs):
        raise SkippedError
    values = {x.name: backend.as_array(array) for x, array in zip(network.inputs, inputs, strict=True)}
    outputs = [computed(x) for x in import_model(backend.with_constants(network, values).model, ()).outputs]
    if any(x.value is None for x in outputs):
        raise SkippedError
    return [x.value.astype(x.dtype) for x in outputs]


def run_case(name, device, deadline=float("inf")):
    """A record of the outcome: that of `judge`, or refused, crashed or skipped. The device "fold" is the host alone."""
    case, started = all_cases()[name], time.time()
    try:
        if started > deadline:
            raise SkippedError
        ((inputs, expected),) = case.data_sets
        if device == "fold":
            actual = folded(case.model, inputs)
        else:
            actual = backend.run_model(case.model, inputs, device, effort=0, cache_dir=None)
        outcome, message = judge(case, actual, [backend.as_array(x) for x in expected])
    except SkippedError:
        outcome, message = "skipped", ""
    except Exception as error:
        # A refusal is deliberate: one that wraps another exception is an accident.
        is_refusal = isinstance(error, tk.ModelError) and error.__cause__ is None
        outcome, message = "refused" if is_refusal else "crashed", f"{type(error).__name__}: {error}"
    return {
        "name": name,
        "operators": sorted({node.op_type for node in case.model.graph.node}),
        "excluded": exclusion(case),
        "outcome": outcome,
        "message": message,
        "seconds": round(time.time() - started, 2),
    }


def judge(case, actual, expected):
    """Passed or wrong, by ONNX's comparison at the case's own tolerances; or an erratum, with its evidence.

    A case is an erratum if a reference fails it too, and we meet those tolerances with the reference's values.
    """
    if exclusion(case) == "random output":  # only types and shapes can agree
        actual, expected = ([np.zeros_like(x) for x in outputs] for outputs in (actual, expected))
    if not (message := difference(actual, expected, case.rtol, case.atol)):
        return "passed", ""
    feeds = {value.name: x for value, x in zip(case.model.graph.input, case.data_sets[0][0], strict=True)}
    for witness, run in WITNESSES.items():
        try:
            theirs = [x.astype(y.dtype) for x, y in zip(run(case.model, feeds), expected, strict=True)]
        except Exception:  # it can't run this case, and so has no say
            continue
        if difference(theirs, expected, case.rtol, case.atol) and not difference(actual, theirs, case.rtol, case.atol):
            return "erratum", f"{witness} fails this case too, and gives our values. {message}"
    return "wrong", message


def in_float64(model, feeds):
    """Inputs are widened, and operators follow them."""
    wide = {name: x.astype(np.float64) if x.dtype.kind == "f" else x for name, x in feeds.items()}
    return ReferenceEvaluator(model).run(None, wide)


WITNESSES = {
    "ONNX's own evaluator in float64": in_float64,
    "ONNX Runtime": lambda model, feeds: reference(model, feeds).values(),
}


def difference(actual, expected, rtol, atol):
    try:
        Runner.assert_similar_outputs(expected, actual, rtol, atol)
    except AssertionError as error:
        return " ".join(str(error).split())
    return ""


def run_all(names, device, jobs, seconds):
    run = functools.partial(run_case, device=device, deadline=time.time() + seconds)
    if jobs == 1:
        yield from map(run, names)
        return
    # Forked before any of them opens the GPU, so that they share the loaded cases. Each compiles in one worker.
    shared_pool().size = 1
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        try:
            yield from pool.map(run, names)
        except BrokenProcessPool as error:  # the results so far are still worth having
            yield {"name": "a process", "operators": [], "excluded": None, "outcome": "crashed", "message": str(error)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="emulator", help="emulator, cuda, or fold for the importer's folding alone")
    parser.add_argument("--fold", dest="device", action="store_const", const="fold")
    parser.add_argument("-k", default="", metavar="REGEX", help="only the cases whose names match")
    parser.add_argument("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 16))
    parser.add_argument("--seconds", type=float, default=float("inf"), help="skip the cases not begun by then")
    parser.add_argument("--json", type=Path, help="where to write every case's outcome")
    options = parser.parse_args()

    names = [name for name in all_cases() if re.search(options.k, name)]
    random.Random(0).shuffle(names)
    records = []
    for record in run_all(names, options.device, options.jobs, options.seconds):
        records.append(record)
        if record["outcome"] in ("wrong", "crashed") or (record["message"] and not record["excluded"]):
            print(f"{record['outcome']:9}{record['name']}: {record['message'][:300]}", flush=True)
    records.sort(key=lambda record: record["name"])
    if options.json:
        report = {"device": options.device, "onnx": onnx.__version__, "cases": records}
        options.json.write_text(json.dumps(report, indent=1))

    counted = collections.Counter(record["outcome"] for record in records if not record["excluded"])
    faults = sum(record["outcome"] in ("wrong", "crashed") for record in records)
    print(f"{counted['passed'] / max(counted.total(), 1):.1%} of {counted.total()} counted cases pass: {dict(counted)}")
    print(f"{len(records) - counted.total()} more are not counted. Wrong or crashed among all: {faults}.")
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
