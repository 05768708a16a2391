"""Local functions, and what the importer says about models that it can't take."""

import numpy as np
import onnx
import onnx.parser
import pytest

import tensorkiln as tk
from tensorkiln.compiler.importer import import_model
from tensorkiln.plan.program import TensorSpec
from tests.importer.support import assert_matches, model_of
from tests.support import random_array

HEADER = '<ir_version: 10, opset_import: ["": 20, "local": 1, "acme": 1]>'
FUNCTION = '<domain: "local", opset_import: ["": 20, "local": 1, "acme": 1]>'


def refusal(model):
    with pytest.raises(tk.ModelError) as caught:
        tk.build(model, device="emulator")
    return str(caught.value)


def test_local_functions_nest_and_take_attributes_and_defaults(device):
    model = onnx.parser.parse_model(f"""{HEADER}
        g (float[3,4] x) => (float[3,4] y) {{ a = local.Twice<slope=0.5>(x)  y = local.Leak(a) }}
        {FUNCTION} Twice <slope> (x) => (y) {{ a = local.Leak<slope: float = @slope>(x)  y = Add(a, a) }}
        {FUNCTION} Leak <slope: float = 0.25> (x) => (y) {{ y = LeakyRelu<alpha: float = @slope>(x) }}
    """)
    x = random_array(3, 4)
    y = tk.build(model, device=device, effort=0).run(x)["y"]
    np.testing.assert_allclose(y, np.where(x < 0, x * 0.25, x * 2), 1e-6)


def test_all_unsupported_operators_come_in_one_message():
    message = refusal(
        onnx.parser.parse_model(f"""{HEADER}
        g (float[2] x, bool c) => (float[2] y) {{
            [first] a = acme.Frobnicate(x)
            b = local.Wrapper(a)
            y = If(c) <then_branch = t () => (float[2] u) {{ [inner] u = Imagined(b) }},
                       else_branch = e () => (float[2] v) {{ v = Relu(b) }}>
        }}
        {FUNCTION} Wrapper (x) => (y) {{ [hidden] y = acme.Twiddle(x) }}
    """)
    )
    for part in ("acme::Frobnicate (node 'first')", "Imagined (node 'inner')", "acme::Twiddle (node 'hidden')"):
        assert part in message


def test_a_function_that_calls_itself_is_refused():
    text = f"{HEADER} g (float[2] x) => (float[2] y) {{ y = local.F(x) }} {FUNCTION} F (x) => (y) {{ y = local.F(x) }}"
    assert "nested more than" in refusal(onnx.parser.parse_model(text))


def test_functions_that_double_at_each_level_are_refused_at_once():
    levels = [f"{FUNCTION} F{n} (x) => (y) {{ a = local.F{n + 1}(x) y = local.F{n + 1}(a) }}" for n in range(40)]
    last = f"{FUNCTION} F40 (x) => (y) {{ y = Relu(x) }}"
    text = f"{HEADER} g (float[2] x) => (float[2] y) {{ y = local.F0(x) }} {' '.join(levels)} {last}"
    assert "2,000,000 nodes" in refusal(onnx.parser.parse_model(text))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Relu<leak=1>(x)", "the attribute 'leak' is not supported"),
        ('y = Pad<mode="symmetric">(x, p)', "mode='symmetric' is not supported"),
        ("y = Softmax<axis=4>(x)", "axis 4 is out of range"),
        ("y = Add(x, p)", "float32 and int64"),
        ("y = Reshape(x, p)", "must be equal"),
        ("y = MaxPool<kernel_shape=[9]>(x)", "must be at least 1"),
        ("y = Concat(x, x)", "'axis'"),
        ("y = DepthToSpace<blocksize=2>(x)", "invalid"),
        ("y = Gather(x, p)", "out of"),
    ],
)
def test_errors_name_the_node_and_the_cause(body, cause):
    model = model_of(f"[culprit] {body}", "float[1,3,4] x", p=[1, 1, 5, 1, 1, 1])
    with pytest.raises(tk.Error, match=cause) as caught:
        tk.build(model, device="emulator").run(random_array(1, 3, 4))
    assert "'culprit'" in str(caught.value)


def test_extra_operators_get_attributes_and_the_model_stays_as_it_was():
    text = f"{HEADER} g (float[2] x) => (float[2] y) {{ y = acme.Scale<by=3.0>(x) }}"
    network = tk.Network(onnx.parser.parse_model(text))
    before = network.fingerprint()
    graph = import_model(network.model, (TensorSpec("x", "float32", (2,)),), {("acme", "Scale"): lambda x, by: x * by})
    assert graph.outputs[0].inputs[1].value == 3
    assert network.fingerprint() == before


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, "a = Slice<starts=[1], ends=[4], axes=[2]>(x) b = Unsqueeze<axes=[0]>(a) y = Softmax(b)"),
        (7, "a = Pad<pads=[0,0,1,2,0,0,3,4], value=2.0>(x) b, y = Split<axis=1, split=[1,3]>(a)"),
        (9, "a = Clip<min=-0.5>(x) b = ReduceSum<axes=[1]>(a) y = Squeeze<axes=[1]>(b)"),
        (10, "y = Resize(x, s)"),
        (10, 'y = Resize<mode="linear">(x, s)'),
        (11, "y = Hardmax<axis=2>(x)"),
    ],
)
def test_older_opsets(opset, body, device):
    model = model_of(body, "float[2,4,5,7] x", opset, s=[1, 1, 1.5, 0.6])
    assert_matches(tk.build(model, device=device, effort=0), model, {"x": random_array(2, 4, 5, 7)})
