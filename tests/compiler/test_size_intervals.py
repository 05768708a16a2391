"""One profile with kernels for several intervals of its ranges."""

import random

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.compiler import size_intervals
from tensorkiln.plan import sizes
from tensorkiln.plan.schedule import follow, schedule
from tensorkiln.plan.signature import Binder
from tests.compiler.test_merging import bottleneck, inputs
from tests.compiler.tools import TOLERANCE, use_gpu_tactics, use_merges
from tests.support import make_model, random_array, reference, relative_error


@pytest.fixture
def timed(monkeypatch):
    use_merges(monkeypatch)


def layers(shape="n,64"):
    return make_model(
        f"""g (float[{shape}] x) => (y) {{
            a = MatMul(x, v) b = LayerNormalization(a, gain) c = MatMul(b, w) y = Relu(c) }}""",
        v=random_array(64, 96) / 8,
        gain=random_array(96),
        w=random_array(96, 32) / 8,
    )


def build(model, shapes, device="emulator", precision="fp32", **options):
    return tk.build(model, device=device, precision=precision, shapes=shapes, **options)


def tuned_points(kernels):
    return list(dict.fromkeys(tuple(x["tuned_for"].values()) for x in kernels if x["tuned_for"]))


def checked_point(engine, model, arrays):
    """Compares a run with ONNX Runtime's, and gives the sizes that its kernels were tuned for."""
    outputs = engine.run(arrays)
    for name, expected in reference(model, arrays).items():
        assert relative_error(outputs[name], expected) <= TOLERANCE[engine.inspect()["precision"]], name
    return max(tuned_points(engine.time_kernels(arrays, runs=1)), key=len)


@pytest.mark.parametrize("seed", range(2))
def test_both_sides_of_each_boundary(seed, timed, monkeypatch):
    use_gpu_tactics(monkeypatch, random.Random(seed))
    model = layers()
    engine = build(model, {"n": tk.Range(2, 32, 128)}, precision="fp16")
    for rows, tuned in {2: 2, 6: 2, 7: 32, 55: 32, 56: 128, 128: 128}.items():
        assert checked_point(engine, model, {"x": random_array(rows, 64)}) == (tuned,)
        binding = Binder(engine.plan.programs).bind([(rows, 64)])
        assert binding.decided and binding.output_shapes == ((rows, 32),)
        assert len(list(follow(schedule(engine.plan.programs[0].steps), binding.sizes, None))) == 1


def test_the_engine_looks_and_weighs_the_same(timed):
    shapes = [{"n": tk.Range(1, 8, 64)}, {"n": tk.Range(65, 80, 100)}]
    parted, whole = (build(layers(), shapes, precision="fp16", effort=effort).inspect() for effort in (2, 1))
    assert tuned_points(parted["kernels"]) == [(1,), (8,), (64,), (80,)]
    assert tuned_points(whole["kernels"]) == [(8,), (80,)]
    for key in ("profiles", "inputs", "outputs", "weight_bytes"):
        assert parted[key] == whole[key]
    assert parted["arena_bytes"] <= 1.1 * whole["arena_bytes"]


@pytest.mark.parametrize(
    ("given", "points"),
    [
        (None, [1]),
        (tk.Range(1, 1, 16), [1, 16]),
        (tk.Range(0, 4, 15), [1, 4]),
        (tk.Range(3, 8, 31), [8]),
        (tk.Range(0, 0, 8), [0, 8]),
        (tk.Range(1, 2, 4096), [2, 64]),
    ],
)
def test_which_sizes_are_tuned_for(given, points, timed, monkeypatch):
    monkeypatch.setattr(size_intervals, "_MOST_TIMED_ELEMENTS", 100 * 96)
    engine = build(layers(), {"n": given} if given else None)
    assert tuned_points(engine.inspect()["kernels"]) == [(point,) for point in points]


def test_nothing_is_parted_without_timing():
    assert tuned_points(build(layers(), {"n": tk.Range(1, 8, 64)}).inspect()["kernels"]) == [(8,)]


def test_the_sizes_of_one_input_count_together(timed):
    model = layers("b,s,64")
    engine = build(model, {"b": tk.Range(1, 2, 8), "s": tk.Range(1, 8, 16)})
    for shape, tuned in {(3, 1): (1, 1), (1, 3): (1, 1), (2, 2): (2, 8), (8, 4): (2, 8), (3, 16): (8, 16)}.items():
        assert checked_point(engine, model, {"x": random_array(*shape, 64)}) == tuned


def test_inputs_that_disagree_keep_the_kernels_of_opt(timed):
    model = make_model("g (float[m,16] q, float[16,n] k) => (y) { y = MatMul(q, k) }")
    engine = build(model, {"m": tk.Range(1, 8, 64), "n": tk.Range(1, 8, 64)})
    for (m, n), tuned in {(2, 2): 1, (1, 64): 8, (64, 1): 8, (64, 18): 8, (19, 19): 64}.items():
        assert checked_point(engine, model, {"q": random_array(m, 16), "k": random_array(16, n)}) == (tuned, tuned)


def test_merged_kernels(timed):
    model = bottleneck(batch="n")
    engine = build(model, {"n": tk.Range(1, 1, 6)}, precision="fp16")
    assert [checked_point(engine, model, inputs(batch=batch)) for batch in (2, 3)] == [(1,), (6,)]
    assert [x["name"] for x in engine.inspect()["kernels"]].count("conv_chain") == 2


def test_sizes_from_data_and_requirements(timed):
    model = make_model(
        "g (float[n] x, float[m] z) => (y) { s = Add(x, z) p = Greater(s, zero) y = Compress(s, p) }",
        zero=np.float32(0),
    )
    engine = build(model, {"n": tk.Range(2, 16, 64), "m": tk.Range(2, 16, 64)})
    for count, tuned in {4: 2, 5: 16, 27: 16, 28: 64}.items():
        arrays = {"x": random_array(count), "z": random_array(count, seed=1)}
        assert set(checked_point(engine, model, arrays)) == {tuned}
        with pytest.raises(tk.InputError):
            engine.run(arrays | {"z": random_array(count - 1)})


def test_tighter_bounds_change_no_rank(timed):
    """Every fourth of up to 4 rows is always one row, which a Squeeze would drop."""
    model = make_model(
        "g (float[n,3] x) => (y) { s = Slice(x, zero, end, zero, four) q = Squeeze(s) y = Relu(q) }",
        zero=np.array([0]),
        end=np.array([2**62]),
        four=np.array([4]),
    )
    engine = build(model, {"n": tk.Range(1, 16, 20)})
    assert tuned_points(engine.inspect()["kernels"]) == [(1,), (16,)]
    for rows in (2, 9):
        x = random_array(rows, 3)
        np.testing.assert_array_equal(engine.run({"x": x})["y"], np.maximum(x[::4], 0))


def test_sizes_that_differ_only_in_opt_are_told_apart():
    assert [sizes.typical(sizes.symbol("n", 1, opt, 64) // 3) for opt in (6, 60)] == [2, 20]


@pytest.mark.gpu
def test_timed_intervals_on_the_gpu(tmp_path):
    model = layers()
    build(model, {"n": tk.Range(2, 32, 4096)}, "cuda", "fp16").save(tmp_path / "parted.engine")
    with tk.load(tmp_path / "parted.engine") as engine:
        for rows, tuned in {6: 2, 7: 32, 222: 32, 223: 4096, 4096: 4096, 2: 2}.items():
            assert checked_point(engine, model, {"x": random_array(rows, 64)}) == (tuned,)
