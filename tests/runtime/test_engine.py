"""What every device that runs plans must do."""

import asyncio
import dataclasses
import json
import os
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorkiln as tk
from tensorkiln.plan.program import Buffer
from tensorkiln.plan.sizes import symbol
from tests.runtime import plans
from tests.runtime.plans import numbers


def test_open_sizes_and_outputs_to_keep(on_any):
    engine = on_any(plans.diamond())
    inputs = [numbers(n) for n in (300, 1, 1024, 0, 300, 129)] + [numbers(600)[::-2]]
    outputs = [engine.run(x) for x in inputs]
    for x, output in zip(inputs, outputs, strict=True):
        assert_array_equal(output["y"], x * 6, strict=True)
    assert engine.inputs[0].shape == ("n",)
    assert engine.outputs[0].ranges == (((0,), (300,), (1024,)),)


def test_several_tensors_and_requirements(on_any):
    engine = on_any(plans.two_by_two())
    a, b = numbers(10), numbers(10)
    outputs = engine.run({"b": b, "a": a})
    assert list(outputs) == ["sum", "twice"]
    assert_array_equal(list(outputs.values()), [a + b, a * 2])
    assert engine.output_shapes({"a": [4], "b": (4,)}) == {"sum": (4,), "twice": (4,)}
    with pytest.raises(tk.InputError, match=r"\{n\} is off by 1, not 0"):
        engine.output_shapes({"a": (3,), "b": (3,)})


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (numbers(2), r"a dict with the inputs \['a', 'b'\]"),
        ({"a": numbers(2), "B": numbers(2)}, r"\['a', 'b'\], but got \['a', 'B'\]"),
        ({"a": numbers(2), "b": numbers(4)}, "2 on axis 0 of 'a' and 4 on axis 0 of 'b'"),
        ({"a": numbers(2000), "b": numbers(2)}, r"from \(0,\) to \(1024,\), but has \(2000,\)"),
        ({"a": numbers(2)[None], "b": numbers(2)}, r"but has \(1, 2\)"),
        ({"a": np.ones(2), "b": numbers(2)}, "type float32, but has float64"),
        ({"a": "a.npy", "b": numbers(2)}, "array of float32, but is str"),
        ({"a": [[1], []], "b": numbers(2)}, "can't be read as an array"),
        ({"a": numbers(3), "b": numbers(3)}, "off by 1"),
    ],
)
def test_bad_inputs(on_any, inputs, message):
    with pytest.raises(tk.InputError, match=message):
        on_any(plans.two_by_two()).run(inputs)


def test_weights_integers_and_faults(on_any):
    engine = on_any(plans.lookup())
    with pytest.raises(tk.InputError, match="An id is out of range"):
        engine.run(np.array([1, 10]))
    for ids in ([3, 9], np.array([3, 9], np.uint8), np.array([3, 9], ">i8")):
        assert engine.run(ids)["y"].tolist() == [30, 90]
    with pytest.raises(tk.InputError, match="don't fit"):
        engine.run(np.array([2**63], np.uint64))


def test_rank_0_bfloat16(on_any):
    y = on_any(plans.scalar_bfloat16()).run(ml_dtypes.bfloat16(1.5))["y"]
    assert (y.shape, y.dtype.name, float(y)) == ((), "bfloat16", 1.5)


def test_sizes_from_data_loops_and_branches(on_any):
    engine = on_any(plans.control_flow())
    assert (engine.output_shapes(), engine.output_shapes(bounds=True)) == ({"y": (None,)}, {"y": (8,)})
    with pytest.raises(tk.InputError, match="number of positives to be from 0 to 8, but it is 16"):
        engine.run(np.ones(16, np.float32))
    for count in (3, 0, 8, 3):
        x = np.arange(16, dtype=np.float32) + count - 15
        assert_array_equal(engine.run(x)["y"], x[x > 0] * 2 ** (count + 1), strict=True)


def test_profile_is_chosen_by_shape(on_any):
    big = symbol("n", 2000, 2000, 3000)
    step = plans.add(Buffer("input", 0, big * 4), Buffer("input", 0, big * 4), Buffer("output", 0, big * 4), big)
    doubling = plans.plan_of([plans.vector("x", big)], [plans.vector("y", big)], [step])
    engine = on_any(dataclasses.replace(doubling, programs=plans.diamond().programs + doubling.programs))
    engine.warmup()
    assert [engine.run(np.ones(n, np.float32))["y"][-1] for n in (5, 2500)] == [6, 2]
    with pytest.raises(tk.InputError, match=r"(?s)profile 0: .*1024.*profile 1: .*3000"):
        engine.run(numbers(1500))


def test_context(on_any):
    engine = on_any(plans.diamond())
    first, second, out = numbers(200), numbers(200), np.empty(200, np.float32)

    async def awaited():
        return await context.submit(first)

    with engine.context() as context:
        pending = [context.submit(first), context.submit({"x": second}, out={"y": out})]
        context.synchronize()
        assert pending[1].done() and pending[1].result()["y"] is out
        assert_array_equal([pending[0].result()["y"], out], [first * 6, second * 6])
        assert_array_equal(asyncio.run(awaited())["y"], context.run(first)["y"])
        with pytest.raises(tk.InputError, match=r"shape \(200,\), but has \(5,\)"):
            context.submit(first, out=out[:5])
        unfinished = context.submit(first)
    assert_array_equal(unfinished.result()["y"], first * 6)
    other = engine.context()
    engine.close()
    engine.close()
    for use in (context.run, other.run, engine.run, lambda _: engine.context()):
        with pytest.raises(tk.InputError, match="closed"):
            use(first)


def test_threads_never_mix_results(on_any):
    engine = on_any(plans.diamond())

    def work(tag):
        return all((engine.run(np.full(n, tag, np.float32))["y"] == tag * 6).all() for n in (tag, 100, tag + 9))

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(work, range(1, 17)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_use_after_fork_is_an_error(on_any):
    engine = on_any(plans.diamond())
    context = engine.context()
    if not (child := os.fork()):
        refused = 0
        try:
            for use in (engine.run, context.run):
                with pytest.raises(tk.DeviceError, match="fork"):
                    use(numbers(4))
                refused += 1
            engine.close()
        finally:
            os._exit(refused)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    assert engine.run(np.ones(1, np.float32))["y"] == 6


def test_timing_and_inspection(on_any):
    engine = on_any(plans.diamond())
    times = engine.time_runs(runs=3, warmup=1)
    assert set(times) == {"latency", "enqueue", "upload", "compute", "download"}
    assert times["compute"].shape == (3,) and (times["compute"] > 0).all()
    kernels = engine.time_kernels(runs=2)
    assert all(kernel.pop("ms") > 0 for kernel in kernels)
    assert kernels == json.loads(json.dumps(engine.inspect()))["kernels"]
    assert [kernel["nodes"] for kernel in kernels] == [["add"], ["slow_copy"], ["add"], ["add"], ["slow_copy"]]
    assert engine.run(np.ones(300, np.float32))["y"].tolist() == [6] * 300
