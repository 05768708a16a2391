import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.plan import program
from tests.sequences.checks import build, check
from tests.support import make_model, random_array


def steps_of(engine, kind):
    return [step for step in program.walk(engine.plan.programs[0].steps) if isinstance(step, kind)]


def test_if_on_data_with_results_of_two_sizes(device):
    model = make_model("""g (float[N,3] x, bool flag) => (float[M,3] y) {
        shifted = Exp(x)
        chosen = If(flag) <
            then_branch = a () => (float[?,3] twice) { twice = Concat<axis=0>(x, shifted) },
            else_branch = b () => (float[?,3] once) { once = Neg(shifted) }>
        y = Tanh(chosen)
    }""")
    check(model, device, *({"x": random_array(n, 3), "flag": np.array(n > 2)} for n in (2, 5, 1)), N=(1, 2, 8))


@pytest.mark.parametrize(("rows", "branches"), [(1, 0), ((2, 3, 8), 0), ((1, 2, 8), 1)])
def test_if_on_a_size_never_waits_for_the_device(device, rows, branches):
    model = make_model(
        """g (float[N] x) => (float[N] y) {
            size = Size(x)
            single = Equal(size, one)
            several = Not(single)
            y = If(several) <then_branch = a () => (float[N] p) { p = Exp(x) },
                             else_branch = b () => (float[N] q) { q = Neg(x) }>
        }""",
        one=np.int64(1),
    )
    engine = check(model, device, *({"x": random_array(n)} for n in np.atleast_1d(rows)), N=rows)
    assert (len(steps_of(engine, program.If)), steps_of(engine, program.ReadSize)) == (branches, [])


def test_a_branch_for_other_shapes_fails_only_the_runs_that_take_it(device):
    model = make_model(
        """g (float[N] x, bool flag) => (float[?] y) {
            y = If(flag) <then_branch = a () => (float[?] p) { [misfit] p = Add(x, w) },
                          else_branch = b () => (float[?] q) { q = Neg(x) }>
        }""",
        w=random_array(5),
    )
    engine = check(model, device, {"x": random_array(3), "flag": np.array(False)}, N=3)
    with pytest.raises(tk.InputError, match="misfit"):
        engine.run({"x": random_array(3), "flag": np.array(True)})


def doubling(inputs="", **weights):
    """Doubles and stacks `x` until its sum passes 100."""
    return make_model(
        f"""g (float[N] x{inputs}) => (float[N] last, float[T,N] all) {{
            last, all = Loop(trips, start, x) <body = b (int64 i, bool c, float[N] v)
                => (bool on, float[N] w, float[N] s) {{
                w = Add(v, v)
                number = Cast<to=1>(i)
                s = Add(w, number)
                total = ReduceSum<keepdims=0>(w)
                on = Less(total, limit)
            }}>
        }}""",
        limit=np.float32(100),
        **weights,
    )


def test_loop_that_data_ends(device):
    cases = [(50, True), (2, True), (0, True), (5, False), (2**63 - 1, True), (-3, True)]
    feeds = [{"x": np.float32([1, 2]), "trips": np.array(trips), "start": np.array(start)} for trips, start in cases]
    engine = build(doubling(", int64 trips, bool start"), device, N=(1, 2, 4))
    for feed, turns in zip(feeds, [6, 2, 0, 0, 6, 0], strict=True):
        outputs = engine.run(feed)
        np.testing.assert_array_equal(outputs["last"], feed["x"] * 2**turns)
        counted = np.arange(turns)[:, None]
        np.testing.assert_array_equal(outputs["all"], feed["x"] * 2 ** (counted + 1) + counted)


def test_a_stack_past_its_bound_is_an_error(device, monkeypatch):
    monkeypatch.setattr("tensorkiln.compiler.importer.operators.loops.STACKED_TURNS", 6)
    engine = build(doubling(trips=np.int64(2**63 - 1), start=np.array(True)), device, N=1)
    assert engine.run(np.float32([2]))["all"].shape == (6, 1)
    with pytest.raises(tk.InputError, match="at most 6"):
        engine.run(np.float32([1]))


@pytest.mark.parametrize(("trips", "loops"), [(3, 0), (20, 1)])
def test_short_loops_are_unrolled_and_swaps_are_safe(device, trips, loops):
    model = make_model(
        """g (float[2] x, float[2] y, float[20,2] table) => (float[2] p, float[2] q) {
            p, q = Loop(trips, "", x, y) <body = b (int64 i, bool c, float[2] u, float[2] v)
                => (bool on, float[2] next_u, float[2] next_v) {
                on = Identity(c)
                row = Gather(table, i)
                next_u = Add(v, row)
                next_v = Identity(u)
            }>
        }""",
        trips=np.int64(trips),
    )
    engine = check(model, device, {"x": random_array(2), "y": random_array(2, seed=1), "table": random_array(20, 2)})
    assert len(steps_of(engine, program.Loop)) == loops


def test_a_growing_value_is_unrolled(device):
    model = make_model(
        """g (float[1] x) => (float[?] y) {
            y = Loop(trips, "", x) <body = b (int64 i, bool c, float[?] v) => (bool on, float[?] w) {
                on = Identity(c)
                w = Concat<axis=0>(v, x)
            }>
        }""",
        trips=np.int64(20),
    )
    check(model, device, {"x": random_array(1)})


@pytest.mark.parametrize("length", [4, (1, 4, 30)])
def test_scan(device, length):
    model = make_model("""g (float[3] h, float[3,T] a, float[T,3] b) => (float[3] last, float[3,T] y, float[T,3] z) {
        last, y, z = Scan(h, a, b) <num_scan_inputs=2, scan_input_axes=[-1, 0], scan_input_directions=[0, 1],
            scan_output_axes=[1, 0], scan_output_directions=[1, 0],
            body = step (float[3] s, float[3] p, float[3] q) => (float[3] t, float[3] u, float[3] v) {
                u = Mul(s, p)
                t = Add(u, q)
                v = Neg(t)
            }>
    }""")
    feed = {"h": random_array(3), "a": random_array(3, 4), "b": random_array(4, 3)}
    check(model, device, feed, T=length)
