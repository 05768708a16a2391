from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

import tensorkiln as tk
from tests.quantize.models import checked, error_of, grids, readers_in_8_bits, residual, unguarded, weights
from tests.support import make_model, random_array, reference, relative_error

X, FRESH = random_array(64, 3, 8, 8), random_array(4, 3, 8, 8, seed=1)


def test_the_gpu_stores_each_tensor_once_and_leaves_epilogues_in_floats():
    network = tk.quantize(residual(), X)
    found = grids(network)
    assert set(found) == {"x", "r0", "p", "r1", "f"}
    assert found["r0"] == found["p"] and found["r1"][1] == -128
    assert readers_in_8_bits(network) == {"stem", "pool", "main1", "shortcut", "main2", "sum2", "head"}
    assert "BatchNormalization" not in {node.op_type for node in network.model.graph}
    assert network.quantization["share"] == pytest.approx(1 - 2304 / (27648 + 2 * 36864 + 4096 + 2304 + 2560))


@pytest.mark.parametrize("symmetric", [False, True])
def test_on_the_cpu_every_layer_is_an_integer_kernel(tmp_path, symmetric):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    engine = tk.build(residual(), precision="int8", device="cpu", calibration=tk.Calibration(X, symmetric=symmetric))
    onnxruntime.InferenceSession(engine.plan.model, options)
    counts = Counter(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)
    assert (counts["QLinearConv"], counts["QLinearAdd"], counts["QGemm"]) == (5, 2, 1)
    assert symmetric or (counts["Relu"], counts["QuantizeLinear"]) == (0, 1)


@pytest.mark.parametrize(("precision", "limit"), [("int8", 0.04), ("fp8", 0.12)])
def test_an_engine_computes_its_qdq_graph(any_device, precision, limit):
    options = {"precision": precision, "device": any_device, "shapes": {"N": 4}, "calibration": X}
    engine = tk.build(residual(), effort=0, **options)
    actual, report = engine.run(FRESH)["y"], engine.inspect()
    assert report["precision"] == precision and report["quantization"]["moved"] == []
    assert 0.004 < relative_error(actual, reference(residual(), {"x": FRESH})["y"]) < limit
    written = reference(checked(tk.quantize(residual(), **options)), {"x": FRESH})["y"]
    assert relative_error(actual, written) < limit / 3


def test_a_saved_network_builds_without_calibration(tmp_path):
    tk.quantize(residual(), X, device="cpu").save(tmp_path / "int8.onnx")
    engine = tk.build(tmp_path / "int8.onnx", precision="int8", device="cpu")
    assert engine.inspect()["quantization"] == {"checked": False}
    assert relative_error(engine.run(FRESH)["y"], reference(residual(), {"x": FRESH})["y"]) < 0.04


def test_symmetric_and_per_tensor():
    network = tk.quantize(residual(), tk.Calibration(X, symmetric=True, per_channel=False))
    assert {zero for _, zero in grids(network).values()} == {0}
    assert {node.inputs[1].const_value.size for node in network.model.graph if node.op_type == "DequantizeLinear"} == {
        1
    }
    assert error_of(tk.quantize(residual(), X), residual(), FRESH) < error_of(network, residual(), FRESH) < 0.07


def test_a_pinned_layer_keeps_its_float_weights_on_the_cpu():
    graph = """g (float[N,3,8,8] x) => (float[N,2,8,8] y) {
        a = Conv(x, w)
        [pinned] b = Conv(a, uneven)
        y = Conv(b, last)
    }"""
    scales = np.float32([1, 1e3]).reshape(2, 1, 1, 1)
    model = make_model(graph, w=weights(4, 3, 1, 1), uneven=weights(2, 4, 1, 1) * scales, last=weights(2, 2, 1, 1))
    options = {"precision": "int8", "device": "cpu", "layer_precisions": {"pinned": "fp32"}, "calibration": X}
    written = reference(checked(tk.quantize(model, **options)), {"x": FRESH})["y"]
    engine = tk.build(model, **options)
    assert "pinned" not in engine.inspect()["quantization"]["layers"]
    assert relative_error(engine.run(FRESH)["y"], written) < 1e-3


@pytest.mark.parametrize(("gain", "is_shared"), [(1.2, True), (20, False)])
def test_concat_has_one_scale_where_ranges_allow(gain, is_shared):
    graph = """g (float[N,3,8,8] x) => (float[N,4,8,8] y) {
        a = Conv(x, wa)
        b = Conv(a, wb)
        c = Concat<axis=1>(a, b)
        y = Conv(c, wc)
    }"""
    scaled = np.eye(4, dtype=np.float32).reshape(4, 4, 1, 1) * np.float32(gain)
    found = grids(tk.quantize(make_model(graph, wa=weights(4, 3, 1, 1), wb=scaled, wc=weights(4, 8, 1, 1)), X))
    assert found["b"] == found["c"]
    assert (found["a"] == found["c"]) == is_shared


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize(
    ("layer", "shape", "rank"),
    [
        ("y = Conv<group=2>(x, w)", (8, 32, 1, 1), ",1,1"),
        ("y = MatMul(x, w)", (64, 8), ""),
        ("p = MatMul(x, w)\n y = Add(b, p)", (64, 8), ""),
        ("t = Transpose(w)\n y = Gemm(x, t, b)", (8, 64), ""),
    ],
)
def test_bias_correction_removes_the_mean_error_of_rounded_weights(layer, shape, rank, device):
    model = make_model(
        f"g (float[N,64{rank}] x) => (float[N,8{rank}] y) {{ {layer} }}", w=weights(*shape), b=random_array(8)
    )
    x = (10 + random_array(300, 64)).reshape(300, 64, *shape[2:])

    def mean_error(calibration):
        actual = reference(checked(tk.quantize(model, calibration, device=device)), {"x": x})["y"]
        return np.abs((actual - reference(model, {"x": x})["y"]).mean(0)).mean()

    assert mean_error(unguarded(x)) < mean_error(unguarded(ranges={"x": (0, 15)})) / 5


def test_no_levels_are_spent_far_below_a_silus_knee():
    graph = "g (float[N,3,8,8] x) => (float[N,2,8,8] y) { c = Conv(x, w, b)\n s = Sigmoid(c)\n y = Mul(c, s) }"
    model = make_model(graph, w=weights(2, 3, 1, 1), b=np.float32([0, -500]))
    assert error_of(tk.quantize(model, unguarded(X), device="cpu"), model, FRESH) < 0.06


def test_a_dead_channel_keeps_its_bias_on_the_cpu():
    graph = "g (float[N,3,8,8] x) => (float[N,2,8,8] y) { c = Conv(x, w, b)\n y = Neg(c) }"
    model = make_model(graph, w=weights(2, 3, 1, 1) * np.float32([1, 1e-12]).reshape(2, 1, 1, 1), b=np.float32([0, 2]))
    actual = tk.build(model, precision="int8", device="cpu", calibration=unguarded(X)).run(FRESH)["y"]
    np.testing.assert_allclose(actual[:, 1], -2, atol=0.05)


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("opset", "resize"), [(9, "Upsample"), (10, "Resize")])
def test_an_old_opset_keeps_its_meaning(opset, resize, mode, precision):
    graph = f"""g (float[N,3,8,8] x) => (float[N,4,24,24] y) {{
        c = Conv(x, w)
        u = {resize}<mode="{mode}">(c, s)
        y = Softmax(u)
    }}"""
    model = make_model(graph, opset=opset, w=weights(4, 3, 1, 1), s=np.float32([1, 1, 3, 3]))
    assert 0 < error_of(tk.quantize(model, unguarded(X), precision=precision), model, FRESH) < 0.1


def test_an_fp16_model_keeps_its_inputs_and_outputs(any_device):
    graph = "g (float16[N,3,8,8] x) => (float16[N,4,8,8] y) { c = Conv(x, w)\n y = Relu(c) }"
    model, x = make_model(graph, opset=11, w=weights(4, 3, 1, 1).astype(np.float16)), FRESH.astype(np.float16)
    actual = tk.build(model, precision="int8", device=any_device, calibration=X, effort=0).run(x)["y"]
    assert actual.dtype == np.float16
    assert 0.003 < relative_error(actual, reference(model, {"x": x})["y"]) < 0.03


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_a_transformers_blocks_need_no_more_kernels_than_in_fp16(device, precision):
    network = tk.Network()
    x = network.input("x", shape=(2, 16, 64))
    for seed in range(2):
        normed = network.op("LayerNormalization", x, 1 + random_array(64, seed=seed) / 8)
        hidden = network.op("Gelu", normed @ weights(64, 128, seed=seed) + random_array(128))
        x = x + hidden @ weights(128, 64, seed=seed)
    network.output(x)
    options = {"device": device, "effort": 0}
    fp16 = tk.build(network, precision="fp16", **options).inspect()["kernels"]
    narrow = tk.build(network, precision=precision, calibration=random_array(20, 16, 64), **options).inspect()[
        "kernels"
    ]
    assert len(narrow) <= len(fp16)
    assert [kernel["precision"] for kernel in narrow if kernel["name"].startswith("matmul")] == [precision] * 4
