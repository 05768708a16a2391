"""Products that share an input become one kernel, with their biases and activations."""

import numpy as np
import pytest

from tests.compiler.tools import check
from tests.support import make_model, random_array

SILU = "{x}g = Sigmoid({x}c) {x} = Mul({x}c, {x}g)"
HARD_SWISH = "{x} = HardSwish({x}c)"
RELU = "{x} = Relu({x}c)"


def branches(tails, filters=(16, 24), taps=(3, 3), scale=1):
    """Two convolutions of one input, of which only the first has a bias, each with a tail and a reader."""
    weights, body = {"b": random_array(filters[0])}, ""
    for x, tail, count, tap in zip("pq", tails, filters, taps, strict=True):
        weights[f"w{x}"] = random_array(count, 16, tap, tap, seed=ord(x)) / 8 * np.float32(scale if x == "q" else 1)
        weights[f"v{x}"] = random_array(8, count, 3, 3) / 8
        body += f"{x}c = Conv<pads={[tap // 2] * 4}>(x, w{x}{', b' * (x == 'p')}) {tail.format(x=x)} "
        body += f"y{x} = Conv<pads=[1,1,1,1]>({x}, v{x}) "
    return make_model(f"g (float[2,16,6,7] x) => (yp, yq) {{ {body} }}", **weights)


INPUTS = {"x": random_array(2, 16, 6, 7)}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("tail", [SILU, HARD_SWISH], ids=["silu", "hard swish"])
def test_convs_merge(tail, precision, device):
    assert check(branches([tail, tail]), INPUTS, device, precision) == ["pointwise", "conv", "conv", "conv"]


def test_numbers_that_differ_become_per_channel(device):
    model = branches(["{x} = LeakyRelu<alpha=0.1>({x}c)", "{x} = LeakyRelu<alpha=0.3>({x}c)"])
    assert check(model, INPUTS, device).count("conv") == 3


@pytest.mark.parametrize(
    "model",
    [branches([SILU, RELU]), branches([RELU, RELU], taps=(3, 1)), branches([RELU, RELU], filters=(12, 24))],
    ids=["activations", "taps", "unaligned channels"],
)
def test_unlike_convs_stay_apart(model, device):
    assert check(model, INPUTS, device, "fp16").count("conv") == 4


def test_weights_too_small_for_fp16_do_not_hide_among_others(device):
    assert check(branches([RELU, RELU], scale=1e-7), INPUTS, device, "fp16").count("conv") == 4


def test_a_gate_stays_in_the_epilogue(device):
    model = make_model(
        """g (float[5,32] x) => (y) {
            a = MatMul(x, w) b = MatMul(x, v) gated = Mul(a, b) y = MatMul(gated, u) }""",
        w=random_array(32, 48),
        v=random_array(32, 48, seed=1),
        u=random_array(48, 32),
    )
    assert check(model, {"x": random_array(5, 32)}, device) == ["matmul"] * 3
