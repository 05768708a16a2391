"""What fuses and what must not, by kernel counts and by values."""

import random

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.compiler import pipeline
from tensorkiln.compiler.kernels import code, template
from tests.compiler.tools import check, conv_model, use_gpu_tactics
from tests.support import make_model, random_array

X = {"x": random_array(2, 16, 6, 6)}


def after_conv(body, outputs="y", **weights):
    """`body` works on `c`, a conv's result. The first two kernels are the input's copy and that conv."""
    weights = {"w": random_array(16, 16, 1, 1) / 4, "v": random_array(16, 16, 3, 3) / 12, **weights}
    return make_model(f"g (float[2,16,6,6] x) => ({outputs}) {{ c = Conv(x, w) {body} }}", **weights)


def test_activations_and_layout_changes_run_in_the_epilogue(device):
    model = after_conv("s = Sigmoid(c) m = Mul(c, s) d = DepthToSpace<blocksize=2>(m) y = Transpose<perm=[0,2,3,1]>(d)")
    assert check(model, X, device) == ["pointwise", "conv"]


def test_one_kernel_stores_several_outputs(device):
    assert check(after_conv("y = Relu(c) z = Neg(c)", "y, z, c"), X, device) == ["pointwise", "conv"]


def test_a_reader_of_other_positions_gets_a_kernel_of_its_own(device):
    model = after_conv("t = Transpose<perm=[0,1,3,2]>(c) y = Add(c, t)")
    assert check(model, X, device) == ["pointwise", "conv", "pointwise"]


def test_concat_costs_no_kernel(device):
    model = after_conv(
        "d = Conv<pads=[1,1,1,1]>(c, v) j = Concat<axis=1>(c, d) e = Conv(j, u) "
        "k = Concat<axis=1>(c, d, e) y = Conv(k, t)",
        u=random_array(8, 32, 1, 1) / 6,
        t=random_array(8, 40, 1, 1) / 6,
    )
    assert check(model, X, device) == ["pointwise", "conv", "conv", "conv", "conv"]


def test_an_upsampled_part_is_read_in_place(device):
    model = after_conv(
        "a = Conv(c, u) s = Conv<strides=[2,2]>(c, u) r = Resize(s, , twice) j = Concat<axis=1>(r, a) y = Conv(j, t)",
        u=random_array(32, 16, 1, 1) / 4,
        t=random_array(8, 64, 1, 1) / 8,
        twice=np.float32([1, 1, 2, 2]),
    )
    assert check(model, X, device) == ["pointwise", "conv", "conv", "conv", "conv"]


def test_a_shared_conv_keeps_its_own_weights(device):
    model = after_conv("y = Mul(c, s) z = Relu(c)", "y, z", s=random_array(16, 1, 1))
    assert check(model, X, device) == ["pointwise", "conv"]


def test_softmax_is_one_kernel(device):
    assert check(after_conv("y = Softmax<axis=1>(c)"), X, device) == ["pointwise", "conv", "reduction"]


def test_constants_fold(device):
    model = make_model("g (float[4] x) => (y) { a = Exp(k) b = ReduceSum(a) y = Mul(x, b) }", k=random_array(100))
    assert check(model, {"x": random_array(4)}, device) == ["pointwise"]


def test_a_quotient_before_floor_is_exact(device):
    model = make_model("g (float[2000] x) => (y) { q = Div(x, x) y = Floor(q) }")
    engine = tk.build(model, device=device, precision="fp16", effort=0)
    assert (engine.run(np.arange(1, 2001, dtype=np.float32))["y"] == 1).all()


def test_the_arena_reuses_memory():
    layers = " ".join(f"c{n + 1} = Conv<pads=[1,1,1,1]>(c{n or ''}, v)" for n in range(10))
    engine = tk.build(after_conv(layers, "c10"), device="emulator", precision="fp16")
    assert engine.inspect()["arena_bytes"] == 2 * X["x"].size * 2


def test_a_long_chain_is_cut_into_kernels(device):
    layers = " ".join(f"c{n + 1} = {'Sin' if n % 2 else 'Neg'}(c{n or ''})" for n in range(400))
    assert 3 <= len(check(after_conv(layers, "c400"), X, device)) <= 40


@pytest.mark.parametrize("seed", range(3))
def test_large_kernels_go_both_ways(seed, device, monkeypatch):
    monkeypatch.setattr(template, "_SWEPT_SHARE", 1 << 40)
    use_gpu_tactics(monkeypatch, random.Random(seed))
    tail = "r = Relu(c) p = MaxPool<kernel_shape=[2,2]>(r) s = Softmax<axis=1>(p) y = Conv(s, w)"
    model, inputs = (
        conv_model(("n", 32, 12, 11), 32, (3, 3), tail),
        [{"x": random_array(n, 32, 12, 11)} for n in (1, 5)],
    )
    directions, find = [], pipeline.with_directions

    def recorded(drafts):
        for draft, directed in zip(drafts.values(), (result := find(drafts)).values(), strict=True):
            directions.append(directed.arguments[draft.arguments.index(code.BACKWARDS)])
        return result

    monkeypatch.setattr(pipeline, "with_directions", recorded)
    check(model, inputs, device, "fp16", shapes={"n": tk.Range(1, 2, 5)})
    assert directions[:4] == [0, 1, 0, 1]
