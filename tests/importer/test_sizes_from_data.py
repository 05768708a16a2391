"""Sizes that data decides and the graph bounds, and loops that collect values of such sizes."""

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.compiler.graph import dtypes, ops
from tensorkiln.compiler.graph.tensor import scope
from tensorkiln.compiler.importer.intervals import interval_of
from tests.importer.support import assert_matches, model_of
from tests.support import random_array

INPUTS = "float[3,4] x, int64[2] p"
CLIPPED = "n = Clip(p, low, high) "
ENDS = "a = Gather(n, zero) b = Gather(n, one) "
COUNTED = "m = Greater(p, zero) c = Cast<to=7>(m) n = ReduceSum(c) "
SCALED = "f = Cast<to=1>(p) s = Sigmoid(f) t = Add(s, half) "
# Each has the least value that its Clip lets through.
BODIES = {
    "Expand": (CLIPPED + "s = Concat<axis=0>(n, ones) y = Expand(x, s)", 0),
    "ConstantOfShape": (CLIPPED + "z = ConstantOfShape(n) t = ReduceSum(x) y = Add(z, t)", 0),
    "Tile": (CLIPPED + "y = Tile(x, n)", 0),
    "Pad": (CLIPPED + "s = Concat<axis=0>(n, n) y = Pad(x, s)", -1),
    "Pad by edges": (CLIPPED + 's = Concat<axis=0>(n, n) y = Pad<mode="edge">(x, s)', 0),
    "Range": (CLIPPED + ENDS + "y = Range(a, b, one)", -3),
    "Range by a step from data": (CLIPPED + ENDS + "s = Neg(b) y = Range(a, zero, s)", 1),
    "Resize to sizes": (CLIPPED + 'y = Resize<mode="linear">(x, "", "", n)', 1),
    "Resize by scales": (SCALED + 'y = Resize<mode="cubic">(x, "", t)', 0),
    "OneHot": (CLIPPED + ENDS + "y = OneHot(pair, a, pair)", 2),
    "only an upper bound": ("a = Abs(p) n = Min(a, high) y = Tile(x, n)", 0),
    "a count": (COUNTED + "s = Concat<axis=0>(n, ones) y = Expand(x, s)", 0),
    "a place": ("n = ArgMax(p) s = Concat<axis=0>(n, ones) y = Expand(x, s)", 0),
}


def model_with(body, inputs=INPUTS, **more):
    known = {"zero": 0, "one": 1, "high": 6, "half": 0.5, "ones": [1, 1], "pair": [0, 1], **more}
    return model_of(body, inputs, **{name: value for name, value in known.items() if name in body})


@pytest.mark.parametrize("name", BODIES)
def test_a_size_that_the_graph_bounds(name, device):
    body, low = BODIES[name]
    model = model_with(body, low=low)
    engine = tk.build(model, device=device, effort=0)
    for p in ([2, 5], [99, 1], [-7, 3], [0, 0], [6, 99]):
        assert_matches(engine, model, {"x": random_array(3, 4), "p": np.array(p)})


def test_a_range_between_integers_that_doubles_would_round(device):
    model = model_with(CLIPPED + ENDS + "end = Add(a, late) y = Range(late, end, one)", low=0, late=2**55, high=64)
    engine = tk.build(model, device=device, effort=0)
    for length in (3, 9):
        assert engine.run({"x": random_array(3, 4), "p": np.array([length, 0])})["y"].tolist() == [
            2**55 + step for step in range(length)
        ]


def test_a_negative_size_is_an_error(device):
    engine = tk.build(model_with("n = Min(p, high) y = Tile(x, n)"), device=device, effort=0)
    with pytest.raises(tk.InputError, match="-2"):
        engine.run({"x": random_array(3, 4), "p": np.array([1, -2])})


def test_a_size_that_may_overflow_has_no_bound():
    with pytest.raises(tk.ModelError, match=r"Tile.*Clip"):
        tk.build(model_with("a = Min(p, high) n = Mul(a, high) y = Tile(x, n)"), device="emulator")


@pytest.mark.parametrize("dtype", [dtypes.INT32, dtypes.FLOAT32])
def test_intervals_hold_every_value_of_random_expressions(dtype):
    rng = np.random.default_rng(0)

    def expression(x, seed):
        steps, values = np.random.default_rng(seed), [ops.apply("min", ops.apply("max", x, -9), 20)]
        for _ in range(5):
            a, b = (values[place] for place in steps.integers(len(values), size=2))
            divisor = ops.apply("abs", b) + 1
            options = [a + b, a - b, a * b, a / divisor, ops.apply("rem", a, divisor), ops.apply("where", a < b, a, 3)]
            options += [ops.reduce("add", a, [0]), ops.pad(a, [1], [-1], 50), ops.cast(ops.cast(a, "int8"), dtype)]
            values.append(options[steps.integers(len(options))])
        return values[-1]

    with scope(effects=[]):
        for seed in range(60):
            low, high = interval_of(expression(ops.placeholder([4], dtype), seed))
            assert np.isfinite(low).all() and np.isfinite(high).all()
            for _ in range(3):
                value = expression(ops.constant(rng.uniform(-30, 30, 4).astype(dtype)), seed).value
                assert (low <= value).all() and (value <= high).all(), seed


def collecting(new, stacked=False, axis=0, **constants):
    """A loop over the rows of `k`, each of whose turns gives a part of `x`."""
    ports = "(int64 i, bool c) => (bool on, part)" if stacked else "(int64 i, bool c, old) => (bool on, all)"
    joined = "" if stacked else f"all = Concat<axis={axis}>(old, part)"
    body = f"""s = Shape(k) trips = Gather(s, zero)
        y = Loop(trips, ""{"" if stacked else ", first"}) <body = b {ports} {{
            on = Identity(c) ends = Gather(k, i) {new} {joined}
        }}>"""
    return model_with(body, "float[3,4] x, int64[N,2] k", origin=[0, 0], **constants)


def check_turns(model, device, *all_ends):
    engine = tk.build(model, device=device, shapes={"N": tk.Range(0, 2, 30)}, effort=0)
    for ends in all_ends:
        assert_matches(engine, model, {"x": random_array(3, 4), "k": np.array(ends, np.int64).reshape(-1, 2)})
    return engine


SLICED = "part = Slice(x, origin, ends)"


@pytest.mark.parametrize(
    ("axis", "first", "all_ends"),
    [
        (0, random_array(2, 3), [[[1, 3], [0, 3], [3, 3]], [], [[2, 3]] * 30]),
        (-1, random_array(2, 0), [[[2, 1], [2, 4]], []]),
    ],
)
def test_a_loop_appends_parts_of_any_length(axis, first, all_ends, device):
    check_turns(collecting(SLICED, axis=axis, first=first), device, *all_ends)


def test_a_loop_appends_to_an_empty_vector_as_torchscript_does(device):
    model = collecting(SLICED, first=random_array(0))
    engine, x = tk.build(model, device=device, shapes={"N": tk.Range(0, 2, 5)}, effort=0), random_array(3, 4)
    y = engine.run({"x": x, "k": np.array([[1, 2], [3, 2]])})["y"]
    np.testing.assert_array_equal(y, np.concatenate([x[:1, :2], x[:, :2]]))


def test_a_loop_stacks_parts_whose_sizes_data_decides(device):
    engine = check_turns(collecting(SLICED, stacked=True), device, [[2, 3]] * 4, [[3, 1]])
    with pytest.raises(tk.InputError, match="differs between turns"):
        engine.run({"x": random_array(3, 4), "k": np.array([[2, 3], [2, 2]])})


def test_a_value_that_the_body_also_reads_is_not_taken_for_a_list():
    model = collecting("part = Neg(old)", first=random_array(1, 4))
    with pytest.raises(tk.ModelError, match="a value that a loop carries"):
        tk.build(model, device="emulator", shapes={"N": tk.Range(0, 2, 5)})
