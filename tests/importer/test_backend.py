import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tensorkiln import backend
from tests.importer.support import model_of
from tests.support import random_array


def test_runs_follow_new_shapes_and_new_axes(device):
    prepared = backend.prepare(model_of("y = ReduceSum(x, axes)", "float[M,N] x, int64[1] axes"), device, effort=0)
    for shape, axis in [((3, 5), 0), ((3, 5), 1), ((6, 2), 1)]:
        x = random_array(*shape)
        outputs = prepared.run([x, np.array([axis])])
        assert outputs["y"] is outputs[0]
        np.testing.assert_allclose(outputs[0], x.sum(axis, keepdims=True), atol=1e-5)


def test_one_node(device):
    x = random_array(2, 3)
    (y,) = backend.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [x], device)
    np.testing.assert_array_equal(y, -x)


def test_wrong_inputs_and_devices():
    prepared = backend.prepare(model_of("y = Relu(x)"), "EMULATOR")
    with pytest.raises(tk.InputError, match=r"\['x'\]"):
        prepared.run({"z": random_array(1)})
    assert backend.supports_device("CPU")
    assert not backend.supports_device("abacus")
