"""The TensorRT-style API and `exec` on device pointers, with hand-written plans."""

import json
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorkiln as tk
import tensorkiln.trt as trt
from tests.cli.conftest import cli  # noqa: F401
from tests.runtime import plans
from tests.runtime.plans import numbers
from tests.trt.support import Log, from_device, on_device


def context_of(engine):
    return trt.Runtime(Log()).deserialize_cuda_engine(engine.to_bytes()).create_execution_context()


def test_buffers_copy_both_ways(on_cuda):
    buffers = trt.Buffers(context_of(on_cuda(plans.diamond())))
    for x in map(numbers, (16, 1000, 0, 3)):
        assert_array_equal(buffers.run({"x": x})["y"], x * 6)


def test_an_allocator_serves_sizes_from_data(on_cuda):
    engine, x = on_cuda(plans.control_flow()), np.float32([1, -1, 2, 3] + [0] * 12)
    assert_array_equal(trt.Buffers(context_of(engine)).run({"x": x})["y"], engine.run(x)["y"])


def test_a_kernels_fault_is_raised(on_cuda):
    buffers = trt.Buffers(context_of(on_cuda(plans.lookup())))
    with pytest.raises(tk.InputError, match="out of range"):
        buffers.run({"ids": np.int64([10**6])})


def test_addresses_change_on_every_call(on_cuda):
    context, stream, arrays = context_of(on_cuda(plans.diamond())), tk.Stream("cuda"), [numbers(8) for _ in range(4)]
    context.set_input_shape("x", (8,))
    pairs = [(on_device(x, "cuda"), on_device(x, "cuda")) for x in arrays]
    for pair in pairs:
        context.execute_async_v2([each.address for each in pair], stream.handle)
    for x, (_, y) in zip(arrays, pairs, strict=True):
        assert_array_equal(from_device(y, (8,), "cuda"), x * 6)


def test_the_callers_context_event_and_capture(on_double, double):
    double.contexts.append(201)
    context, stream, x = context_of(on_double(plans.diamond())), double.new_stream(), numbers(16)
    context.set_input_shape("x", x.shape)
    memory = [on_device(x, "cuda") for _ in range(2)]
    double.captures[stream] = captured = []
    context.execute_async_v2([each.address for each in memory], stream)
    double.captures.clear()
    for work in captured:
        work()
    assert_array_equal(from_device(memory[1], x.shape, "cuda"), x * 6)
    event = tk.Stream("cuda").mark().event
    context.execute_async_v2([each.address for each in memory], stream, input_consumed=event.handle)
    assert double.objects[int(event.handle)]["mark"]["stream"] == stream
    assert {owner for _, _, owner, _ in double.memory.values()} == {201} and double.contexts == [201]


@pytest.mark.parametrize("flag", ["--includeDataTransfers", "--noDataTransfers"])
def test_exec_times_each_phase(on_cuda, cli, tmp_path, flag):  # noqa: F811
    on_cuda(plans.diamond()).save("a.engine")
    timing = ["--warmUp=0", "--duration=0", "--iterations=5", "--infStreams=2", "--exportTimes=times.json"]
    out = cli("exec", "--loadEngine=a.engine", "--device=0", "--dumpProfile", flag, *timing).out
    times = json.loads((tmp_path / "times.json").read_text())
    assert len(times) == 10 and len(re.findall(r"\d   (add|slow_copy)$", out, re.MULTILINE)) == 5
    for run in times:
        assert run["computeMs"] > 0 and (run["h2dMs"] > 0) == (run["d2hMs"] > 0) == (flag != "--noDataTransfers")
        assert run["endH2dMs"] <= run["startComputeMs"] < run["endComputeMs"] <= run["startD2hMs"]
