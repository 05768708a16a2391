import math

import numpy as np
import onnx
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tensorkiln as tk
from tests.support import make_model, random_array, reference, relative_error


def run(network, **inputs):
    return reference(network.to_onnx(), inputs)


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def two_steps(opset=20):
    text = "g (float[N,3,4] x) => (float[N,3,4] y) { [double] a = Mul(x, two)\n [clamp] y = Relu(a) }"
    return tk.Network(make_model(text, opset=opset, two=np.float32(2)))


def test_a_small_classifier_matches_numpy(any_device, tmp_path):
    x, kernel = random_array(2, 3, 8, 8), random_array(4, 3, 3, 3, dtype=np.float64)
    scale, shift, mean, variance = np.abs(random_array(4, 4))
    weight, bias = random_array(5, 16) / 10, random_array(5)

    net = tk.Network()
    y = net.conv(net.input("x", ("batch", 3, 8, 8)) / 2 - 1, kernel, stride=2, padding=1)
    y = net.max_pool(net.relu(net.batch_norm(y, scale, shift, mean, variance)), 2)
    assert (y.shape, y.dtype) == (("batch", 4, 2, 2), np.float32)
    net.output(net.softmax(net.linear(net.flatten(y), weight, bias)), "scores")
    net.save(tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)

    windows = sliding_window_view(np.pad(x / 2 - 1, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))[:, :, ::2, ::2]
    z = (np.einsum("nchwij,ocij->nhwo", windows, kernel) - mean) / np.sqrt(variance + 1e-5) * scale + shift
    z = np.maximum(z, 0).reshape(2, 2, 2, 2, 2, 4).max((2, 4)).transpose(0, 3, 1, 2).reshape(2, 16)
    scores = tk.build(net, device=any_device).run(x)["scores"]
    assert relative_error(scores, softmax(z @ weight.T + bias, 1)) < 1e-4


@pytest.mark.parametrize(
    "formula",
    [lambda x: 1 - x, lambda x: np.arange(3) * x, lambda x: 2 / x + 1, lambda x: -(x**2), lambda x: np.eye(3)[1:] @ x],
)
def test_arithmetic_reads_as_numpy(formula):
    net, x = tk.Network(), random_array(3, 3)
    net.output(formula(net.input("x", (3, 3))), "y")
    np.testing.assert_allclose(run(net, x=x)["y"], formula(x), rtol=1e-5)


@pytest.mark.parametrize("opset", [9, 12, 13, 20])
def test_layers_mean_the_same_in_every_opset(opset):
    net, x = two_steps(opset), random_array(2, 3, 4)
    a = net.tensor("a")
    net.set_outputs(
        net.softmax(a, axis=1, name="soft"),
        net.op("ReduceMean", a, axes=[2], keepdims=0, name="mean"),
        net.op("Clip", a, max=0.5, name="clip"),
        net.op("Slice", a, starts=[1], ends=[3], axes=[2], name="slice"),
    )
    expected = [softmax(2 * x, 1), 2 * x.mean(2), np.minimum(2 * x, 0.5), 2 * x[..., 1:3]]
    for actual, wanted in zip(run(net, x=x).values(), expected, strict=True):
        assert relative_error(actual, wanted) < 1e-6


def test_several_outputs_and_custom_operators():
    net = tk.Network()
    values, places = net.op("TopK", net.input("x", (2, 9)), [3], outputs=2)
    assert (values.shape, places.dtype) == ((2, 3), np.int64)
    net.output(net.op("Mine", values, domain="com.example", gain=1.5, mode="fast", taps=[1, 2]))
    model = net.to_onnx()
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in model.graph.node[-1].attribute}
    assert attributes == {"gain": 1.5, "mode": b"fast", "taps": [1, 2]}
    assert "com.example" in [entry.domain for entry in model.opset_import]


def test_weights_are_copied():
    net, weight = tk.Network(), np.ones(2, np.float32)
    net.output(net.input("x", (2,)) * weight, "y")
    weight[:] = 5
    assert run(net, x=np.ones(2, np.float32))["y"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda net, x: net.conv(x, np.ones((4, 2, 3, 3))), "takes 2 channels, but 'x' has 3"),
        (lambda net, x: net.conv(x, np.ones((4, 3, 3, 3)), np.ones(5)), "vector of 4"),
        (lambda net, x: x + np.ones(7), "Add.*can't take"),
        (lambda net, x: x + net.cast(x, np.int32), "Add.*can't take"),
        (lambda net, x: net.cast(x, np.int32) * 0.5, "int32, which can't hold 0.5"),
        (lambda net, x: net.op("Reluu", x), "no operator 'Reluu'"),
        (lambda net, x: net.op("Elu", x, alfa=1), "no 'alfa'.*alpha"),
        (lambda net, x: net.op("Elu", x, alpha="high"), "'alpha' can't be 'high'"),
        (lambda net, x: net.op("Add", x, "x"), "must be a tensor, a number or an array"),
        (lambda net, x: net.relu(x, name="x"), "already has a tensor named 'x'"),
        (lambda net, x: tk.Network().relu(x), "another network"),
        (lambda net, x: net.tensor("xx"), "no tensor named 'xx'.*'x'"),
        (lambda net, x: tk.build(net, device="cpu"), "no outputs"),
    ],
)
def test_mistakes_are_reported_where_they_are_made(mistake, words):
    net = tk.Network()
    with pytest.raises(tk.ModelError, match=words):
        mistake(net, net.input("x", (1, 3, 8, 8)))


def test_a_step_before_the_input():
    net, x = two_steps(), random_array(2, 3, 4)
    net.replace("x", net.tensor("x") - 1)
    np.testing.assert_allclose(run(net, x=x)["y"], np.maximum(2 * (x - 1), 0))


def test_another_input_in_place_of_the_old():
    net, pixels = two_steps(), np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
    net.replace("x", net.transpose(net.cast(net.input("pixels", ("N", 4, 3), np.uint8), np.float32), (0, 2, 1)))
    np.testing.assert_allclose(run(net, pixels=pixels)["y"], 2.0 * pixels.transpose(0, 2, 1))


def test_a_step_after_an_output_keeps_its_name():
    net, x = two_steps(), random_array(2, 3, 4)
    net.replace("y", net.flatten(net.tensor("y")))
    np.testing.assert_allclose(run(net, x=x)["y"], np.maximum(2 * x, 0).reshape(2, 12))


def test_rewiring_and_inner_outputs():
    net, x = two_steps(), random_array(2, 3, 4)
    net.rewire("clamp", 0, "x")
    net.output(net.tensor("a"))
    outputs = tk.build(net, device="cpu").run(x)
    np.testing.assert_allclose(outputs["y"], np.maximum(x, 0))
    np.testing.assert_allclose(outputs["a"], 2 * x)
    with pytest.raises(tk.ModelError, match="its own output"):
        net.rewire("double", 0, "a")
    with pytest.raises(tk.ModelError, match="can't replace"):
        net.rewire("clamp", 0, net.cast(net.tensor("x"), np.int32))


def test_cutting_off_an_unknown_operator(any_device):
    model = make_model("g (float[4] x) => (float[4] y) { a = Neg(x)\n y = Mystery(a) }")
    net = tk.Network(model)
    net.set_outputs("a")
    assert tk.build(net, device=any_device).run(np.ones(4, np.float32))["a"].tolist() == [-1] * 4
    assert model.graph.output[0].name == "y"


def test_names_stand_for_tensors_and_none_for_an_open_size():
    net = tk.Network()
    x = net.input("x", (None, 1, 4, 4))
    net.relu(net.conv(x, np.ones((1, 1, 3, 3)), padding=np.array([1, 0])), name="inner")
    net.output("inner")
    net.rename("x", "image")
    assert tk.build(net, device="cpu").run({"image": np.ones((3, 1, 4, 4), np.float32)})["inner"].shape == (3, 1, 4, 2)


def test_layer_norm_and_gelu():
    x, scale, bias = random_array(2, 3, 4), random_array(3, 4), random_array(3, 4, seed=1)
    net = tk.Network()
    net.output(net.gelu(net.layer_norm(net.input("x", x.shape), scale, bias, epsilon=0.1)), "y")
    normal = (x - x.mean((1, 2), keepdims=True)) / np.sqrt(x.var((1, 2), keepdims=True) + 0.1) * scale + bias
    expected = normal * (1 + np.vectorize(math.erf)(normal / 2**0.5)) / 2
    assert relative_error(run(net, x=x)["y"], expected) < 1e-6
