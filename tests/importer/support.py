"""Small models with open sizes, compared with ONNX Runtime."""

import numpy as np
import onnx

import tensorkiln as tk
from tests.support import make_model, random_array, reference


def model_of(body, inputs="float[N,4,H,W] x", opset=20, **constants):
    """A model whose output is `y`. Lists and numbers become int64 or float32 weights."""
    arrays = {name: _weight(value) for name, value in constants.items()}
    model = make_model(f"g ({inputs}) => (y) {{ {body} }}", opset=opset, **arrays)
    model.graph.output[0].CopyFrom(onnx.helper.make_empty_tensor_value_info("y"))
    return model


def _weight(value):
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype == np.float64 and not isinstance(value, np.ndarray) else array


def feeds_for(model, sizes, seed=0):
    feeds = {}
    for place, value in enumerate(model.graph.input):
        kind = value.type.tensor_type
        shape = [sizes[dim.dim_param] if dim.dim_param else dim.dim_value for dim in kind.shape.dim]
        dtype, values = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type), random_array(*shape, seed=seed + place)
        feeds[value.name] = values.astype(dtype) if dtype.kind == "f" else (values * 60).astype(np.int64).astype(dtype)
    return feeds


def assert_matches(engine, model, feeds, tolerance=1e-5):
    actual, expected = engine.run(feeds)["y"], reference(model, feeds)["y"]
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, tolerance, tolerance * np.abs(expected).max(initial=1))
    else:
        np.testing.assert_array_equal(actual, expected)


def check_at(model, device, *all_sizes, tolerance=1e-5):
    """Build one engine whose ranges span `all_sizes`, and compare it at each of them."""
    names = {dim.dim_param for value in model.graph.input for dim in value.type.tensor_type.shape.dim} - {""}
    spans = {name: sorted(sizes[name] for sizes in all_sizes) for name in names}
    shapes = {name: tk.Range(span[0], span[len(span) // 2], span[-1]) for name, span in spans.items()}
    engine = tk.build(model, device=device, shapes=shapes, effort=0)
    for sizes in all_sizes:
        assert_matches(engine, model, feeds_for(model, sizes), tolerance)
    return engine
