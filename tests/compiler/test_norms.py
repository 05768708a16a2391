"""Each norm is one kernel however it is written, and a few long rows are reduced in parts."""

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.compiler.kernels import reduction
from tests.compiler.tools import check, force
from tests.support import make_model, random_array

CONSTANTS = {
    "last": np.array([-1]),
    "two": np.float32(2),
    "tiny": np.float32(1e-5),
    "gain": random_array(48),
    "shift": random_array(48, seed=1),
    "gains": random_array(16),
    "shifts": random_array(16, seed=1),
    "planes": random_array(16, 1, 1),
    "ones": np.ones(4, np.float32),
    "zeros": np.zeros(4, np.float32),
    "grouped": np.array([0, 4, -1]),
    "channel": np.array([1]),
}
CENTRED = "m = ReduceMean(x, last) d = Sub(x, m) "
NORMS = {
    "layer": "n = LayerNormalization(x, gain, shift)",
    "layer, in steps": CENTRED
    + "p = Pow(d, two) v = ReduceMean(p, last) e = Add(v, tiny) r = Sqrt(e) q = Div(d, r) n = Mul(q, gain)",
    "layer, across channels": """m = ReduceMean(x, channel) d = Sub(x, m) p = Mul(d, d) v = ReduceMean(p, channel)
        e = Add(v, tiny) r = Sqrt(e) q = Div(d, r) n = Mul(planes, q)""",
    "rms": "n = RMSNormalization(x, gain)",
    "rms, in steps": """p = Pow(x, two) v = ReduceMean(p, last) e = Add(v, tiny) r = Sqrt(e) i = Reciprocal(r)
        q = Mul(x, i) n = Mul(gain, q)""",
    "group": "n = GroupNormalization<num_groups=4>(x, gains, shifts)",
    "group, as instances": """f = Reshape(x, grouped) i = InstanceNormalization(f, ones, zeros) s = Shape(x)
        b = Reshape(i, s) n = Mul(b, planes)""",
}
FOLDED = (
    CENTRED
    + """p = Mul(d, d) v = ReduceMean(p, last) e = Add(v, tiny) r = Sqrt(e) i = Reciprocal(r)
    f = Mul(i, gain) a = Mul(x, f) b = Mul(m, f) c = Sub(shift, b) n = Add(a, c)"""
)


def between_convs(norm):
    """The norm's result is read twice, and not by tensor cores."""
    return make_model(
        f"""g (float[B,16,5,48] z) => (y) {{
            x = Conv(z, w) {norm} pooled = MaxPool<kernel_shape=[5,5], pads=[2,2,2,2]>(n) y = Add(pooled, n) }}""",
        opset=23,
        w=random_array(16, 16, 1, 1) / 4,
        **{name: value for name, value in CONSTANTS.items() if name in norm},
    )


@pytest.mark.parametrize("norm", [*NORMS.values(), FOLDED], ids=[*NORMS, "layer, folded"])
def test_a_norm_is_one_kernel(norm, device):
    inputs, shapes = {"z": random_array(2, 16, 5, 48)}, {"B": tk.Range(1, 2, 3)}
    kernels = check(between_convs(norm), inputs, device, "fp16", shapes=shapes)
    assert kernels[1:3] == ["conv", "reduction"] and len(kernels) == 4


@pytest.mark.parametrize("norm", NORMS)
def test_its_result_is_stored_in_16_bits(norm):
    plan = tk.build(between_convs(NORMS[norm]), device="emulator", precision="fp16", shapes={"B": 2}).plan
    (kernel,) = (kernel for kernel in plan.kernels if kernel.name == "reduction")
    assert kernel.source.count("tl.store") == 1 and kernel.parameters[-1] == "*fp16"


def test_embeddings_are_summed_in_the_norm(device):
    model = make_model(
        """g (int64[2,7] words, int64[2,7] kinds) => (y, x) {
            a = Gather(table, words) b = Gather(table, kinds) x = Add(a, b) y = LayerNormalization(x, gain) }""",
        table=random_array(20, 48),
        gain=CONSTANTS["gain"],
    )
    words = np.arange(14).reshape(2, 7)
    assert check(model, {"words": words, "kinds": words % 3}, device) == ["reduction"]


@pytest.mark.parametrize(
    ("body", "shape", "kernels"),
    [
        ("y = ReduceMean(x, last)", (2, 70001), 2),
        ("y = ReduceMax(x)", (3, 50, 1001), 2),
        ("y = GlobalAveragePool(x)", (1, 32, 61, 59), 2),
        ("y = Softmax(x)", (1, 70001), 1),
        ("y = Softmax(x)", (1, 300001), 5),
        ("y = ReduceMean(x, last)", (200, 1000), 1),
    ],
)
def test_long_rows(body, shape, kernels, device):
    model = make_model(f"g (float{list(shape)} x) => (y) {{ {body} }}", last=CONSTANTS["last"])
    assert len(check(model, {"x": random_array(*shape) - 9}, device)) == kernels


def test_parts_of_an_open_row_may_be_empty(device):
    model = make_model("g (float[2,N] x) => (y, z) { y = ReduceMax(x, last) z = ReduceSum(x, last) }", **CONSTANTS)
    inputs = [{"x": random_array(2, length) - 9} for length in (1, 13, 70001)]
    assert len(check(model, inputs, device, shapes={"N": tk.Range(1, 65536, 80000)})) > 2


@pytest.mark.parametrize(("length", "number"), [(768, 0), (768, 1), (96, 0), (320, 1)])
def test_a_row_in_chunks(length, number, device, monkeypatch):
    tactic = reduction.in_chunks(length)[number]
    force(monkeypatch, reduction.Reduction, tactic)
    model = make_model(
        f"g (float[37,{length}] x) => (y, mean) {{ n, mean = LayerNormalization(x, gain, shift) y = Softmax(n) }}",
        gain=random_array(length),
        shift=random_array(length, seed=1),
    )
    assert tactic.chunks * tactic.depth == length
    assert set(check(model, {"x": random_array(37, length) + 3}, device)) == {"reduction"}
