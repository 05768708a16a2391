import dataclasses
import json

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.build.differences import compare
from tensorkiln.compiler.graph import ops
from tensorkiln.compiler.importer.registry import OPERATORS
from tests.support import make_model, random_array

CHAIN = """g (float[N,4] x) => (float[N,4] y, float[N,4] side) {
    [first] a = Tanh(x)
    [second] b = Sin(a)
    [third] c = Add(b, x)
    [last] y = Exp(c)
    [aside] side = Neg(a)
}"""


@pytest.fixture
def wrong_sine(monkeypatch):
    monkeypatch.setitem(OPERATORS, ("", "Sin"), lambda x: ops.apply("cos", x))


def test_a_right_engine_matches(device):
    result = tk.verify(make_model(CHAIN), random_array(40, 4), device=device)
    assert result and result.first_wrong is None
    assert [output.name for output in result.outputs] == ["y", "side"]
    assert result.tolerance == 1e-4


def test_the_first_wrong_node_is_named(device, wrong_sine):
    result = tk.verify(make_model(CHAIN), device=device, shapes={"N": 3})
    assert not result and [output.ok for output in result.outputs] == [False, True]
    assert "'second' (Sin)" in str(result)
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["first_wrong"]["node"] == "second"


def test_a_difference_is_followed_into_a_branch(wrong_sine):
    model = make_model("""g (float[4] x, bool flag) => (float[4] y) {
        [sine] a = Sin(x)
        y = If(flag) <then_branch = p () => (float[4] b) { b = Neg(a) },
                      else_branch = q () => (float[4] c) { c = Exp(a) }>
    }""")
    assert tk.verify(model, device="emulator").first_wrong.node == "sine"


def test_a_difference_that_dies_out_is_not_blamed(wrong_sine, monkeypatch):
    monkeypatch.setitem(OPERATORS, ("", "Neg"), lambda x: x)
    model = make_model("g (float[4] x) => (float[4] y) { a = Sin(x) b = Sub(a, a) c = Add(b, x) [sign] y = Neg(c) }")
    assert tk.verify(model, device="emulator").first_wrong.node == "sign"


def test_a_fault_that_needs_fusion_is_found(monkeypatch):
    """Stands in for a wrong fusion: the sine is wrong only if its input is no output."""

    def build(model, **options):
        stored = [output.name for output in tk.Network(model).outputs]
        with monkeypatch.context() as patch:
            if "a" not in stored:
                patch.setitem(OPERATORS, ("", "Sin"), lambda x: ops.apply("cos", x))
            return tk.build(model, **options)

    monkeypatch.setitem(tk.verify.__globals__, "build", build)
    assert tk.verify(make_model(CHAIN), device="emulator").first_wrong.node == "second"


def test_random_integers_suit_the_model(monkeypatch):
    model = make_model(
        """g (int64[B,40] tokens, int64[B,40] mask, int64 rate, float[B] x)
            => (float[B,40,2] y, int64[B,40] m, bool r, float[B] z) {
            narrow = Cast<to=6>(tokens)
            y = Gather(table, narrow)
            m = Identity(mask)
            r = Equal(rate, usual)
            z = Neg(x)
        }""",
        table=random_array(50, 2),
        usual=np.int64(16000),
    )
    feeds, run = [], tk.Engine.run
    monkeypatch.setattr(tk.Engine, "run", lambda engine, feed: feeds.append(feed) or run(engine, feed))
    assert tk.verify(model, {"x": random_array(3)}, device="emulator", shapes={"B": tk.Range(1, 1, 4)})
    (feed,) = feeds
    assert feed["tokens"].shape == (3, 40) and 40 < feed["tokens"].max() < 50
    assert set(feed["mask"].flat) == {0, 1} and feed["rate"] == 16000


def test_random_floats_that_give_nan_are_replaced():
    assert tk.verify(make_model("g (float[99] x) => (float[99] y) { y = Sqrt(x) }"), device="cpu", tolerance=0)


def test_the_tolerance_follows_the_precision():
    model = make_model("g (float[8,64] x) => (float[8,64] y) { [product] y = MatMul(x, w) }", w=random_array(64, 64))
    assert tk.verify(model, device="emulator", precision="fp16")
    assert tk.verify(model, device="emulator", precision="fp16", tolerance=1e-6).first_wrong.node == "product"


@pytest.mark.parametrize(
    ("actual", "expected", "problem"),
    [
        ([1, np.nan, np.inf], [1, np.nan, np.inf], ""),
        ([1.0, np.nan], [1.0, 2.0], "it is nan, not 2.0"),
        ([np.inf], [-np.inf], "it is inf, not -inf"),
        ([2**62 + 1], [2**62], "differs in 1 of 1"),
        ([1.0], [1.0, 1.0], "shape"),
        ([1e300, 1.0], [-1e300, 1.0], "differs"),
        ([1.05] + [1.0] * 10**6, [1.0] * (10**6 + 1), "a few elements"),
        ([1e-12, 0.0], [0.0, 0.0], ""),
        ([], [], ""),
    ],
)
def test_comparison(actual, expected, problem):
    difference = compare("y", np.array(actual), np.array(expected), 1e-4)
    assert problem in difference.problem and difference.ok == (not problem), dataclasses.asdict(difference)


@pytest.mark.parametrize(
    ("arguments", "message"), [({"inputs": {"z": 1}}, "some of the inputs"), ({"tolerance": -1}, "tolerance")]
)
def test_bad_arguments(arguments, message):
    with pytest.raises(tk.InputError, match=message):
        tk.verify(make_model(CHAIN), device="cpu", **arguments)
