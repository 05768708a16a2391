"""Real models by other people: close to ONNX Runtime in FP32 at every run, and right on real inputs."""

import numpy as np
import onnx
import onnxruntime
import pytest

import tensorkiln as tk
from tests.models.real_models import CASES
from tests.support import relative_error

SLOW_ON_THE_EMULATOR = {"ppocr_en_rec", "silero_vad"}
# One rounding that falls the other way moves a quantized value by a whole step.
QUANTIZED = {"cifar_tinynet_qdq": 0.1}
# A Squeeze without axes keeps the number of boxes, where ONNX Runtime drops it if it is 1.
KEEPS_AN_AXIS = {"blazeface_nms"}
# ONNX Runtime's sigmoid is off by up to this, which is much for an output that is near 0 everywhere.
REFERENCE_NOISE = 2e-7


def runs():
    for name in CASES:
        for precision in ("fp32", "fp16"):
            yield pytest.param(name, precision, "cuda", marks=pytest.mark.gpu)
            yield pytest.param(
                name, precision, "emulator", marks=pytest.mark.slow if name in SLOW_ON_THE_EMULATOR else ()
            )


def fp32_session(path):
    """ONNX Runtime on the model with any FP16 weights, inputs and outputs widened."""
    model = onnx.load(path)
    for weight in model.graph.initializer:
        if weight.data_type == onnx.TensorProto.FLOAT16:
            weight.CopyFrom(onnx.numpy_helper.from_array(widened(onnx.numpy_helper.to_array(weight)), weight.name))
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def widened(array):
    return array.astype(np.float32) if array.dtype == np.float16 else array


@pytest.mark.parametrize(("name", "precision", "device"), list(runs()))
def test_matches_onnx_runtime_and_gives_the_right_answer(name, precision, device, data):
    check, shapes = CASES[name]
    path = data / "onnx" / f"{name}.onnx"
    engine, session = tk.build(path, precision=precision, device=device, shapes=shapes, effort=0), fp32_session(path)
    pairs = {output.name: ([], []) for output in engine.outputs}

    def run(inputs):
        outputs = engine.run(inputs)
        expected = session.run(list(outputs), {key: widened(value) for key, value in inputs.items()})
        for (key, actual), wanted in zip(outputs.items(), expected, strict=True):
            assert actual.shape == ((1, *wanted.shape) if name in KEEPS_AN_AXIS else wanted.shape)
            pairs[key][0].append(actual.ravel())
            pairs[key][1].append(wanted.ravel())
        return outputs

    check(run, data)
    for key, (actual, expected) in pairs.items():
        actual, expected = np.concatenate(actual), np.concatenate(expected)
        if actual.dtype.kind == "f":
            exact = 1e-3 if actual.dtype == np.float16 else 1e-4
            tolerance = 1e-2 if precision == "fp16" else exact
            is_noise = np.abs(actual - expected).max() <= REFERENCE_NOISE
            assert relative_error(actual, expected) <= QUANTIZED.get(name, tolerance) or is_noise, key
        else:
            assert (actual != expected).mean() <= (0.01 if precision == "fp16" else 0), key
