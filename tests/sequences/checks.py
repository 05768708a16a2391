"""Compare an engine with ONNX Runtime."""

import numpy as np

import tensorkiln as tk
from tests.support import reference


def build(model, device, **shapes):
    ranges = {name: tk.Range(*size) if isinstance(size, tuple) else size for name, size in shapes.items()}
    return tk.build(model, device=device, shapes=ranges, effort=0, cache_dir=None)


def assert_same(actual, expected, tolerance=2e-5):
    assert list(actual) == list(expected)
    for name, answer in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (answer.dtype, answer.shape), name
        if answer.dtype.kind == "f":
            scale = np.abs(answer[np.isfinite(answer)]).max(initial=1)
            np.testing.assert_allclose(actual[name], answer, rtol=tolerance, atol=tolerance * scale, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], answer, err_msg=name)


def check(model, device, *feeds, tolerance=2e-5, **shapes):
    """One engine for all the feeds. Ranges are (min, opt, max) by dimension name."""
    engine = build(model, device, **shapes)
    for feed in feeds:
        assert_same(engine.run(feed), reference(model, feed), tolerance)
    return engine
