"""Small models and reference answers for tests."""

import os

import numpy as np
import onnx
import onnx.parser
import onnxruntime


def make_model(graph, /, *, opset=20, **initializers):
    """A model from one graph in ONNX's text syntax, with NumPy arrays as its weights.

    make_model("g (float[N,4] x) => (float[N,4] y) { y = Mul(x, w) }", w=np.float32(2))
    """
    imports = [onnx.helper.make_opsetid("", opset)]
    model = onnx.helper.make_model(onnx.parser.parse_graph(graph), opset_imports=imports)
    model.ir_version = max(7, onnx.helper.find_min_ir_version_for(imports))
    for name, value in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def reference(model, inputs):
    """ONNX Runtime's outputs by name, unoptimized, for a ModelProto, bytes or a path."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else os.fspath(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, dict(inputs)), strict=True))


def relative_error(actual, expected):
    """The L2 norm of the difference over that of `expected`. Any NaN gives NaN, which passes no `<=`."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape, f"shape {actual.shape}, expected {expected.shape}"
    return float(np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30))


def random_array(*shape, seed=0, dtype=np.float32):
    """Normally distributed values."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)
