"""A first convolution and its max-pool in one kernel, with each tactic forced."""

import random
from dataclasses import replace

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import tensorkiln as tk
from tensorkiln.compiler.kernels.pooled_conv import PooledConv
from tensorkiln.plan.targets import arch_target
from tests.compiler.test_eight_bits import FLOAT8, kernels_of, qdq, quantized_model, weights
from tests.compiler.test_teams import _needs_hopper  # noqa: F401
from tests.compiler.tools import check, conv_model, generated_ptx, use_merges
from tests.support import make_model, random_array, reference, relative_error

PADDED = "MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>"
ROUNDED_UP = "MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>"


@pytest.fixture(autouse=True)
def _merges(monkeypatch):
    use_merges(monkeypatch)
    use_strip(monkeypatch, 0)


def use_strip(monkeypatch, number):
    """With two multiprocessors, strips are tall."""

    def tactics(self):
        target = replace(arch_target("sm_90"), multiprocessors=2)
        strips = replace(self, options=replace(self.options, target=target)).strips()
        return strips[number % len(strips) :][:1] if strips else []

    monkeypatch.setattr(PooledConv, "tactics", tactics)


def stem(shape, tail, filters=64, taps=7):
    return conv_model(shape, filters, (taps, taps), tail, strides=(2, 2), pads=(taps // 2,) * 4)


@pytest.mark.parametrize("pool", [PADDED, ROUNDED_UP])
@pytest.mark.parametrize("number", range(4))
def test_each_tactic(pool, number, device, monkeypatch):
    use_strip(monkeypatch, number)
    shape = (3, 3, 24, 88)  # the runs of one tile are from several images
    assert check(stem(shape, f"y = {pool}(c)"), {"x": random_array(*shape)}, device, "fp16")[1:] == ["conv_pool"]


@pytest.mark.parametrize("seed", range(6))
def test_random_stems(seed, device, monkeypatch):
    rng = random.Random(seed)
    use_strip(monkeypatch, rng.randrange(4))
    shape = (rng.randint(1, 3), 3, 4 * rng.randint(2, 7), 8 * rng.randint(1, 20))
    tail = f"r = {rng.choice(['Relu', 'Sin'])}(c) p = {rng.choice([PADDED, ROUNDED_UP])}(r) y = Neg(p)"
    model = stem(shape, tail, rng.choice([32, 64, 96, 128]), rng.choice([3, 5, 7]))
    assert "conv_pool" in check(model, {"x": random_array(*shape)}, device, rng.choice(["fp16", "bf16"]))


def test_epilogues_that_load_at_an_open_batch(device):
    model = make_model(
        f"""g (float[n,3,16,72] x, float[n,64,8,36] a, float[n,64,4,18] b) => (y, p) {{
            c = Conv<strides=[2,2], pads=[3,3,3,3]>(x, w) s = Add(c, a) p = {PADDED}(s) y = Mul(p, b) }}""",
        w=random_array(64, 3, 7, 7) / 12,
    )
    shapes = {"x": (3, 16, 72), "a": (64, 8, 36), "b": (64, 4, 18)}
    cases = [{name: random_array(n, *shape) for name, shape in shapes.items()} for n in (1, 7, 4)]
    assert "conv_pool" in check(model, cases, device, "fp16", shapes={"n": tk.Range(1, 4, 7)})


@pytest.mark.parametrize("number", range(4))
def test_eight_bits(number, device, monkeypatch):
    use_strip(monkeypatch, number)
    body = f"c = Conv<strides=[2,2], pads=[3,3,3,3]>(x_d, w) {qdq('c')} p = {PADDED}(c_d) {qdq('p')} y = Neg(p_d)"
    shape = (3, 3, 16, 176)
    model, inputs = quantized_model(shape, body, [weights("w", 64, 3, 7, 7)], np.int8(-9)), {"x": random_array(*shape)}
    engine = tk.build(model, device=device, effort=0)
    assert relative_error(engine.run(inputs)["y"], reference(model, inputs)["y"]) <= 1e-3
    assert "conv_pool" in [kernel["name"] for kernel in engine.inspect()["kernels"]]


@pytest.mark.parametrize("pool", [PADDED, ROUNDED_UP])
def test_fp8(pool, device):
    body = f"c = Conv<strides=[2,2], pads=[3,3,3,3]>(x_d, w) {qdq('c')} p = {pool}(c_d) {qdq('p')} y = Neg(p_d)"
    shape, layers = (2, 3, 16, 176), [weights("w", 64, 3, 7, 7, dtype=FLOAT8)]
    model, inputs = quantized_model(shape, body, layers, np.zeros((), FLOAT8)), {"x": random_array(*shape)}
    engine = tk.build(model, device=device, effort=0)
    # Tensor cores sum FP8 with fewer bits, so a few results round to a neighbour.
    assert relative_error(engine.run(inputs)["y"], ReferenceEvaluator(model).run(None, inputs)[0]) <= 2e-2
    assert ("conv_pool", "fp8") in kernels_of(engine)


@pytest.mark.parametrize(
    ("shape", "tail"),
    [
        ((2, 3, 16, 32), "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,0,1,1]>(c)"),
        ((2, 3, 16, 32), "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[2,2,2,2], dilations=[2,2]>(c)"),
        ((2, 3, 16, 32), "y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(c)"),
        ((2, 3, 32, 32), f"t = Transpose<perm=[0,1,3,2]>(c) y = {PADDED}(t)"),
        ((2, 3, 18, 36), f"y = {PADDED}(c)"),
        ((2, 3, 16, 32), f"p = {PADDED}(c) q = Softmax<axis=1>(p) m = GlobalAveragePool(c) y = Add(q, m)"),
    ],
)
def test_other_pools_stay_apart(shape, tail, device):
    assert "conv_pool" not in check(stem(shape, tail), {"x": random_array(*shape)}, device, "fp16")


def test_only_operands_go_through_shared_memory(monkeypatch):
    model = stem((8, 3, 32, 224), f"r = Relu(c) p = {PADDED}(r) y = Softmax<axis=1>(p)")
    ptx = dict(generated_ptx(monkeypatch, model, "sm_90", "fp16"))["conv_pool"]
    assert "cp.async.cg" in ptx and "st.global.v4" in ptx and ptx.count("wgmma.wait_group") == 1
    assert not any(name in ptx for name in ("st.shared", "ld.shared", "stmatrix"))
