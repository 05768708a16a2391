"""Kinds of wrong answer that inference compilers are known for, and the limits of types and sizes."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tests.compiler.tools import TOLERANCE, check
from tests.support import make_model, random_array, reference, relative_error

NORM = """m = ReduceMean(h, last) d = Sub(h, m) p = Pow(d, two) v = ReduceMean(p, last) e = Add(v, tiny)
    r = Sqrt(e) n = Div(d, r)"""


def norm_between_products(tiny):
    return make_model(
        f"g (float[1,4,768] x) => (y) {{ h = MatMul(x, same) {NORM} y = MatMul(n, w) }}",
        same=np.eye(768, dtype=np.float32),
        w=random_array(768, 16),
        last=np.array([-1]),
        two=np.float32(2),
        tiny=np.float32(tiny),
    )


def test_a_norm_in_steps_does_not_overflow(device):
    x = random_array(1, 4, 768)
    x[0, 1, 5] = 1500
    check(norm_between_products(1e-6), {"x": x}, device, "fp16")


def test_an_epsilon_below_fp16_still_guards_a_constant_row(device):
    x = random_array(1, 4, 768)
    x[0, 2] = 3
    check(norm_between_products(1e-12), {"x": x}, device, "fp16")


def test_a_mask_beyond_fp16(device):
    model = make_model(
        """g (float[3,16] x, float[3,16] keep) => (y) {
            s = MatMul(x, w) off = Sub(one, keep) mask = Mul(off, lowest)
            masked = Add(s, mask) y = Softmax(masked) }""",
        w=random_array(16, 16) / 4,
        one=np.float32(1),
        lowest=np.finfo(np.float32).min,
    )
    keep = np.float32(np.arange(16) < [[16], [5], [0]])
    check(model, {"x": random_array(3, 16), "keep": keep}, device, "fp16")


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_halves_of_a_split_are_not_read_as_dense(precision, device):
    model = make_model(
        """g (float[3,8,5,6] x) => (y) {
            whole = Conv(x, w) a, b = Split<axis=1, num_outputs=2>(whole)
            inner = Conv<pads=[1,1,1,1]>(b, v) gate = Sigmoid(inner) act = Mul(inner, gate) c = Add(b, act)
            joined = Concat<axis=1>(a, b, c) y = Conv(joined, u) }""",
        w=random_array(32, 8, 1, 1),
        v=random_array(16, 16, 3, 3) / 12,
        u=random_array(8, 48, 1, 1),
    )
    check(model, {"x": random_array(3, 8, 5, 6)}, device, precision)


def test_two_open_lengths_on_one_context(device):
    model = make_model(
        """g (float[M,24] a, float[N,24] b) => (y, z) {
            bt = Transpose(b) s = MatMul(a, bt) y = Softmax<axis=0>(s) z = Concat<axis=0>(a, b) }"""
    )
    shapes = {"M": tk.Range(1, 32, 200), "N": tk.Range(1, 64, 300)}
    with tk.build(model, device=device, shapes=shapes, effort=0) as engine, engine.context() as context:
        for m, n in [(200, 300), (1, 1), (33, 299), (199, 1), (1, 67), (32, 64), (200, 300)]:
            inputs = {"a": random_array(m, 24), "b": random_array(n, 24, seed=1)}
            outputs = context.submit(inputs).result()
            for name, expected in reference(model, inputs).items():
                assert relative_error(outputs[name], expected) < TOLERANCE["fp32"], (name, m, n)


def two_layers(scale=1):
    model = make_model(
        "g (float[B,32] x) => (y) { h = MatMul(x, w) a = Relu(h) y = MatMul(a, v) }",
        w=random_array(32, 48) * np.float32(scale),
        v=random_array(48, 16),
    )
    for node, name in zip(model.graph.node, ["/body/MatMul", "/body/Relu", "/head/MatMul"], strict=True):
        node.name = name
    return model


def product_precisions(engine):
    return [kernel["precision"] for kernel in engine.inspect()["kernels"] if kernel["name"] == "matmul"]


@pytest.mark.parametrize(
    ("precision", "pins", "expected"),
    [
        ("fp16", {"/head/*": "fp32"}, ["fp16", "fp32"]),
        ("fp32", {"/body/*": "bf16"}, ["bf16", "fp32"]),
        ("bf16", {}, ["bf16", "bf16"]),
    ],
)
def test_pins(precision, pins, expected, device):
    model, inputs = two_layers(), {"x": random_array(5, 32)}
    engine = tk.build(model, device=device, precision=precision, layer_precisions=pins, effort=0)
    assert product_precisions(engine) == expected
    assert 1e-5 < relative_error(engine.run(inputs)["y"], reference(model, inputs)["y"]) < TOLERANCE[expected[0]]


@pytest.mark.parametrize(("precision", "pins"), [("fp16", {"*": "fp32"}), ("bf16", {})])
def test_activations_beyond_fp16(precision, pins, device):
    check(two_layers(1000), {"x": random_array(5, 32) * 1000}, device, precision, layer_precisions=pins)


@pytest.mark.parametrize("scale", [1e6, 1e-8])
def test_weights_beyond_fp16_keep_their_product_in_fp32(scale, device):
    model = make_model("g (float[5,32] x) => (y) { y = MatMul(x, w) }", w=random_array(32, 48) * np.float32(scale))
    check(model, {"x": random_array(5, 32)}, device, "fp16")


@pytest.mark.parametrize("scale", [1e6, 1e-8])
def test_so_do_the_products_that_read_its_result(scale, device):
    check(two_layers(scale), {"x": random_array(5, 32)}, device, "fp16")


@pytest.mark.parametrize("power", ["Mul(x, x)", "Exp(small)"])
def test_and_those_that_read_a_power(power, device):
    model = make_model(
        f"g (float[5,32] x) => (y) {{ small = Div(x, fifty) p = {power} t = Transpose(p) y = MatMul(t, w) }}",
        w=random_array(5, 16),
        fifty=np.float32(50),
    )
    check(model, {"x": random_array(5, 32) * 400}, device, "fp16")


TYPES = ["bool", "float16", "float32", "float64", ml_dtypes.bfloat16]
TYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def test_every_type_goes_in_and_out_unchanged(device):
    inputs, declared, body = {}, [], ""
    for dtype in map(np.dtype, TYPES):
        x = (random_array(3, 5, dtype=np.float64) * 20).astype(np.int8 if dtype.kind in "biu" else dtype).astype(dtype)
        if dtype.kind in "iu":
            x[0, :2] = np.iinfo(dtype).min, np.iinfo(dtype).max
        inputs[f"x_{dtype}"] = x
        name = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(dtype)).lower()
        declared.append(f"{name}[3,5] x_{dtype}")
        body += f"y_{dtype} = Transpose(x_{dtype}) "
    model = make_model(f"g ({', '.join(declared)}) => ({', '.join(f'y{name[1:]}' for name in inputs)}) {{ {body} }}")
    outputs = tk.build(model, device=device, precision="fp16", effort=0).run(inputs)
    for x, y in zip(inputs.values(), outputs.values(), strict=True):
        assert y.dtype == x.dtype and y.tobytes() == x.T.tobytes(), x.dtype


@pytest.mark.parametrize("rows", [0, "N"], ids=["always", "sometimes"])
def test_empty_tensors(rows, device):
    model = make_model(
        f"""g (float[{rows},16] x, float[2,16] more) => (product, total, joined, attended, blank) {{
            product = MatMul(x, w) total = ReduceSum(x, first) joined = Concat<axis=0>(x, more)
            t = Transpose(more) s = MatMul(x, t) p = Softmax(s) attended = MatMul(p, more)
            xt = Transpose(x) r = MatMul(more, xt) q = Softmax(r) blank = MatMul(q, x) }}""",
        w=random_array(16, 8),
        first=np.array([0]),
    )
    inputs = [{"x": random_array(count, 16), "more": random_array(2, 16)} for count in ((0, 3, 0) if rows else (0,))]
    check(model, inputs, device, shapes={"N": tk.Range(0, 4, 8)} if rows else None)


def test_the_shape_that_comes_chooses_the_profile(device):
    model, shapes = two_layers(), [{"B": 1}, {"B": tk.Range(4, 8, 9)}, {"B": tk.Range(100, 128, 130)}]
    check(model, [{"x": random_array(rows, 32)} for rows in (130, 1, 5, 100)], device, "fp16", shapes=shapes)
    with pytest.raises(tk.InputError, match="130"):
        tk.build(model, device=device, precision="fp16", shapes=shapes, effort=0).run({"x": random_array(50, 32)})


def huge_model():
    """A product of 2**31 + 2**24 elements, of which only the peaks and the last rows leave the GPU."""
    return make_model(
        """g (float[528384,16] x) => (peaks, end) {
            big = MatMul(x, w) peaks = ReduceMax(big, last) end = Slice(big, start, stop, first) }""",
        w=random_array(16, 4096),
        last=np.array([1]),
        first=np.array([0]),
        start=np.array([-3]),
        stop=np.array([2**40]),
    )


@pytest.mark.gpu
def test_a_tensor_past_2_to_the_31_elements():
    x = random_array(528384, 16)
    with tk.build(huge_model(), device="cuda", precision="fp16", effort=0) as engine:
        assert engine.inspect()["arena_bytes"] > 2**32
        outputs = engine.run({"x": x})
    rows, w = np.r_[0:528384:997, 524280:524296], random_array(16, 4096)
    assert relative_error(outputs["end"], x[-3:] @ w) < TOLERANCE["fp16"]
    assert relative_error(outputs["peaks"][rows, 0], (x[rows] @ w).max(1)) < TOLERANCE["fp16"]


def test_such_a_tensor_is_addressed_in_64_bits():
    kernels = tk.build(huge_model(), device="emulator", precision="fp16").plan.kernels
    assert all("tl.int64" in kernel.source for kernel in kernels if kernel.name in ("matmul", "reduction"))
    assert {"matmul", "reduction"} <= {kernel.name for kernel in kernels}
