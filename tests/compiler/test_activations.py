"""GELU and SiLU: recognised in each spelling, cheap for 16-bit results, and exact for others."""

import math

import numpy as np
import pytest

import tensorkiln as tk
from tests.compiler.tools import check, generated_ptx
from tests.support import make_model, random_array, reference

NUMBERS = {
    "half": 0.5,
    "one": 1,
    "three": 3,
    "root": math.sqrt(2),
    "cubic": 0.044715,
    "slope": math.sqrt(2 / math.pi),
    "quick": 1.702,
    "other": 1.42,
}
SPELLINGS = {
    "gelu": "y = Gelu(x)",
    "gelu, halved last": "a = Div(x, root) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)",
    "gelu, gate halved": "a = Div(x, root) b = Erf(a) c = Add(one, b) d = Mul(half, c) y = Mul(d, x)",
    "tanh gelu": 'y = Gelu<approximate="tanh">(x)',
    "tanh gelu, by Pow": """a = Pow(x, three) b = Mul(a, cubic) c = Add(x, b) d = Mul(c, slope) e = Tanh(d)
        f = Add(e, one) h = Mul(x, half) y = Mul(h, f)""",
    "tanh gelu, factored": """a = Mul(x, slope) b = Mul(x, cubic) c = Mul(b, x) d = Add(c, one) e = Mul(a, d)
        t = Tanh(e) f = Add(t, one) h = Mul(x, half) y = Mul(h, f)""",
    "silu": "a = Sigmoid(x) y = Mul(a, x)",
    "quick gelu": "a = Mul(x, quick) b = Sigmoid(a) y = Mul(x, b)",
}


def activation(body, header="float[4001] x", **weights):
    numbers = {name: np.float32(number) for name, number in NUMBERS.items() if name in body}
    return make_model(f"g ({header}) => (y) {{ {body} }}", **numbers, **weights)


def is_quickened(model, precision):
    engine = tk.build(model, device="emulator", precision=precision)
    return any("maths.fast_" in kernel.source for kernel in engine.plan.kernels)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_fast_forms_err_far_less_than_fp16_rounds(spelling, device):
    model = activation(SPELLINGS[spelling])
    assert is_quickened(model, "fp16") and not is_quickened(model, "fp32")
    x = np.concatenate([np.linspace(-12, 12, 3994), [-6e4, -300, -1e-3, 1e-6, 300, 6e4, np.nan]]).astype(np.float32)
    y = tk.build(model, device=device, precision="fp16", effort=0).run({"x": x})["y"]
    expected = reference(model, {"x": x})["y"]
    assert np.isnan(y[-1])
    assert np.max((np.abs(y - expected) / np.clip(np.abs(x), 1e-30, np.maximum(expected, 8)))[:-1]) < 2**-11 / 8


def test_other_constants_are_no_gelu():
    assert not is_quickened(activation(SPELLINGS["gelu, halved last"].replace("root", "other")), "fp16")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_bias_gelu_and_residual_are_in_the_epilogue(precision, device):
    body = "p = MatMul(z, w) x = Add(p, b) g = Gelu(x) y = Add(g, z)"
    model = activation(body, "float[2,9,32] z", w=random_array(32, 32) / 6, b=random_array(32))
    kernels = check(model, {"z": random_array(2, 9, 32)}, device, precision)
    assert kernels == ["pointwise", "matmul"][precision == "fp32" :]


@pytest.mark.parametrize(("spelling", "instruction"), [("gelu", "ex2.approx.ftz"), ("silu", "tanh.approx")])
def test_one_special_instruction(spelling, instruction, monkeypatch):
    ((_, ptx),) = generated_ptx(monkeypatch, activation(SPELLINGS[spelling]), "sm_80", "fp16", cache_dir=None)
    assert instruction in ptx
    assert not any(slow in ptx for slow in ("div.", "rcp.", "ex2.approx.f32"))
