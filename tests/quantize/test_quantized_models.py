"""Models that come quantized, and real ones that are quantized here."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tests.quantize.models import checked, residual, weights
from tests.support import make_model, random_array, reference, relative_error


def assert_matches(model, feed, device, limit):
    shapes = {name: array.shape for name, array in feed.items()}
    actual = tk.build(model, device=device, shapes=shapes, effort=0).run(feed)
    for name, expected in reference(model, feed).items():
        assert relative_error(actual[name], expected) <= limit


@pytest.mark.parametrize(("precision", "limit"), [(None, 0.4), ("int8", 3)])
def test_a_real_qdq_model_with_zero_points(data, device, precision, limit):
    """The limit is the mean distance in steps of the output's own quantization, since one flipped rounding flips more.

    "int8" stores floats in FP16. Rounding just the input to FP16 moves ONNX Runtime's outputs by over a step too.
    """
    path, x = data / "onnx" / "cifar_tinynet_qdq.onnx", random_array(12, 3, 32, 32)
    actual = tk.build(path, device=device, precision=precision, shapes={"input": x.shape}, effort=0).run(x)["output"]
    expected = reference(path, {"input": x})["output"]
    steps = np.abs(actual - expected) / np.diff(np.unique(expected)).min()
    assert steps.mean() <= limit and steps.max() <= 6 + 6 * limit


def test_onnx_runtimes_dynamic_quantizer(tmp_path, device):
    from onnxruntime import quantization

    onnx.save(residual(), tmp_path / "float.onnx")
    quantization.quantize_dynamic(
        tmp_path / "float.onnx", tmp_path / "dynamic.onnx", weight_type=quantization.QuantType.QUInt8
    )
    operators = {node.op_type for node in onnx.load(tmp_path / "dynamic.onnx").graph.node}
    assert {"DynamicQuantizeLinear", "ConvInteger", "MatMulInteger"} <= operators
    assert_matches(tmp_path / "dynamic.onnx", {"x": random_array(2, 3, 8, 8)}, device, 0.005)


def test_int4_weights_in_blocks(device):
    graph = (
        "g (float[3,64] x) => (float[3,8] y) { w = DequantizeLinear<axis=0, block_size=16>(q, s)\n y = MatMul(x, w) }"
    )
    levels = np.random.default_rng(0).integers(-8, 8, (64, 8)).astype(ml_dtypes.int4)
    model = make_model(graph, opset=21, q=levels, s=np.abs(weights(4, 8)))
    assert_matches(model, {"x": random_array(3, 64)}, device, 1e-5)


def test_the_cpu_sums_large_products_exactly():
    graph = "g (uint8[4,64] a) => (int32[4,16] y) { y = MatMulInteger(a, b) }"
    engine = tk.build(make_model(graph, b=np.full((64, 16), -128, np.int8)), device="cpu")
    assert (engine.run(np.full((4, 64), 255, np.uint8))["y"] == -64 * 255 * 128).all()


def test_mnist_keeps_its_accuracy(data):
    with np.load(data / "images" / "mnist_test.npz") as digits:
        images, labels = (digits["images"][:1200, None] / 255).astype(np.float32), digits["labels"][:1200]
    engine = tk.build(data / "onnx" / "mnist_cntk.onnx", precision="int8", device="cpu", calibration=images[:200])
    answers = [engine.run(image[None])["Plus214_Output_0"].argmax() for image in images[200:]]
    assert np.mean(answers == labels[200:]) > 0.975 and engine.inspect()["quantization"]["share"] == 1


def test_a_caffe_model_builds_from_tensorrts_cache_alone(data, any_device):
    folder, images = data / "caffe" / "retinaface", tk.ImageInput("rgb", scale=1)
    network = tk.from_caffe(folder / "mnet-deconv-0517.prototxt", folder / "mnet-deconv-0517.caffemodel")
    calibration = tk.Calibration(cache=data / "calibration" / "retinaface.cache")
    options = {"device": any_device, "preprocess": images, "effort": 0}
    engine = tk.build(network, precision="int8", calibration=calibration, **options)
    assert engine.inspect()["quantization"]["share"] > 0.9
    photo, name = data / "images" / "photos" / "astronaut.png", "face_rpn_cls_prob_reshape_stride16"
    actual, expected = (each.run(photo)[name][:, 2:] for each in (engine, tk.build(network, **options)))
    assert actual.max() > 0.95 and np.abs(actual - expected).mean() < 0.002
    with pytest.raises(tk.InputError, match="another model"):
        tk.quantize(data / "onnx" / "yolox_nano.onnx", tk.Calibration(cache=data / "calibration/yolov5_qat2ptq.cache"))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize(
    ("name", "images"),
    [
        ("yolox_nano", tk.ImageInput("bgr", pad=114, scale=1)),
        ("squeezenet_fp16", tk.ImageInput("bgr", resize="crop", scale=1, mean=(104, 117, 123))),
    ],
)
def test_the_gpu_agrees_with_onnx_runtime_on_a_real_qdq_graph(data, name, images, precision):
    """One flipped rounding flips others after it, so two right runs differ by a part of the quantization's error."""
    path, photos = data / "onnx" / f"{name}.onnx", tk.image_files(data / "images" / "imagenet")
    network = tk.quantize(path, tk.Calibration(photos[:16], tolerance=None), precision=precision, preprocess=images)
    engine, model = tk.build(network, precision=precision, device="cuda", effort=0), checked(network)
    port, output = engine.inputs[0], engine.outputs[0].name
    feeds = [{port.name: tk.preprocess(photo, images, port.shape, port.dtype)[0]} for photo in photos[20:36]]
    runs = (engine.run, lambda feed: reference(model, feed), lambda feed: reference(path, feed))
    actual, written, exact = ([run(feed)[output] for feed in feeds] for run in runs)
    assert relative_error(actual, exact) < 1.3 * relative_error(written, exact)
    assert relative_error(actual, written) < 1.2 * relative_error(written, exact)
