"""Convolutions and matrix products, in every shape and tactic."""

import random

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.compiler.kernels.matmul import Product
from tensorkiln.compiler.kernels.matmul_tactics import Tiling
from tests.compiler.tools import check, conv_model, force, use_gpu_tactics
from tests.support import make_model, random_array

CONVS = {
    "3x3": ((2, 32, 9, 7), 24, (3, 3), {"pads": (1, 1, 1, 1)}),
    "1x1 strided": ((2, 32, 9, 7), 40, (1, 1), {"strides": (2, 2)}),
    "stem": ((2, 3, 21, 18), 16, (7, 7), {"strides": (2, 2), "pads": (3, 3, 3, 3)}),
    "patches": ((1, 3, 16, 12), 16, (4, 4), {"strides": (4, 4)}),
    "grey": ((3, 1, 9, 9), 5, (5, 5), {"pads": (2, 2, 2, 2)}),
    "odd channels": ((1, 13, 8, 8), 7, (3, 2), {"pads": (0, 1, 2, 0), "strides": (1, 2)}),
    "dilated": ((1, 16, 12, 12), 16, (3, 3), {"dilations": (2, 3), "pads": (2, 3, 2, 3)}),
    "many taps": ((1, 8, 9, 9), 8, (7, 7), {"pads": (3, 3, 3, 3)}),
    "grouped": ((2, 64, 6, 6), 96, (3, 3), {"group": 2, "pads": (1, 1, 1, 1)}),
    "narrow groups": ((1, 48, 6, 6), 24, (3, 3), {"group": 12, "pads": (1, 1, 1, 1)}),
    "depthwise": ((2, 24, 9, 9), 24, (5, 5), {"group": 24, "pads": (2, 2, 2, 2), "strides": (2, 2)}),
    "depthwise, doubled": ((1, 8, 7, 7), 16, (3, 3), {"group": 8, "dilations": (2, 2)}),
    "depthwise, wide": ((1, 8, 12, 12), 8, (11, 11), {"group": 8, "pads": (5, 5, 5, 5)}),
    "1-D": ((2, 16, 30), 16, (5,), {"pads": (4, 0), "strides": (3,)}),
    "3-D": ((1, 8, 4, 5, 6), 8, (3, 3, 3), {"pads": (1, 1, 1, 1, 1, 1)}),
}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", CONVS)
def test_convs(name, precision, device, monkeypatch):
    shape, filters, taps, attributes = CONVS[name]
    if precision == "fp16":
        use_gpu_tactics(monkeypatch, random.Random(name))
    check(conv_model(shape, filters, taps, **attributes), {"x": random_array(*shape)}, device, precision)


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_other_precisions(precision, device):
    shape, filters, taps, attributes = CONVS["3x3"]
    check(conv_model(shape, filters, taps, **attributes), {"x": random_array(*shape)}, device, precision)


@pytest.mark.parametrize(
    "tiling",
    [
        Tiling(64, 32, 32, 4, 3),
        Tiling(16, 16, 512, 4, 2, lasting=1),
        Tiling(16, 16, 64, 4, 3, early_loads=True),
        Tiling(64, 16, 32, 4, 3, splits=3),
        Tiling(32, 32, 16, 4, 3, splits=2, early_loads=True),
    ],
    ids=str,
)
def test_tilings_at_open_sizes(tiling, device, monkeypatch):
    force(monkeypatch, Product, tiling)
    model = conv_model(("n", 32, "h", "w"), 32, (3, 3), "s = Add(c, x) y = Relu(s)", pads=(1, 1, 1, 1))
    shapes = {"x": tk.Range((1, 32, 1, 1), (2, 32, 5, 5), (3, 32, 9, 9))}
    inputs = [{"x": random_array(n, 32, h, w)} for n, h, w in [(1, 1, 1), (2, 7, 3), (1, 4, 9)]]
    check(model, inputs, device, "fp16", shapes=shapes)


@pytest.mark.parametrize("tiling", [Tiling(32, 32, 32, 4, 3), Tiling(64, 16, 32, 4, 3, splits=3)], ids=str)
def test_a_shortcut_conv_joins_the_last_conv_of_its_block(tiling, device, monkeypatch):
    force(monkeypatch, Product, tiling)
    model = make_model(
        """g (float[2,32,4,4] x, float[2,64,7,7] s) => (y) {
            a = Conv(x, w) n = BatchNormalization(a, gamma, beta, mean, variance)
            b = Conv<strides=[2,2]>(s, v, bias) t = Add(n, b) y = Relu(t) }""",
        w=random_array(48, 32, 1, 1) / 6,
        v=random_array(48, 64, 1, 1) / 8,
        variance=np.abs(random_array(48)) + 0.5,
        **{name: random_array(48, seed=seed) for seed, name in enumerate(["gamma", "beta", "mean", "bias"], 1)},
    )
    kernels = check(model, {"x": random_array(2, 32, 4, 4), "s": random_array(2, 64, 7, 7)}, device, "fp16")
    assert kernels.count("conv") == 1


def test_summed_convs_of_one_image_or_none(device):
    model = make_model(
        "g (float[N,32,9] x) => (y) { r = Relu(x) a = Conv(r, w) b = Conv(x, v) y = Add(a, b) }",
        w=random_array(48, 32, 1) / 6,
        v=random_array(48, 32, 1, seed=1) / 6,
    )
    inputs = [{"x": random_array(batch, 32, 9)} for batch in (1, 0)]
    assert check(model, inputs, device, "fp16", shapes={"N": tk.Range(0, 1, 1)}).count("conv") == 1


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5, 97), (97, 3)),
        ((2, 3, 17, 40), (40, 24)),
        ((2, 1, 9, 16), (3, 16, 20)),
        ((33,), (2, 33, 8)),
        ((4, 1), (1, 4)),
    ],
)
def test_matrix_products(left, right, device):
    model = make_model(f"g (float{list(left)} a, float{list(right)} b) => (y) {{ y = MatMul(a, b) }}")
    check(model, {"a": random_array(*left), "b": random_array(*right, seed=1)}, device)


def test_an_open_depth(device):
    model = make_model("g (float[8,k] a, float[k,8] b) => (y) { y = MatMul(a, b) }")
    inputs = [{"a": random_array(8, k), "b": random_array(k, 8)} for k in (1, 37, 700)]
    check(model, inputs, device, shapes={"k": tk.Range(1, 64, 700)})


def test_the_workspace_limit_rules_out_split_sums():
    model = make_model("g (float[1,4096] x) => (y) { y = MatMul(x, w) }", w=random_array(4096, 64))
    tactics = [
        tk.build(model, arch="sm_90", precision="fp16", workspace_bytes=limit).inspect()["kernels"][-1]["tactic"]
        for limit in (None, 0)
    ]
    assert ["splits" in tactic for tactic in tactics] == [True, False]
