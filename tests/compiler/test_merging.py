"""Kernels that stand for several, and the choice between them and their parts."""

import random

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.compiler import merging
from tensorkiln.compiler.kernels.chain import Chain, Chunks
from tensorkiln.compiler.kernels.matmul import Product
from tensorkiln.compiler.kernels.matmul_tactics import Tiling
from tensorkiln.compiler.kernels.pointwise import Pointwise, Tile
from tensorkiln.plan.program import Pointer
from tensorkiln.runtime.devices import gpu_target
from tests.compiler.test_eight_bits import qdq, quantized_model, weights
from tests.compiler.tools import check, conv_model, force, generated_ptx, use_gpu_tactics, use_merges
from tests.support import make_model, random_array


@pytest.fixture
def times(monkeypatch):
    return use_merges(monkeypatch)


def filters(count, channels, taps=1):
    return random_array(count, channels, taps, taps) / np.float32(np.sqrt(channels) * taps)


def bottleneck(narrow=32, wide=96, batch="2", shortcut="s = Add(c, r)", outputs="y", before="", after=""):
    return make_model(
        f"""g (float[{batch},{narrow},5,7] x, float[{batch},{wide},5,7] r) => ({outputs}) {{
            {before} a = Conv<pads=[1,1,1,1]>(x, w3, bias) b = Relu(a) c = Conv(b, up) {shortcut} t = Relu(s)
            d = Conv(t, down, bias) y = Sigmoid(d) {after} }}""",
        w3=filters(narrow, narrow, 3),
        up=filters(wide, narrow),
        side=filters(wide, wide),
        down=filters(narrow, wide),
        bias=random_array(narrow),
    )


def inputs(narrow=32, wide=96, batch=2):
    return {"x": random_array(batch, narrow, 5, 7), "r": random_array(batch, wide, 5, 7)}


def products(kernels):
    return [name for name in kernels if name.startswith("conv")]


@pytest.mark.parametrize(("narrow", "wide"), [(32, 96), (24, 200), (64, 64)])
def test_three_products_in_one_kernel(narrow, wide, times, device):
    model = bottleneck(narrow, wide, "n", outputs="y, t")
    cases = [inputs(narrow, wide, batch) for batch in (1, 5)]
    assert products(check(model, cases, device, "fp16", shapes={"n": tk.Range(1, 2, 5)})) == ["conv_chain"]


@pytest.mark.parametrize(("narrow", "wide", "chunk"), [(32, 96, 32), (24, 200, 64), (64, 64, 64)])
def test_chains_through_tensor_maps(narrow, wide, chunk, times, device, monkeypatch):
    if device == "cuda" and gpu_target(0).arch < 90:
        pytest.skip("needs sm_90 or later")
    force(monkeypatch, Chain, Chunks(128, chunk, 8, 3, mapped=True))
    # The softmaxes keep the residual and the middle's result in the arena.
    model = bottleneck(narrow, wide, "n", "s = Add(c, q)", "y, z", "q = Softmax<axis=1>(r)", "z = Softmax<axis=1>(t)")
    cases = [inputs(narrow, wide, batch) for batch in (1, 5)]
    assert products(check(model, cases, device, "fp16", shapes={"n": tk.Range(1, 2, 5)})) == ["conv_chain"]


def test_a_chain_takes_in_a_shortcut_conv(times, device):
    model = bottleneck(shortcut="p = Conv(r, side) s = Add(p, c)")
    assert "conv_chain" in check(model, inputs(), device, "fp16")


def test_the_times_decide(times, device):
    times[3] = 2.5
    assert sorted(products(check(bottleneck(), inputs(), device, "fp16"))) == ["conv", "conv_chain"]
    times[2] = times[3] = 3.5
    assert products(check(bottleneck(), inputs(), device, "fp16")) == ["conv"] * 3


def test_no_chain_reads_back_what_it_makes(times, device):
    model = make_model(
        "g (float[2,32,5,7] x) => (y) { a = Conv(x, w) t = Transpose<perm=[1,0,2,3]>(a) m = ReduceMax<keepdims=0>(t) "
        "b = Conv(a, v) c = Conv(b, w) d = Add(c, b) y = Mul(d, m) }",
        w=filters(32, 32),
        v=filters(32, 32)[::-1].copy(),
    )
    assert products(check(model, {"x": random_array(2, 32, 5, 7)}, device, "fp16")) == ["conv"] * 3


@pytest.mark.parametrize("middle", ["m = Mul(c, gate)", "e = Conv<group=40, pads=[1,1,1,1]>(c, depthwise) m = Relu(e)"])
def test_an_operand_computed_while_it_is_loaded(middle, times, device, monkeypatch):
    use_gpu_tactics(monkeypatch, random.Random(middle))
    model = make_model(
        f"""g (float[3,16,5,7] x) => (y) {{
            c = Conv<pads=[1,1,1,1]>(x, w) p = GlobalAveragePool(c) gate = Sigmoid(p) {middle} y = Conv(m, v) }}""",
        w=filters(40, 16, 3),
        v=filters(24, 40),
        depthwise=filters(40, 1, 3),
    )
    kernels = check(model, {"x": random_array(3, 16, 5, 7)}, device, "fp16")
    assert kernels[-1] == "conv" and kernels[-2] not in ("pointwise", "window")


def test_an_8_bit_shortcut_stays_in_registers(times, device, monkeypatch):
    force(monkeypatch, Product, Tiling(32, 32, 32, 4, 2))
    body = f"a = Conv<pads=[1,1,1,1]>(x_d, w) {qdq('a')} b = Conv(a_d, ww) s = Conv(x_d, www) y = Add(b, s)"
    layers = [weights("w", 32, 32, 3, 3), weights("ww", 72, 32, 1, 1), weights("www", 72, 32, 1, 1)]
    monkeypatch.setattr(merging, "_chains", lambda *_: [])
    model = quantized_model((2, 32, 5, 7), body, layers, np.int8(-9))
    assert products(check(model, {"x": random_array(2, 32, 5, 7)}, device, "fp16")) == ["conv", "conv"]


def test_chains_load_asynchronously(times, monkeypatch):
    kernels = dict(generated_ptx(monkeypatch, bottleneck(64, 256, "64"), "sm_90", "fp16"))
    assert "wgmma" in kernels["conv_chain"] and "cp.async.cg" in kernels["conv_chain"]


@pytest.mark.parametrize(("patch", "strides"), [((2, 4), (1, 1)), ((1, 2), (2, 2))])
def test_neighbouring_windows_share_a_lane(patch, strides, device, monkeypatch):
    force(monkeypatch, Pointwise, Tile(512, 4, patch=patch))
    model = conv_model((2, 6, 8, 16), 6, (3, 3), group=6, pads=(1, 1, 1, 1), strides=strides)
    assert check(model, {"x": random_array(2, 6, 8, 16)}, device) == ["window"]


def test_each_product_fetches_the_next_ones_weights():
    matrices = {name: np.full((2048, 2048), number, np.float32) for number, name in enumerate("abc", 1)}
    model = make_model(
        "g (float16[1,2048] i) => (y) { x = Cast<to=1>(i) p = MatMul(x, a) q = MatMul(p, b) y = MatMul(q, c) }",
        **matrices,
    )
    launches = tk.build(model, arch="sm_90", precision="fp16").plan.programs[0].steps[-3:]
    own, ahead = zip(
        *(
            [x.buffer for x in step.arguments if isinstance(x, Pointer) and x.buffer.space == "weight"]
            for step in launches
        ),
        strict=True,
    )
    assert ahead == own[1:] + own[:1]
    assert [step.arguments[-2] for step in launches] == [2048 * 2048 * 2] * 3
