"""A build's work grows no faster than its graph. Calls are counted, since times would depend on the machine."""

import cProfile

import pytest

import tensorkiln as tk
from tests.support import make_model, random_array

# Each repeats on the last one's result t. A W is a new matrix each time.
BLOCKS = {
    "residual": "a# = MatMul(t@, W) b# = Relu(a#) c# = Add(b#, t@) d# = Mul(c#, x) t# = Softmax(d#)",
    "pointwise": "a# = Tanh(t@) b# = Add(a#, x) c# = Sigmoid(b#) d# = Mul(c#, x) t# = Abs(d#)",
    "views": "a# = Transpose(t@) b# = Neg(a#) c# = Transpose(b#) d# = Neg(c#) t# = Identity(d#)",
    "siblings": "a# = MatMul(x, W) b# = Softmax(a#) c# = Tanh(b#) d# = Relu(c#) t# = Add(d#, t@)",
}


def repeated(block, nodes):
    numbers = range(1, nodes // 5 + 1)
    body = " ".join(block.replace("W", "w#").replace("#", str(n)).replace("@", str(n - 1)) for n in numbers)
    weights = {f"w{n}": random_array(16, 16, seed=n) for n in numbers if "W" in block}
    return make_model(f"g (float[4,16] x) => (y) {{ t0 = Relu(x) {body} y = Identity(t{numbers[-1]}) }}", **weights)


def calls_to_build(model):
    with cProfile.Profile() as profile:
        tk.build(model, device="emulator", precision="fp16")
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("nodes", [100, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", BLOCKS)
def test_ten_times_the_nodes_take_at_most_fifteen_times_the_work(kind, nodes):
    calls_to_build(repeated(BLOCKS[kind], 5))  # imports
    few, many = (calls_to_build(repeated(BLOCKS[kind], count)) for count in (nodes, 10 * nodes))
    assert many <= 15 * few
