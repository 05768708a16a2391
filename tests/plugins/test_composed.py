"""Plugins that are composed of other operators."""

import ast
import subprocess
import sys

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tests.cli.conftest import cli  # noqa: F401
from tests.plugins.support import SIGMOID_FILE, custom_model, custom_sigmoid, kernel_names
from tests.support import random_array, reference, relative_error

X = random_array(2, 4)
WEIGHTS = {"w": random_array(8, 3, 3, 3), "shift": random_array(8)}
CONV = "g (float[2,3,6,6] x) => (float[2,8,4,4] y) {{ {} }}"
SIGMOID = 'c = Conv(x, w) [act] y = example.CustomSigmoid<mode="swish", bounds=[-1.0, 2.0], slope=1.5>(c, shift)'


def scaler(factor, name="Scale", **identity):
    return tk.plugin(name, **identity)(lambda net, x: x * factor)


def one_node(text, **keywords):
    return custom_model(f"g (float[2,4] x) => (float[2,4] y) {{ [mine] y = {text} }}", **keywords)


def run(model, *plugins, device="cpu"):
    return tk.build(model, plugins=plugins, device=device, effort=0).run(X)["y"]


def test_the_sigmoid_example_is_right_and_adds_no_kernel_after_a_conv(any_device):
    x, bare = random_array(2, 3, 6, 6), custom_model(CONV.format("y = Conv(x, w)"), **WEIGHTS)
    model = custom_model(CONV.format(SIGMOID), **WEIGHTS)
    engine = tk.build(model, plugins=[custom_sigmoid], device=any_device, effort=0)
    c = reference(bare, {"x": x})["y"].astype(np.float64)
    expected = c * (3 / (1 + np.exp(-1.5 * c - WEIGHTS["shift"][:, None, None])) - 1)
    assert relative_error(engine.run(x)["y"], expected) < 1e-5
    if any_device != "cpu":
        assert len(kernel_names(engine)) == len(kernel_names(tk.build(bare, device=any_device, effort=0)))
        assert "act" in engine.inspect()["kernels"][-1]["nodes"]


def test_the_sigmoid_example_takes_at_most_ten_lines():
    tree = ast.parse(SIGMOID_FILE.read_text())
    (function,) = (node for node in tree.body if getattr(node, "name", "") == "custom_sigmoid")
    assert function.end_lineno - function.decorator_list[0].lineno + 1 <= 10


def test_the_sigmoid_example_matches_pytorch():
    pytest.importorskip("torch")
    printed = subprocess.run([sys.executable, SIGMOID_FILE], capture_output=True, text=True, check=True).stdout
    assert float(printed.split()[-1].rstrip(".")) < 1e-4


def test_the_command_line_takes_plugin_files(cli):  # noqa: F811
    onnx.save(custom_model(CONV.format(SIGMOID), **WEIGHTS), "model.onnx")
    cli("build", "model.onnx", "--plugin", str(SIGMOID_FILE), "--device", "cpu", "-o", "model.engine")
    assert tk.load("model.engine").run(random_array(2, 3, 6, 6))["y"].shape == (2, 8, 4, 4)
    cli("verify", "model.onnx", "--plugin", str(SIGMOID_FILE), "--device", "emulator")


@pytest.mark.parametrize(
    ("node", "factor"),
    [
        ("Scale(x)", 2),
        ("example.Scale(x)", 3),
        ("TRT.Scale(x)", 6),
        ('example.Scale<plugin_version="2">(x)', 4),
        ('example.Scale<plugin_version="1", plugin_namespace="mine">(x)', 5),
    ],
)
def test_a_node_gets_the_plugin_of_its_domain_version_and_namespace(node, factor):
    plugins = [scaler(6), scaler(2, domain=""), scaler(3, domain="example")]
    plugins += [scaler(4, domain="example", version=2), scaler(5, domain="example", namespace="mine")]
    np.testing.assert_array_equal(run(one_node(node), *plugins), X * factor)


def test_several_outputs_optional_inputs_and_defaults(any_device):
    @tk.plugin("Halves")
    def halves(net, x, offset=None, *rest, flip: bool = False, sizes=(2, 2)):
        left, right = net.op("Split", x if offset is None else x + offset, sizes, axis=1, outputs=2)
        return (*((right, left) if flip else (left, right)), sum(rest, x))

    model = custom_model(
        """g (float[2,4] x) => (float[2,3] a, float[2,1] b, float[2,4] c) {
            a, b, c = example.Halves<flip=1, sizes=[1, 3]>(x, "", x, x) }"""
    )
    a, b, c = tk.build(model, plugins=[halves], device=any_device, effort=0).run(X).values()
    np.testing.assert_array_equal(np.hstack([b, a]), X)
    np.testing.assert_allclose(c, 3 * X, rtol=1e-6)


def test_types_reach_a_plugin_through_the_plugins_before_it():
    model = custom_model(
        "g (float16[2,4] x) => (float16[2,4] y) { a = example.Scale(x) b = Neg(a) y = example.Scale(b) }"
    )
    x = X.astype(np.float16)
    np.testing.assert_array_equal(tk.build(model, plugins=[scaler(2)], device="cpu").run(x)["y"], -4 * x)


def test_plugins_work_in_branches_and_functions(any_device):
    @tk.plugin("Scale")
    def scale(net, x, *, by: float):
        return x * by

    model = custom_model(
        """g (float[2,4] x) => (float[2,4] y) {
            total = ReduceSum<keepdims=0>(x) is_positive = Greater(total, zero)
            y = If(is_positive) <then_branch = a () => (float[2,4] p) { p = example.Scale<by=2.0>(x) },
                                 else_branch = b () => (float[2,4] q) { q = example.Outer<amount=3.0>(x) }> }""",
        zero=np.float32(0),
    )
    header = '<domain: "example", opset_import: ["": 20, "example": 1]>'
    text = "Outer<amount>(a) => (b) { b = example.Scale<by: float = @amount>(a) }"
    model.functions.append(onnx.parser.parse_function(header + text))
    engine = tk.build(model, plugins=[scale], device=any_device, effort=0)
    np.testing.assert_array_equal(engine.run(abs(X))["y"], 2 * abs(X))
    np.testing.assert_array_equal(engine.run(-abs(X))["y"], -3 * abs(X))


def test_a_plugin_may_replace_a_standard_operator_and_use_other_plugins():
    inner = scaler(2)
    outer = tk.plugin("Relu", domain="")(lambda net, x: inner(net, net.relu(x)))
    np.testing.assert_array_equal(run(one_node("Relu(x)"), outer), 2 * X.clip(0))


def test_the_layer_api_calls_plugins_and_saves_them_as_nodes():
    network = tk.Network()
    y = custom_sigmoid(network, network.input("x", (1, 2, 2, 2)), [0.0, 1.0], bounds=np.float32([0, 2]))
    assert (y.dtype, y.shape) == (np.float32, (1, 2, 2, 2))
    network.output(y, "y")
    x = X.reshape(1, 2, 2, 2)
    expected = 2 / (1 + np.exp(-x - np.reshape([0, 1], (2, 1, 1))))
    for engine in (tk.build(network, device="cpu"), tk.build(network.to_onnx(), plugins=SIGMOID_FILE, device="cpu")):
        assert relative_error(engine.run(x)["y"], expected) < 1e-6


def test_the_registry_lists_plugins_with_their_fields():
    listed = {plugin.name: plugin for plugin in tk.Plugin.registered()}
    assert {"EfficientNMS_TRT", "BatchedNMSDynamic_TRT", "GroupNormalizationPlugin"} < listed.keys()
    fields = [(each.name, each.type, each.is_list) for each in listed["CustomSigmoid"].fields]
    assert fields == [("mode", str, False), ("bounds", float, True), ("slope", float, False)]
    given = {"mode": np.frombuffer(b"swish\0", np.int8), "slope": np.float32([2])}
    assert custom_sigmoid.read_attributes(given) == {"mode": "swish", "bounds": [0, 1], "slope": 2}


def test_a_precision_pinned_on_the_node_holds_for_its_parts():
    product = tk.plugin("Square")(lambda net, x: net.relu(x @ random_array(4, 4)))
    options = {"device": "emulator", "precision": "fp16", "layer_precisions": {"mine": "fp32"}}
    engine = tk.build(one_node("example.Square(x)"), plugins=[product], **options)
    assert {kernel["precision"] for kernel in engine.inspect()["kernels"]} == {"fp32"}


def test_the_cache_follows_what_a_plugin_reads(tmp_path):
    onnx.save(one_node("example.Scale(x)"), path := tmp_path / "model.onnx")
    for factor in (2, 3, 2):
        engine = tk.build(path, plugins=[scaler(factor)], device="cpu", cache_dir=tmp_path)
        np.testing.assert_array_equal(engine.run(X)["y"], X * factor)
    assert len(tk.Cache(tmp_path).entries()) == 2


@pytest.mark.parametrize("device", ["cpu", "emulator"])
@pytest.mark.parametrize("node", ["example.Absent(x)", "Absent(x)", 'Absent<plugin_version="1">(x)'])
def test_a_missing_plugin_is_named(node, device):
    with pytest.raises(tk.ModelError, match="Absent"):
        run(one_node(node), device=device)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ('example.CustomSigmoid<mode="odd">(x, shift)', r"raised ValueError at sigmoid_plugin.py:\d+: mode must"),
        ("example.CustomSigmoid<slop=1.0>(x, shift)", "no attribute 'slop'; it has mode, bounds, slope"),
        ('example.CustomSigmoid<slope="steep">(x, shift)', "'slope' must be float"),
        ("example.CustomSigmoid(x, x)", "a constant for its input 'shift'"),
        ("example.CustomSigmoid(x)", "needs the input 'shift'"),
        ("example.CustomSigmoid(x, shift, x)", "at most 2 inputs"),
        ('example.CustomSigmoid<plugin_version="2">(x, shift)', "version '2'.*only one with.*version '1'"),
    ],
)
def test_a_failure_names_the_plugin_and_the_node(node, message):
    with pytest.raises(tk.ModelError, match=message) as caught:
        run(one_node(node, shift=np.float32([1])), custom_sigmoid)
    assert "CustomSigmoid" in str(caught.value) and "'mine'" in str(caught.value)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("empty.py", "", "defines no plugin"),
        ("broken.py", "\n1 / 0", "raised ZeroDivisionError at broken.py:2"),
        ("libmine.so.1", "", "compiled.*group_norm_plugin.py"),
        ("absent.py", None, "Can't read"),
    ],
)
def test_a_bad_plugin_file_is_named(tmp_path, name, text, message):
    if text is not None:
        (tmp_path / name).write_text(text)
    with pytest.raises(tk.InputError, match=message):
        run(one_node("Relu(x)"), tmp_path / name)


def test_a_plugin_file_may_be_saved_on_windows(tmp_path):
    text = 'import tensorkiln as tk\r\n@tk.plugin("Scale")\r\ndef größer(net, x):\r\n    return x * 2\r\n'
    (path := tmp_path / "Größer.PY").write_bytes(text.encode("utf-8-sig"))
    np.testing.assert_array_equal(run(one_node("Scale(x)"), path), 2 * X)
