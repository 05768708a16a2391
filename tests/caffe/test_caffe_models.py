"""Real Caffe models."""

import subprocess
import sys

import numpy as np
import pytest

import tensorkiln as tk
from tests.caffe.models import detections, opencv_outputs
from tests.conftest import ROOT
from tests.support import reference, relative_error

Image = pytest.importorskip("PIL.Image")

MNIST_FILES = ("mnist.prototxt", "mnist.caffemodel", "mnist_mean.binaryproto")
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def mnist(data):
    return tk.from_caffe(*(data / "caffe/mnist" / name for name in MNIST_FILES))


def astronaut(data, width, height):
    photo = Image.open(data / "images/photos/astronaut.png").resize((width, height))
    return np.asarray(photo, np.float32).transpose(2, 0, 1)[None].copy()


def two_qr_codes():
    """Random modules with the three finder squares, which is all that a detector looks at."""
    code = np.random.default_rng(0).integers(0, 2, (25, 25))
    rings = np.maximum(*np.abs(np.mgrid[-3:5, -3:5]))
    for corner in (code, code[::-1], code[:, ::-1]):
        corner[:8, :8] = np.isin(rings, (2, 4))
    pages = np.ones((2, 1, 320, 384), np.float32)
    pages[0, 0, 150:275, 40:165] = pages[1, 0, 30:155, 200:325] = np.kron(code, np.ones((5, 5)))
    return pages


INPUTS = {
    "lenet_v1/lenet": lambda data: np.load(data / "images/mnist_test.npz")["images"][:3, None] / np.float32(256),
    "mtcnn/det1": lambda data: astronaut(data, 45, 32) / 128 - 1,
    "mtcnn/det2": lambda data: astronaut(data, 24, 24) / 128 - 1,
    "retinaface/mnet-deconv-0517": lambda data: astronaut(data, 200, 168),
    "ssd_qrcode/detect": lambda data: two_qr_codes(),
}


def load(data, name):
    files = [(data / f"caffe/{name}.{suffix}").read_bytes() for suffix in ("prototxt", "caffemodel")]
    return files, tk.from_caffe(*files), INPUTS[name](data)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_mnist_reads_all_ten_digits(data, any_device, precision):
    digits = np.float32([Image.open(data / f"caffe/mnist/{digit}.pgm") for digit in range(10)])[:, None]
    engine = tk.build(mnist(data), device=any_device, precision=precision, shapes={"batch": 10})
    assert engine.run(digits)["prob"].argmax(1).tolist() == list(range(10))


@pytest.mark.parametrize(("precision", "least"), [("fp32", 0.99), ("fp16", 0.99), ("int8", 0.988)])
@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_mnist_scores_99_percent(data, device, precision, least):
    test_set = np.load(data / "images/mnist_test.npz")
    batches = (255 - test_set["images"]).astype(np.float32).reshape(-1, 1000, 1, 28, 28)
    calibration = batches[0, :200] if precision == "int8" else None
    shapes = {"batch": tk.Range(1, 1000, 1000)}
    engine = tk.build(mnist(data), device=device, precision=precision, shapes=shapes, calibration=calibration, effort=0)
    assert precision != "int8" or engine.inspect()["quantization"]["share"] > 0.8
    answers = np.concatenate([engine.run(batch)["prob"].argmax(1) for batch in batches])
    assert np.mean(answers == test_set["labels"]) >= least


@pytest.mark.parametrize("name", INPUTS)
def test_model_matches_opencv(data, name):
    files, network, x = load(data, name)
    outputs = tk.build(network, device="cpu", shapes={"data": x.shape}).run(x)
    for blob, expected in opencv_outputs(*files, x, list(outputs)).items():
        if blob == "detection_output":
            expected = detections(expected)[None, None]
            assert set(expected[0, 0, :, 0]) == {0, 1}, "a code is found in each image"
        assert relative_error(outputs[blob], expected) < 1e-4, blob


@pytest.mark.parametrize("name", INPUTS)
def test_model_compiles(data, name, device):
    _, network, x = load(data, name)
    outputs = tk.build(network, device=device, shapes={"data": x.shape}, effort=0).run(x)
    for blob, expected in reference(network.to_onnx(), {"data": x}).items():
        assert relative_error(outputs[blob], expected) < 1e-4, blob


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_the_mnist_example(data, precision):
    command = [
        sys.executable,
        ROOT / "examples/mnist.py",
        data / "caffe/mnist",
        "--digit",
        "7",
        "--precision",
        precision,
    ]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert len(lines) == 28 + 10 + 1
    assert lines[-1] == "It is a 7."
