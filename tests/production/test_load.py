"""Many threads, many calls and many loads: nothing is mixed up, and nothing grows."""

import ctypes
import gc
import os
import subprocess
import sys
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest

import tensorkiln as tk
from tests.conftest import ROOT
from tests.runtime import plans
from tests.runtime.conftest import _double_library, double, engine_maker, on_double  # noqa: F401
from tests.support import make_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

THREADS = 16
MEBIBYTE = 1 << 20
PR_SET_THP_DISABLE = 41


def times_six(longest=1000, **options):
    """Through a matrix product, which is exact for whole numbers."""
    body = """g (float[N] x) => (float[N] y) { column = Unsqueeze(x, last) wide = Mul(column, ones)
        product = MatMul(wide, six) y = ReduceMax<keepdims=0>(product, last) }"""
    model = make_model(body, last=[1], ones=np.ones(64, np.float32), six=6 * np.eye(64, dtype=np.float32))
    return tk.build(model, effort=0, shapes={"N": tk.Range(1, 8, longest)}, **options)


@pytest.fixture(params=["cpu", "double", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    return request.param


@pytest.fixture
def saved(where, request):
    if where == "double":
        make = engine_maker(SimpleNamespace(param=where, getfixturevalue=request.getfixturevalue))
        return make(plans.diamond(), device=None).to_bytes()
    with times_six(device=where) as engine:
        return engine.to_bytes()


def usage(where):
    gc.collect()
    # Memory that earlier tests freed would come and go: the allocator reuses it, and the kernel makes huge pages of it.
    libc = ctypes.CDLL(None)
    libc.prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)
    libc.malloc_trim(0)
    found = {"host": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")}
    if where != "cpu":
        from tensorkiln.runtime.cuda.driver import cu
        from tensorkiln.runtime.cuda.gpu import Resource, open_gpu

        held = [x for x in gc.get_objects() if issubclass(type(x), Resource) and hasattr(x, "_release")]
        held = [x for x in held if x._release.alive]
        found |= {"handles": len(held), "allocated": sum(getattr(each, "nbytes", 0) for each in held)}
    if where == "cuda" and "PYTEST_XDIST_WORKER" not in os.environ:  # the driver's figure counts other processes too
        with open_gpu(0):
            found["driver"] = -cu.cuMemGetInfo()[1]
    return found


def expect_no_growth(where, before, handles=0, allocated=0):
    growth = {name: figure - before[name] for name, figure in usage(where).items()}
    print("growth:", growth)
    allowed = {"host": 8 * MEBIBYTE, "driver": 4 * MEBIBYTE, "handles": handles, "allocated": allocated}
    assert all(growth[name] <= allowed[name] for name in growth), growth


def test_threads_with_changing_shapes_share_one_engine(where, saved, monkeypatch):
    def work(thread, calls, share_of_rare_shapes):
        rng, tags = Random(thread), np.arange(100, dtype=np.float32) + thread * 100_000
        for call in range(calls):
            if where != "cpu" and call % 8 == 7:
                array, x = rng.choice(on_gpu[thread])
            else:
                array = x = tags[: rng.randint(1, 100 if rng.random() < share_of_rare_shapes else 40)] + call
            assert np.array_equal(engine.run(array)["y"], x * 6), f"call {call} of thread {thread}"

    def run_threads(calls, share_of_rare_shapes):
        list(threads.map(lambda thread: work(thread, calls // THREADS, share_of_rare_shapes), range(THREADS)))

    with tk.load(saved) as engine, ThreadPoolExecutor(THREADS) as threads:
        if where != "cpu":
            from tests.runtime.gpu_arrays import InterfaceArray

            arrays = ([np.full(n, 16 * n + thread, np.float32) for n in (3, 20)] for thread in range(THREADS))
            on_gpu = [[(InterfaceArray(x, stream=1), x) for x in own] for own in arrays]
        with monkeypatch.context() as patch:
            if where != "cpu":
                patch.setattr("tensorkiln.runtime.cuda.executor.RUNS_BEFORE_GRAPHS", 0)
            run_threads(4000 if where == "cuda" else 1600, 1)  # fills the bounded caches of graphs and buffers
        before = usage(where)
        run_threads(100_000 if where == "cuda" else 1600, 0.02)
        expect_no_growth(where, before, handles=100, allocated=MEBIBYTE // 4)


def test_cycles_of_load_and_close_leak_nothing(where, saved):
    def cycle(number):
        with tk.load(saved) as engine, engine.context() as context:
            assert engine.run([number])["y"] == context.run([number])["y"] == 6 * number
        return engine

    closed = deque(map(cycle, range(20)), maxlen=10)
    closed.clear()
    before = usage(where)
    closed.extend(map(cycle, range(200)))  # the last are kept, so that only `close` can have freed theirs
    expect_no_growth(where, before)


def test_threads_build_side_by_side():
    script = """if True:
        import sys, concurrent.futures, tensorkiln as tk
        from tests.quantize.models import residual
        sys.setswitchinterval(1e-5)
        build = lambda n: tk.build(residual(), device="emulator", shapes={"N": tk.Range(1, 2, n)})
        list(concurrent.futures.ThreadPoolExecutor(6).map(build, range(2, 8)))"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, timeout=200)  # a deadlock can't be interrupted


@pytest.mark.gpu
def test_the_process_goes_on_after_running_out_of_gpu_memory():
    with times_six(device="cuda") as small:
        with pytest.raises(tk.OutOfMemoryError), times_six(2**31 - 1, device="cuda") as huge:
            huge.run([1.0])
        assert small.run([2.0])["y"] == 12


def test_streaming_ten_times_the_images_takes_no_more_memory(any_device):
    pictures = pytest.importorskip("tests.vision.pictures")
    if any_device == "emulator":
        pytest.skip("too slow there")
    data = pictures.jpeg(240, 320)

    def peak(count):
        results = engine.map(bytes(bytearray(data)) for _ in range(count))
        return max(usage("cpu")["host"] for number, _ in enumerate(results) if number % (count // 4) == 50)

    with pictures.levels_engine(any_device, "N,3,96,128") as engine:
        for _ in range(3):  # nvJPEG and its buffers start in the background, after some hundred images
            peak(300)
            for thread in threading.enumerate():
                if thread.name == "tensorkiln-nvjpeg":
                    thread.join()
        few = peak(300)
        assert peak(3000) - few < 24 * MEBIBYTE  # the images are 690 MB, and their results 440 MB


def test_the_sanitizers_runner_gives_right_results(on_double):  # noqa: F811
    from tests.production.memcheck import run_apart

    engine = on_double(plans.diamond())
    x = plans.numbers(engine.inputs[0].ranges[0].max)
    assert np.array_equal(run_apart(engine.plan, [x])[0].view(np.float32), x * 6)
