"""What the cuda device asks of the driver, as the double sees it."""

import dataclasses
import gc
import threading
import types

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorkiln as tk

pytest.importorskip("cuda.bindings")
from tensorkiln.runtime import devices
from tensorkiln.runtime.cuda import discovery, dlpack, executor, output_pool
from tests.runtime import driver_double, plans
from tests.runtime.gpu_arrays import DlpackArray, InterfaceArray
from tests.runtime.plans import numbers


def test_edges_follow_reads_and_writes(on_double, double):
    on_double(plans.diamond()).run(numbers(8))
    # In the double only `add` overlaps: launches 0, 2 and 3.
    assert sorted(double.edges) == [(0, 1, False), (0, 2, True), (1, 3, True), (2, 3, True), (3, 4, False)]


def test_a_repeated_run_only_launches(on_double, double):
    engine, x, other = on_double(plans.diamond()), *(InterfaceArray(numbers(8), stream=1) for _ in range(2))
    engine.run(x)
    double.calls.clear()
    engine.run(x)
    assert double.calls == dict.fromkeys(
        ["cuPointerGetAttribute", "cuCtxGetCurrent", "cuGraphLaunch", "cuEventRecord"], 1
    )
    assert_array_equal(engine.run(other)["y"], other.numpy() * 6)
    assert double.calls["cuGraphExecKernelNodeSetParams"] == 1


def test_only_shapes_that_keep_coming_get_graphs(on_double, double, monkeypatch):
    monkeypatch.setattr(executor, "RUNS_BEFORE_GRAPHS", 3)
    engine = on_double(plans.diamond())
    for _ in range(executor.RUNS_BEFORE_GRAPHS):
        for x in map(numbers, (300, 700, 0, 24)):
            assert_array_equal(engine.run(x)["y"], x * 6)
    assert double.calls["cuGraphInstantiateWithFlags"] == 1
    assert_array_equal(engine.run(x)["y"], x * 6)
    assert double.calls["cuGraphInstantiateWithFlags"] == 2


def test_more_shapes_than_are_kept_stop_making_graphs(on_double, double, monkeypatch):
    monkeypatch.setattr(executor, "RUNS_BEFORE_GRAPHS", 2)
    monkeypatch.setattr(executor, "CACHED_SHAPES", 4)
    engine = on_double(plans.diamond())
    for x in map(numbers, np.random.default_rng(0).integers(20, 26, 300)):
        assert_array_equal(engine.run(x)["y"], x * 6)
    made = double.calls["cuGraphInstantiateWithFlags"]
    assert made <= 8
    for _ in range(executor.RUNS_BEFORE_GRAPHS * executor.MOST_PATIENCE + 1):
        engine.run(numbers(30))
    assert double.calls["cuGraphInstantiateWithFlags"] == made + 1


def test_the_opt_shape_gets_its_graph_at_once_only_the_first_time(on_double, double, monkeypatch):
    monkeypatch.setattr(executor, "RUNS_BEFORE_GRAPHS", 2)
    monkeypatch.setattr(executor, "CACHED_SHAPES", 2)
    engine = on_double(plans.diamond())
    for x in map(numbers, (*engine.inputs[0].ranges[0].opt, 20, 21) * 3):
        assert_array_equal(engine.run(x)["y"], x * 6)
        assert double.calls["cuGraphInstantiateWithFlags"] == 1


def test_only_the_first_run_allocates_small_outputs(on_double, double):
    engine, inputs = on_double(plans.diamond()), [InterfaceArray(numbers(n), stream=1) for n in (300, 1, 200, 1024)]
    engine.run(inputs[0])
    double.calls.clear()
    for x in inputs:
        assert_array_equal(engine.run(x)["y"].numpy(), x.numpy() * 6)
    assert not double.calls["cuMemAlloc"]


def test_new_shapes_share_one_graph(on_double, double, monkeypatch):
    monkeypatch.setattr(executor, "RUNS_BEFORE_GRAPHS", 8)
    engine = on_double(plans.elastic_sums())
    for x in map(numbers, (5, 1024, 0, 129)):
        assert_array_equal(engine.run(x)["y"], x * 10)
    assert (double.calls["cuGraphInstantiateWithFlags"], double.calls["cuLaunchKernelEx"]) == (1, 0)
    engine.close()
    assert not double.memory and not double.objects


@pytest.mark.parametrize(("plan", "factor"), [(plans.diamond, 6), (plans.elastic_sums, 10)])
def test_shapes_that_share_their_launches_keep_their_results(on_cuda, monkeypatch, plan, factor):
    monkeypatch.setattr(executor, "RUNS_BEFORE_GRAPHS", 2)
    engine = on_cuda(plan())
    inputs = [numbers(n) for n in np.random.default_rng(0).choice([1, 16, 17, 300, 1000], 20)]
    queued = [engine.run(InterfaceArray(x, stream=1)) for x in inputs]
    for x, outputs in zip(inputs, queued, strict=True):
        assert_array_equal(outputs["y"].numpy(), x * factor)


def test_run_waits_where_the_inputs_stream_is_unknown(on_double, double):
    x = DlpackArray(np.ones(8, np.float32))
    y = on_double(plans.diamond()).run(x)["y"]
    double.view(x.address, "f4", 8)[:] = 0
    assert y.numpy().tolist() == [6] * 8


def test_memory_that_another_stream_reads_is_not_reused_early(on_double, double):
    engine, consumer, seen = on_double(plans.diamond()), double.new_stream(), []
    x = InterfaceArray(numbers(1), stream=1)
    for tag in range(200):
        x.memory.upload(np.full(1, tag, np.float32))
        address = dlpack.read_capsule(engine.run(x)["y"].__dlpack__(stream=consumer)).address
        double.queue(consumer, lambda address=address: seen.append(double.view(address, "f4", 1)[0]))
    double.cuCtxSynchronize()
    assert seen == [tag * 6 for tag in range(200)]
    assert double.calls["cuMemAlloc"] < 100


def test_caches_are_bounded_and_nothing_leaks(on_double, double, monkeypatch):
    monkeypatch.setattr(executor, "CACHED_SHAPES", 3)
    monkeypatch.setattr(output_pool, "IDLE_BYTES", 4096)
    gc.disable()  # all must free itself when dropped
    try:
        engine = on_double(plans.diamond())
        for n in range(20, 1024, 40):
            engine.run(numbers(n))
            engine.run(InterfaceArray(numbers(n), stream=1))
        assert double.calls["cuGraphInstantiateWithFlags"] - double.calls["cuGraphExecDestroy"] == 3
        assert len(double.memory) < 12
        del engine
        assert not double.memory and not double.objects
    finally:
        gc.enable()
    with on_double(plans.lookup()) as engine, engine.context() as context:
        engine.run([1]), context.run([2])
    assert not double.memory and not double.objects


def test_weights_from_a_file_take_one_copy(on_double, double):
    tk.load(on_double(plans.lookup(), device=None).to_bytes())
    assert (double.calls["cuMemAlloc"], double.calls["cuMemcpyHtoD"]) == (1, 1)


def test_capture_launches_directly(on_double, double):
    engine, stream = on_double(plans.diamond()), double.new_stream()
    context, looping = engine.context(), on_double(plans.control_flow()).context()
    x, y, z = (InterfaceArray(numbers(16), stream=stream) for _ in range(3))
    engine.warmup()
    double.captures[stream] = captured = []
    context.enqueue({"x": x.address, "y": y.address}, {"x": (16,)}, stream)
    context.submit(y, out=z, cuda_stream=stream).result()
    with pytest.raises(tk.InputError, match="being captured"):
        engine.run(x)
    with pytest.raises(tk.InputError, match="can't be captured"):
        looping.enqueue({"x": x.address, "y": y.address}, None, stream)
    double.captures.clear()
    for work in captured:
        work()
    assert (len(captured), double.overlapped_launches) == (10, 6)
    assert_array_equal(z.numpy(), x.numpy() * 36)


def test_contexts_of_the_caller_and_of_other_gpus(on_double, double):
    double.contexts.append(201)  # the caller's own, on GPU 1
    theirs, first = on_double(plans.diamond()), on_double(plans.diamond(), device="CUDA:0")
    assert (theirs.device, first.device) == ("cuda:1", "cuda:0")
    assert first.run([1.0])["y"] == 6 and double.contexts == [201]
    results = []
    thread = threading.Thread(target=lambda: results.append((theirs.run([2.0])["y"], list(double.contexts))))
    thread.start(), thread.join()
    assert results == [(12, [])]
    assert {context for _, _, context, _ in double.memory.values()} == {100, 201}
    for kind, message in ((InterfaceArray, "can't reach"), (DlpackArray, "on GPU 1, but the engine is on GPU 0")):
        with pytest.raises(tk.InputError, match=message):
            first.run(kind(numbers(4), gpu=1))


def test_engines_for_other_machines(on_double, double):
    engine = on_double(plans.diamond(), device=None)
    for attribute, value, message in [(76, 9, "built for sm_90, but .* is sm_99"), (97, 32, "64 bytes of shared")]:
        double.attributes = driver_double.ATTRIBUTES | {attribute: value}
        with pytest.raises(tk.EngineFileError, match=message):
            engine.run([1.0])
    double.attributes, double.version = driver_double.ATTRIBUTES, 12060
    with pytest.raises(tk.EngineFileError, match=r"CUDA 13\.0 driver, but this one is CUDA 12\.6"):
        tk.load(engine.to_bytes())
    with pytest.raises(tk.EngineFileError, match="can't run on 'cpu'"):
        tk.load(engine.to_bytes(), "cpu")
    target = dataclasses.replace(engine.plan.target, driver_version=12080)
    assert tk.Engine.from_plan(dataclasses.replace(engine.plan, target=target), None).run([1.0])["y"] == 6


def test_no_gpu_is_told_from_an_unusable_one(double, monkeypatch, tmp_path):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(discovery, "_DEVICE_FOLDER", tmp_path)

    def refused(device, message):
        with pytest.raises(tk.Error, match=message):
            devices.resolve_device(device)

    assert devices.resolve_device(None) == "cuda:0"
    refused("cuda:2", "sees 2 NVIDIA GPU")
    refused("gpu", "Expected the device")
    double.attributes.update({75: 7, 76: 5})
    refused(None, "is sm_75")
    double.init_status = 803
    refused(None, "SYSTEM_DRIVER_MISMATCH")
    double.init_status = driver_double.NO_DEVICE
    assert devices.resolve_device(None) == "cpu"
    refused("cuda", "no NVIDIA GPU")
    (tmp_path / "nvidia0").touch()
    refused(None, "has an NVIDIA GPU, but")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.resolve_device(None) == "cpu"


def test_short_of_memory_idle_outputs_go_and_threads_share(on_double, double):
    engine, small, large = on_double(plans.diamond()), *(InterfaceArray(numbers(n), stream=1) for n in (700, 800))
    engine.run(small)
    double.free_bytes = 1000
    assert_array_equal(engine.run(large)["y"], large.numpy() * 6)
    with pytest.raises(tk.OutOfMemoryError, match="pinned"):
        double.free_bytes = 4096
        engine.run(numbers(1024))
    session = engine._pool.borrow(None)
    threading.Timer(0.05, engine._pool.give_back, [session]).start()
    assert_array_equal(engine.run(large)["y"], large.numpy() * 6)


@pytest.mark.parametrize(
    "function", ["cuGraphLaunch", "cuGraphExecKernelNodeSetParams", "cuEventRecord", "cuEventQuery"]
)
def test_failures_on_the_fast_path_are_raised(on_double, double, function):
    context, x = on_double(plans.diamond()).context(), InterfaceArray(numbers(8), stream=1)
    context.run(numbers(8))

    def fail(_):
        raise driver_double.Refusal(700)

    setattr(double, function, types.MethodType(fail, double))
    with pytest.raises(tk.DeviceError, match=f"{function} failed with CUDA_ERROR_ILLEGAL_ADDRESS"):
        context.submit(x).done()
    delattr(double, function)
    assert_array_equal(context.run(x)["y"], x.numpy() * 6)
