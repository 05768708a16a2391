"""Q/DQ and integer operators on 8-bit tensor cores, against ONNX Runtime's plain float and integer arithmetic."""

import random
import re

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import tensorkiln as tk
from tensorkiln.compiler.passes.weight_levels import recover_levels
from tests.compiler.tools import generated_ptx, use_gpu_tactics
from tests.support import make_model, random_array, reference, relative_error

FLOAT8 = ml_dtypes.float8_e4m3fn


def weights(name, *shape, axis=0, dtype=np.int8):
    """The text and the constants of `name`, dequantized per channel."""
    real = random_array(*shape, seed=len(name)) * np.float32(np.sqrt(shape[axis] / np.prod(shape)))
    others = tuple(n for n in range(len(shape)) if n != axis)
    scales = np.abs(real).max(others, keepdims=True) / np.float32(448 if dtype == FLOAT8 else 127)
    steps = real / scales if dtype == FLOAT8 else np.rint(real / scales)
    return f"{name} = DequantizeLinear<axis={axis}>({name}_q, {name}_s)", {
        f"{name}_q": steps.astype(dtype),
        f"{name}_s": scales.ravel(),
    }


def qdq(name):
    return f"{name}_q = QuantizeLinear({name}, scale, zero) {name}_d = DequantizeLinear({name}_q, scale, zero)"


def quantized_model(shape, body, layers, zero, **constants):
    text = " ".join(line for line, _ in layers)
    for _, more in layers:
        constants |= more
    return make_model(
        f"g (float{list(shape)} x) => (y) {{ {text} {qdq('x')} {body} }}".replace("'", ""),
        scale=np.float32(0.03),
        zero=zero,
        **constants,
    )


def kernels_of(engine):
    return [(kernel["name"], kernel["precision"]) for kernel in engine.inspect()["kernels"]]


@pytest.mark.parametrize(
    ("shape", "taps", "attributes", "zero"),
    [
        ((2, 32, 7, 6), (3, 3), "pads=[1,1,1,1]", np.int8(0)),
        ((2, 32, 7, 6), (3, 3), "pads=[1,1,1,1]", np.int8(-128)),
        ((1, 16, 2, 9), (5, 3), "pads=[2,3,4,0], strides=[1,2], dilations=[1,2]", np.uint8(77)),
        ((2, 3, 17, 16), (7, 7), "pads=[3,3,3,3], strides=[2,2]", np.uint8(120)),
        ((2, 24, 5, 5), (1, 1), "strides=[2,2]", np.int8(9)),
    ],
)
def test_convs_with_any_zero_point(shape, taps, attributes, zero, device, monkeypatch):
    use_gpu_tactics(monkeypatch, random.Random(attributes))
    layers = [weights("w", 24, shape[1], *taps)]
    model = quantized_model(shape, f"y = Conv<{attributes}>(x_d, w, b)", layers, zero, b=random_array(24))
    engine, inputs = tk.build(model, device=device, effort=0), {"x": random_array(*shape)}
    assert relative_error(engine.run(inputs)["y"], reference(model, inputs)["y"]) <= 1e-5
    assert kernels_of(engine)[-1] == ("conv", "int8")


def test_borders_at_open_sizes(device):
    body = "y = Conv<pads=[2,2,2,2], strides=[2,1]>(x_d, w)"
    model = quantized_model((1, 16, "h", "v"), body, [weights("w", 8, 16, 5, 5)], np.int8(-100))
    engine = tk.build(model, device=device, effort=0, shapes={"h": tk.Range(1, 8, 12), "v": tk.Range(1, 8, 12)})
    for height, width in [(1, 1), (2, 3), (7, 12), (12, 4)]:
        inputs = {"x": random_array(1, 16, height, width)}
        assert relative_error(engine.run(inputs)["y"], reference(model, inputs)["y"]) <= 1e-5


def residual_network(batch=2):
    body = f"""a = Conv<pads=[1,1,1,1]>(x_d, w) r = Relu(a) {qdq("r")}
        p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(r_d) {qdq("p")}
        c = Conv(p_d, ww) s = Add(c, p_d) t = Relu(s) j = Concat<axis=1>(t, r_d) {qdq("j")} y = Conv(j_d, www)"""
    layers = [weights("w", 64, 64, 3, 3), weights("ww", 64, 64, 1, 1), weights("www", 64, 128, 1, 1)]
    return quantized_model((batch, 64, 8, 8), body, layers, np.uint8(0))


def test_only_bytes_pass_between_layers(device):
    model, inputs = residual_network(), {"x": random_array(2, 64, 8, 8)}
    engine = tk.build(model, device=device, precision="fp16", effort=0)
    assert relative_error(engine.run(inputs)["y"], reference(model, inputs)["y"]) <= 2e-3
    assert kernels_of(engine) == [(name, "int8") for name in ("pointwise", "conv", "window", "conv", "conv")]
    assert engine.inspect()["arena_bytes"] <= 3 * inputs["x"].size


@pytest.mark.parametrize(
    ("arch", "instruction"), [("sm_87", r"mma\.sync\S*s32\.s8\.s8"), ("sm_90", r"wgmma\S*s32\.s8\.s8")]
)
def test_tensor_cores_multiply_bytes(arch, instruction, monkeypatch):
    kernels = generated_ptx(monkeypatch, residual_network(batch=512), arch, "fp16")
    assert [bool(re.search(instruction, ptx)) for name, ptx in kernels if name == "conv"] == [True] * 3


def test_fp8(device):
    layers = [weights("w", 64, 40, axis=1, dtype=FLOAT8)]
    model = quantized_model(
        (3, 20, 64), "m = MatMul(x_d, w) y = Add(m, b)", layers, np.zeros((), FLOAT8), b=random_array(40)
    )
    engine, inputs = tk.build(model, device=device, effort=0), {"x": random_array(3, 20, 64)}
    assert relative_error(engine.run(inputs)["y"], ReferenceEvaluator(model).run(None, inputs)[0]) <= 1e-3
    assert kernels_of(engine)[-1] == ("matmul", "fp8")


@pytest.mark.parametrize(
    ("node", "shape", "weight_shape", "w_zero"),
    [
        ("MatMulInteger", (2, 9, 70), (70, 12), np.uint8(131)),
        ("MatMulInteger", (9, 64), (64, 12), np.int8(0)),
        ("ConvInteger<pads=[1,0,2,1]>", (2, 16, 5, 6), (8, 16, 3, 3), np.uint8(128)),
    ],
)
def test_integer_operators_are_exact(node, shape, weight_shape, w_zero, device):
    rng = np.random.default_rng(0)
    w = rng.integers(0, 256, weight_shape, np.uint8).view(w_zero.dtype)
    text = f"g (uint8{list(shape)} x, uint8 zero) => (y) {{ y = {node}(x, w, zero, w_zero) }}"
    model, inputs = (
        make_model(text, w=w, w_zero=w_zero),
        {"x": rng.integers(0, 256, shape, np.uint8), "zero": np.array(201, np.uint8)},
    )
    engine = tk.build(model, device=device, effort=0)
    np.testing.assert_array_equal(engine.run(inputs)["y"], ReferenceEvaluator(model).run(None, inputs)[0])
    assert any(name in ("conv", "matmul") and precision == "int8" for name, precision in kernels_of(engine))


def test_levels_are_found_at_any_scale_or_not_at_all():
    steps = np.random.default_rng(0).integers(-128, 128, (6, 50)) // np.array([1, 1, 2, 5, 40, 500])[:, None]
    real = (steps * np.float32(0.013) * random_array(6, 1)).astype(np.float32)
    real[0] = steps[0] * np.float32(0.013)
    real[1] = 0
    found, scales = recover_levels(real, 0, np.dtype(np.int8))
    np.testing.assert_allclose(found * scales[:, None], real, rtol=1e-5)
    assert recover_levels(random_array(6, 50), 0, np.dtype(np.int8)) is None


def test_halves_are_rounded_by_the_kernel_that_makes_them(device):
    body = f"""a = Conv(x_d, w) left, right = Split<axis=1, num_outputs=2>(a) {qdq("left")} {qdq("right")}
        c = Conv(right_d, ww) {qdq("c")} j = Concat<axis=1>(left_d, right_d, c_d) {qdq("j")} y = Conv(j_d, www)"""
    layers = [weights("w", 64, 32, 1, 1), weights("ww", 32, 32, 1, 1), weights("www", 16, 96, 1, 1)]
    model, inputs = quantized_model((2, 32, 5, 6), body, layers, np.int8(-3)), {"x": random_array(2, 32, 5, 6)}
    engine = tk.build(model, device=device, precision="fp16", effort=0)
    assert relative_error(engine.run(inputs)["y"], reference(model, inputs)["y"]) <= 2e-3
    assert [name for name, _ in kernels_of(engine)] == ["pointwise", "conv", "conv", "conv"]
