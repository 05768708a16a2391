"""GPU arrays, streams and raw addresses: on the driver's double, and on a GPU."""

import sys
import weakref

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorkiln as tk

pytest.importorskip("cuda.bindings")
from tensorkiln.runtime.cuda import dlpack, staging, timeline
from tensorkiln.runtime.cuda.gpu import open_gpu
from tensorkiln.runtime.cuda.graph import Graph
from tensorkiln.runtime.cuda.kernels import KernelCall, LoadedKernel
from tensorkiln.runtime.cuda.memory import DeviceMemory
from tensorkiln.runtime.cuda.streams import Stream
from tensorkiln.runtime.cuda.timing import time_graph
from tests.runtime import plans
from tests.runtime.gpu_arrays import DlpackArray, InterfaceArray, TorchTensor, torch_double
from tests.runtime.plans import numbers

SLOW = 20_000  # turns of a kernel that takes about a millisecond, so that a missing wait shows on a GPU too


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (InterfaceArray, {"stream": 1}),
        (InterfaceArray, {"stream": 2}),
        (InterfaceArray, {"stream": 1, "offset": 4}),
        (InterfaceArray, {}),
        (DlpackArray, {}),
    ],
)
def test_gpu_arrays_give_device_arrays(on_cuda, kind, options):
    engine = on_cuda(plans.diamond(SLOW))
    inputs = [numbers(n) for n in (300, 300, 0, 7, 300)]
    arrays = [kind(x, **options) for x in inputs]
    outputs = [engine.run(array)["y"] for array in arrays]
    chained = engine.run(outputs[-1])["y"]
    assert_array_equal(chained.numpy(), inputs[-1] * 36)
    engine.close()
    for x, y in zip(inputs, outputs, strict=True):
        assert isinstance(y, tk.DeviceArray) and (y.ndim, y.device) == (1, "cuda:0")
        assert_array_equal(np.asarray(y), x * 6, strict=True)


def test_one_context_on_changing_streams(on_cuda):
    engine, gpu = on_cuda(plans.diamond(SLOW)), open_gpu(0)
    streams, inputs = [Stream(gpu), Stream(gpu)], [numbers(300) for _ in range(2 * timeline.DEPTH + 3)]
    arrays = [InterfaceArray(x, stream=1) for x in inputs]
    last = weakref.ref(arrays[-1])
    with engine.context() as context:
        pending = [context.submit(array, cuda_stream=streams[place % 2]) for place, array in enumerate(arrays)]
        del arrays
        assert last() is not None  # its owner would hand the memory on, unaware of our stream
        for x, run in reversed(list(zip(inputs, pending, strict=True))):
            assert_array_equal(run.result()["y"].numpy(), x * 6)
    assert last() is None


def test_host_and_gpu_arrays_mix(on_cuda):
    context = on_cuda(plans.two_by_two()).context()
    a, b = numbers(64), numbers(64)
    first = context.run({"a": a, "b": InterfaceArray(b, stream=1)})
    second = context.run({"a": b, "b": InterfaceArray(b, stream=1)})
    assert_array_equal([first["sum"], second["sum"]], [a + b, b * 2])
    for make in (np.copy, InterfaceArray):
        out = {"twice": make(a * 0), "sum": make(a * 0)}
        assert context.submit({"a": DlpackArray(a), "b": b}, out=out).result() == out
        assert_array_equal(out["sum"] if make is np.copy else out["sum"].numpy(), a + b)


def test_bad_gpu_arrays(on_cuda):
    context = on_cuda(plans.diamond()).context()
    x = numbers(8)
    good = InterfaceArray(x)
    for inputs, out, message in [
        (InterfaceArray(x, strides=(8,)), None, "contiguous"),
        (DlpackArray(x.astype(np.float16)), None, "type float32, but has float16"),
        (good, good, "shares its memory"),
        (good, InterfaceArray(x, offset=4), "multiple of 16"),
        (good, InterfaceArray(x[:4]), r"shape \(8,\)"),
        (good, context.run(good)["y"], "writable"),
    ]:
        with pytest.raises(tk.InputError, match=message):
            context.submit(inputs, out=out)


def test_a_fault_belongs_to_its_own_run(on_cuda):
    engine = on_cuda(plans.lookup())
    good, bad = (InterfaceArray(np.array([1, last]), stream=1) for last in (2, -1))
    outputs = [engine.run(bad if turn % 5 == 0 else good)["y"] for turn in range(2 * timeline.DEPTH)]
    for turn, y in enumerate(outputs):
        if turn % 5:
            assert y.numpy().tolist() == [10, 20]
            continue
        for read in (y.numpy, y.__dlpack__, lambda y=y: y.__cuda_array_interface__):
            with pytest.raises(tk.InputError, match="out of range"):
                read()
    context, out = engine.context(), InterfaceArray(numbers(2), stream=1)
    for start in (
        lambda: context.submit(bad, out=out),
        lambda: context.enqueue({"ids": bad.address, "y": out.address}, {"ids": (2,)}),
    ):
        start()
        with pytest.raises(tk.InputError, match=r"earlier run.*out of range"):
            context.synchronize()
        context.synchronize()


def test_raw_addresses(on_cuda):
    context, stream = on_cuda(plans.diamond()).context(), Stream(open_gpu(0))
    runs = [(InterfaceArray(numbers(n)), InterfaceArray(numbers(n))) for n in (5, 5, 200, 5)]
    for x, y in runs:
        assert context.enqueue({"x": x.address, "y": y.address}, {"x": x.shape}, stream.handle) == {"y": x.shape}
    for x, y in runs:
        assert_array_equal(y.numpy(), x.numpy() * 6)
    for addresses, message in [({"x": x.address}, "address for each"), ({"x": x.address, "y": 0}, "'y' must be")]:
        with pytest.raises(tk.InputError, match=message):
            context.enqueue(addresses, {"x": (5,)})


def test_device_array_protocols(on_cuda):
    y = on_cuda(plans.scalar_bfloat16()).run(DlpackArray(np.array(2.5, ml_dtypes.bfloat16)))["y"]
    address = y.__cuda_array_interface__["data"][0]
    assert dlpack.read_capsule(y.__dlpack__(stream=-1))[::3] == (address, "bfloat16")
    assert float(y.numpy()) == 2.5 and "bfloat16" in repr(y)
    with pytest.raises(BufferError):
        y.__dlpack__(copy=True)
    capsule, alive = y.__dlpack__(), weakref.ref(y)
    del y
    assert alive() is not None
    del capsule
    assert alive() is None


@pytest.mark.parametrize("has_main_thread_ended", [False, True])
def test_large_inputs_travel_in_pieces(on_cuda, monkeypatch, has_main_thread_ended):
    engine = on_cuda(plans.diamond())  # compiling it needs threads
    monkeypatch.setattr("concurrent.futures.thread._shutdown", has_main_thread_ended)
    monkeypatch.setattr(staging, "PIECE_BYTES", 512)
    x = numbers(1001)
    assert_array_equal(engine.run(x)["y"], x * 6)


def test_saved_engine_runs(on_cuda, tmp_path):
    on_cuda(plans.lookup(), device=None).save(tmp_path / "lookup.engine")
    assert tk.load(tmp_path / "lookup.engine").run([4, 0])["y"].tolist() == [40, 0]


def test_out_of_memory_is_survived(on_cuda):
    engine = on_cuda(plans.plan_of([], [], [], arena_bytes=1 << 45))
    with pytest.raises(tk.OutOfMemoryError, match="35,184,372,088,832"):
        engine.run({})
    assert on_cuda(plans.diamond()).run([1.0])["y"] == 6


def test_low_level_pieces(on_cuda):
    kernel = on_cuda(plans.diamond()).plan.kernels[0]
    with open_gpu(0) as gpu:
        total, step = DeviceMemory(gpu, 400), InterfaceArray(numbers(100))
        total.fill(0)
        call = KernelCall(LoadedKernel(gpu, kernel), (1,), [total.address, step.address, total.address, 100])
        graph, stream = Graph(gpu, [call] * 10), Stream(gpu)
        times = time_graph(graph, stream, runs=3)
        graph.close()
        call.launch(stream.handle)
        stream.synchronize()
    assert len(times) == 3 and min(times) > 0
    assert_array_equal(total.download().view(np.float32), step.numpy() * 41)


def test_torch_tensors_are_made_to_fit(on_double, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", torch_double())
    engine = on_double(plans.lookup())
    for ids in (TorchTensor(np.array([1, 2]), dense=False), TorchTensor(np.array([1, 2], np.uint64))):
        assert engine.run(ids)["y"].numpy().tolist() == [10, 20]
    with pytest.raises(tk.InputError, match="type int64, but has float32"):
        engine.run(TorchTensor(numbers(2)))


@pytest.mark.slow
def test_the_hand_written_kernels_compile():
    assert all(kernel.cubin and kernel.hidden_parameters in (1, 2) for kernel in plans.compiled_kernels(90))
