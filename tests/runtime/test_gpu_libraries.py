"""PyTorch, CuPy and JAX arrays on a real GPU."""

import statistics
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorkiln as tk
from tests.runtime import plans
from tests.runtime.plans import numbers
from tests.support import make_model, random_array, reference, relative_error

SLOW = 20_000
BUSY_CYCLES = 20_000_000


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("side_stream", [False, True])
def test_torch_streams_are_respected(on_gpu, torch, side_stream):
    engine = on_gpu(plans.diamond(SLOW))
    consumer, seen = torch.cuda.Stream(), []
    with torch.cuda.stream(torch.cuda.Stream() if side_stream else torch.cuda.default_stream()):
        x = torch.zeros(300, device="cuda")
        for tag in range(1, 9):
            torch.cuda._sleep(BUSY_CYCLES)
            x.fill_(tag)
            y = engine.run(x)["y"]
            x.fill_(-1)
            with torch.cuda.stream(consumer if tag % 2 else torch.cuda.current_stream()):
                shared = torch.from_dlpack(y)
                torch.cuda._sleep(BUSY_CYCLES)
                seen.append(shared.clone())
    torch.cuda.synchronize()
    assert [y.tolist() for y in seen] == [[tag * 6] * 300 for tag in range(1, 9)]


def test_torch_layouts_and_types(on_gpu, torch):
    engine, x = on_gpu(plans.diamond()), torch.arange(100.0, device="cuda")
    for view in (x[1:], x[::3], x[:0], x.clone().requires_grad_()):
        assert torch.from_dlpack(engine.run(view)["y"]).equal(view * 6)
    assert torch.as_tensor(engine.run(x)["y"], device="cuda").equal(x * 6)
    assert_array_equal(engine.run(x.cpu())["y"], np.arange(100) * 6)
    ids = torch.tensor([2, 5], dtype=torch.int32, device="cuda")
    assert on_gpu(plans.lookup()).run(ids)["y"].numpy().tolist() == [20, 50]
    half = torch.tensor(1.5, dtype=torch.bfloat16, device="cuda")
    assert torch.from_dlpack(on_gpu(plans.scalar_bfloat16()).run(half)["y"]).equal(half)
    with pytest.raises(tk.InputError, match="float16"):
        engine.run(x.half())


def test_inside_a_torch_graph(on_gpu, torch):
    context, graph = on_gpu(plans.diamond(SLOW)).context(), torch.cuda.CUDAGraph()
    x, y, z = (torch.zeros(300, device="cuda") for _ in range(3))
    with torch.cuda.graph(graph):
        stream = torch.cuda.current_stream()
        context.enqueue({"x": x.data_ptr(), "y": y.data_ptr()}, {"x": x.shape}, stream)
        y += 1
        context.submit(y, out=z, cuda_stream=stream)
    for tag in (1, 2):
        x.fill_(tag)
        graph.replay()
        assert z.tolist() == [(tag * 6 + 1) * 6] * 300


def test_cupy(on_gpu):
    cupy = pytest.importorskip("cupy")
    engine, x = on_gpu(plans.diamond(SLOW)), numbers(300)
    for stream in (cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)):
        with stream:
            for take in (cupy.from_dlpack, cupy.asarray):
                assert_array_equal(take(engine.run(cupy.asarray(x)[1:])["y"]).get(), x[1:] * 6)
    with pytest.raises(tk.InputError, match="contiguous"):
        engine.run(cupy.asarray(x)[::2])


def test_jax(on_gpu, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jnp = pytest.importorskip("jax.numpy")
    x = numbers(300)
    y = on_gpu(plans.diamond(SLOW)).run(jnp.asarray(x) + 1)["y"]
    assert_array_equal(jnp.from_dlpack(y), (x + 1) * 6)


def test_repeated_calls_stay_right(on_gpu, torch):
    """With -s, it also shows what each way of calling costs."""
    engine, host = on_gpu(plans.diamond()), numbers(300)
    context, x, y = engine.context(), torch.from_numpy(host).cuda(), torch.zeros(300, device="cuda")
    addresses, kept = {"x": x.data_ptr(), "y": y.data_ptr()}, {}
    ways = {
        "run": lambda: engine.run(x),
        "run, output kept": lambda: kept.update(engine.run(x)),
        "submit": lambda: context.submit(x, out=y, cuda_stream=0),
        "enqueue": lambda: context.enqueue(addresses, {"x": (300,)}),
        "run on NumPy": lambda: engine.run(host),
    }
    for name, way in ways.items():
        times = []
        for _ in range(300):
            start = time.perf_counter()
            way()
            queued = time.perf_counter()
            torch.cuda.synchronize()
            times.append((queued - start, time.perf_counter() - start))
        call, whole = (statistics.median(column) * 1e6 for column in zip(*times, strict=True))
        print(f"{name}: {call:.1f} µs in the call, {whole:.1f} µs until done")
    print(f"GPU time: {np.median(engine.time_runs()['compute']) * 1e3:.1f} µs")
    assert_array_equal([kept["y"].numpy(), y.cpu().numpy()], [host * 6] * 2)


@pytest.mark.gpu
def test_a_built_model_with_branches(torch):
    model = make_model(
        """g (float[N,16,20,20] x) => (float[N,48,20,20] y, float[N,48,1,1] mean) {
            a = Conv<pads=[1,1,1,1]>(x, wide)
            b = Conv(x, narrow)
            joined = Concat<axis=1>(a, b)
            y = Relu(joined)
            mean = GlobalAveragePool(y)
        }""",
        wide=random_array(32, 16, 3, 3),
        narrow=random_array(16, 16, 1, 1),
    )
    engine = tk.load(tk.build(model, precision="fp32", device="cuda", effort=0).to_bytes())
    for seed, batch in enumerate((1, 5, 16, 1)):
        x = random_array(batch, 16, 20, 20, seed=seed)
        for outputs in (engine.run(x), engine.run(torch.from_numpy(x).cuda())):
            for name, expected in reference(model, {"x": x}).items():
                assert relative_error(outputs[name], expected) < 1e-4
