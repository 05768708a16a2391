"""Sizes that a model computes through floats and comparisons, or takes from its data."""

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.compiler.importer import import_model
from tensorkiln.plan import sizes
from tensorkiln.plan.program import TensorSpec
from tests.importer.support import assert_matches, check_at, model_of
from tests.support import random_array, reference

LENGTH = "s = Shape(x) f = Cast<to=1>(s)"
FILLED = "n = Cast<to=7>(g) y = ConstantOfShape(n)"
FORMULAS = {
    "floor of a product": (f"{LENGTH} m = Mul(f, c) g = Floor(m) {FILLED}", 0.75),
    "a factor that no float holds": (f"{LENGTH} g = Mul(f, c) {FILLED}", 0.7),
    "up to a multiple": (f"{LENGTH} d = Div(f, c) u = Ceil(d) g = Mul(u, c) {FILLED}", 7.0),
    "a quotient of sizes": (f"{LENGTH} a = Mul(f, f) b = Div(f, c) g = Div(a, b) {FILLED}", 4.0),
    "a comparison": (f"s = Shape(x) e = Less(s, c) g = Where(e, c, s) {FILLED}", 20),
    "a remainder of a negative size": (f"s = Shape(x) d = Sub(c, s) g = Mod(d, c) {FILLED}", 7),
}


def imported(model, longest):
    return import_model(tk.Network(model).model, (TensorSpec("x", "float32", (sizes.symbol("L", 1, 8, longest),)),))


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_needs_no_wait_for_the_device(name):
    body, constant = FORMULAS[name]
    model = model_of(body, "float[L] x", c=constant)
    graph = imported(model, 60)
    assert not any(type(effect.op).__name__ == "ReadSize" for effect in graph.effects)
    for length in range(1, 61):
        expected = reference(model, {"x": random_array(length)})["y"]
        assert sizes.evaluate(graph.outputs[0].shape[0], {"L": length}) == expected.size


@pytest.mark.parametrize(
    ("body", "constant"),
    [(f"{LENGTH} r = Div(c, f) g = Mul(r, f) {FILLED}", 1.0), (f"{LENGTH} g = Sqrt(f) {FILLED}", 0)],
)
def test_where_rounding_breaks_the_formula_the_floats_decide(body, constant, device):
    check_at(model_of(body, "float[L] x", c=constant), device, *({"L": length} for length in (1, 40, 41, 49, 60)))


@pytest.mark.parametrize(
    ("body", "values"),
    [
        ("y = Slice(x, p, q)", [([1, -5], [3, 2**63 - 1]), ([3, 0], [1, -1]), ([-99, 2], [99, 3])]),
        ("y = Reshape(x, p)", [([3, 8], [0, 0]), ([0, -1], [0, 0]), ([-1, 2], [0, 0])]),
        ("a, y = Split(x, p)", [([1, 3], [0, 0]), ([4, 0], [0, 0])]),
    ],
)
def test_sizes_from_data_within_bounds(body, values, device):
    model = model_of(body, "float[4,6] x, int64[2] p, int64[2] q")
    engine = tk.build(model, device=device, effort=0)
    for p, q in values:
        assert_matches(engine, model, {"x": random_array(4, 6), "p": np.array(p), "q": np.array(q)})


@pytest.mark.parametrize("body", ["y = Expand(x, p)", "y = Pad(x, p)", "y = ReduceSum(x, p)"])
def test_sizes_from_data_without_bounds_are_refused(body):
    with pytest.raises(tk.ModelError, match=r"node '\w+_0'.*the model's data decides"):
        tk.build(model_of(body, "float[4] x, int64[2] p"), device="emulator")
