"""The limits that docs/deployment.md states. Others are in tests/network and tests/importer."""

import struct
import zlib

import numpy as np
import onnx
import pytest
from onnx import helper

import tensorkiln as tk
from tensorkiln.compiler.graph import constants
from tensorkiln.network import limits
from tests.support import make_model

DEVICES = pytest.mark.parametrize("where", ["cpu", "emulator"])


def nested_branches(depth):
    model = make_model("g (bool c, float[2] x) => (float[2] y) { y = Relu(x) }")
    graph = model.graph
    for level in range(depth):
        node = graph.node[0]
        node.op_type, node.input[0] = "If", "c"
        for side in ("else_branch", "then_branch"):
            graph, result = node.attribute.add(name=side, type=onnx.AttributeProto.GRAPH).g, f"{side}{level}"
            graph.name = result
            graph.node.append(helper.make_node("Relu", ["x"], [result]))
            graph.output.append(helper.make_tensor_value_info(result, onnx.TensorProto.FLOAT, [2]))
    return model


def test_nesting():
    engine = tk.build(nested_branches(limits.DEEPEST_GRAPHS), device="cpu")
    assert engine.run({"c": np.array(True), "x": np.float32([-1, 2])})["y"].tolist() == [0, 2]
    for model in (nested_branches(17), nested_branches(60), nested_branches(60).SerializeToString()):
        with pytest.raises(tk.ModelError, match="nested more than 16"):
            tk.Network(model)


@DEVICES
def test_nodes(where, monkeypatch):
    monkeypatch.setattr(limits, "MOST_NODES", 1)
    with pytest.raises(tk.ModelError, match="up to 1 nodes"):
        tk.build(make_model("g (float[2] x) => (y) { a = Relu(x) y = Neg(a) }"), device=where)


@DEVICES
@pytest.mark.parametrize(
    "graph",
    [
        "g (float[2000000,1000000] x) => (float[?,?] y) { y = Relu(x) }",
        "g (float[1] x) => (float[?,?] y) { y = Expand(x, sizes) }",
        "g (float[1] x) => (float[?,?] y) { c = ConstantOfShape(sizes) y = Add(x, c) }",
    ],
)
def test_tensors(where, graph):
    with pytest.raises(tk.ModelError, match="may have up to 1,099,511,627,776"):
        tk.build(make_model(graph, sizes=[2**31, 2**31]), device=where)


def test_sequences():
    body = "{ s = SplitToSequence(x) y = ConcatFromSequence<axis=0>(s) }"
    with pytest.raises(tk.ModelError, match="up to 65,536 tensors"):
        tk.build(make_model(f"g (float[100000000] x) => (y) {body}"), device="emulator")


def test_a_constant_that_keeps_growing_is_left_to_a_kernel(monkeypatch):
    monkeypatch.setattr(constants, "LARGEST_GROWN", 64)
    doubling = " ".join(f"t{n + 1} = Concat<axis=0>(t{n}, t{n})" for n in range(10))
    model = make_model(f"g (float[1] x) => (y) {{ {doubling} y = Add(x, t10) }}", t0=np.float32([1, 2]))
    engine = tk.build(model, device="emulator")
    assert engine.inspect()["weight_bytes"] <= 1024
    assert engine.run(np.float32([1]))["y"].tolist() == [2, 3] * 1024


def test_pixels():
    cv2 = pytest.importorskip("cv2")
    data = bytearray(cv2.imencode(".png", np.zeros((4, 4, 3), np.uint8))[1])
    data[16:24] = struct.pack(">II", 32768, 32769)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(tk.InputError, match="too large"):
        tk.preprocess(bytes(data), tk.ImageInput("rgb"), (1, 3, 8, 8))
