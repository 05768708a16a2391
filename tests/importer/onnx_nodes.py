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
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import tensorkiln as tk
from tensorkiln import backend
from tensorkiln.compiler.graph.constants import computed
from tensorkiln.compiler.importer import import_model
from tensorkiln.runtime.workers import shared_pool
from tests.support import reference

RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
# Where we miss these cases' values, we must give ONNX Runtime's, and they don't count as passed.
DISPUTED = re.compile(
    # ONNX's releases 1.23 and 1.24 expect different values.
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
    r"|resize_downsample_scales_(cubic|linear)_align_corners"
    # The expanded graph adds a tiny number to 1, and is expected not to lose it.
    r"|logsoftmax_small_log_probability_.*_expanded"
)
# These expect the rounding noise of an FP32 transform, 2e-7, where the true value is 0.
ABSOLUTE_TOLERANCES = {"test_dft_inverse": 1e-6, "test_dft_inverse_opset19": 1e-6}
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


class NotFoldedError(Exception):
    pass


def folded(model, inputs):
    """The outputs that the importer works out on the host when every input is a constant."""
    network = tk.Network(model)
    if not all(isinstance(value.type, ir.TensorType) for value in network.model.graph.inputs):
        raise NotFoldedError
    values = {x.name: backend.as_array(array) for x, array in zip(network.inputs, inputs, strict=True)}
    outputs = [computed(x) for x in import_model(backend.with_constants(network, values).model, ()).outputs]
    if any(x.value is None for x in outputs):
        raise NotFoldedError
    return [x.value.astype(x.dtype) for x in outputs]


def run_case(name, device, deadline=float("inf")):
    """A record whose "outcome" is passed, refused, disputed, wrong, crashed or skipped. "fold" is the host alone."""
    case, started = all_cases()[name], time.time()
    outcome, message = "passed", ""
    try:
        if started > deadline:
            raise NotFoldedError
        for inputs, expected in case.data_sets:
            if device == "fold":
                actual = folded(case.model, inputs)
            else:
                actual = backend.run_model(case.model, inputs, device, effort=0, cache_dir=None)
            if exclusion(case) == "random output":  # only types and shapes can agree
                actual, expected = ([np.zeros_like(x) for x in outputs] for outputs in (actual, expected))
            if message := difference(case, actual, expected):
                is_disputed = DISPUTED.search(name) and agrees_with_runtime(case, inputs, actual)
                outcome = "disputed" if is_disputed else "wrong"
                break
    except NotFoldedError:
        outcome = "skipped"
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


def difference(case, actual, expected):
    """By ONNX's own comparison, at the case's own tolerances."""
    atol = ABSOLUTE_TOLERANCES.get(case.name, case.atol)
    try:
        Runner.assert_similar_outputs([backend.as_array(x) for x in expected], actual, case.rtol, atol)
    except AssertionError as error:
        return " ".join(str(error).split())
    return ""


def agrees_with_runtime(case, inputs, actual):
    feeds = {value.name: array for value, array in zip(case.model.graph.input, inputs, strict=True)}
    return not difference(case, actual, reference(case.model, feeds).values())


def run_all(names, device, jobs, seconds):
    run = functools.partial(run_case, device=device, deadline=time.time() + seconds)
    if jobs == 1:
        yield from map(run, names)
        return
    # Forked before any of them opens the GPU, so that they share the loaded cases. Each compiles in one worker.
    shared_pool().size = 1
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        yield from pool.map(run, names)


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
        if record["outcome"] in ("wrong", "crashed") or (record["outcome"] == "refused" and not record["excluded"]):
            print(f"{record['outcome']:8}{record['name']}: {record['message'][:300]}", flush=True)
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
