import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import tensorkiln as tk
from tests.runtime.plans import N, numbers, vector
from tests.support import make_model


def engine_of(model, dtype="float32", **options):
    profile = [vector("x", N, dtype)], [vector("y", N, dtype)]
    return tk.Engine.from_onnx(model.SerializeToString(), [profile], **options)


def test_external_weights_travel_in_the_file():
    model = make_model("g (float[N] x) => (float[N] y) { y = Mul(x, w) }", w=numbers(300))
    weight = model.graph.initializer[0]
    contents = weight.raw_data
    onnx.external_data_helper.set_external_data(weight, "weights.bin", 0, len(contents))
    weight.ClearField("raw_data")
    engine, x = tk.load(engine_of(model, external_data={"weights.bin": contents}).to_bytes()), numbers(300)
    assert engine.device == engine.inspect()["device"] == "cpu"
    assert_array_equal(engine.run(x)["y"], x * np.frombuffer(contents, np.float32))
    assert engine.time_kernels() == [] and engine.time_runs(runs=2)["latency"].shape == (2,)
    with pytest.raises(tk.InputError, match="can't run on these inputs"):
        engine.run(numbers(7))


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("bfloat16", ml_dtypes.bfloat16)])
def test_outputs_are_the_callers_own(name, dtype):
    engine = engine_of(make_model(f"g ({name}[N] x) => ({name}[N] y) {{ y = Identity(x) }}"), np.dtype(dtype).name)
    for x in (numbers(8).astype(dtype), numbers(8).astype(dtype)[::2]):
        y = engine.run(x)["y"]
        assert y.dtype == dtype and y.tolist() == x.tolist() and not np.shares_memory(x, y)


def test_raw_host_addresses():
    context = engine_of(make_model("g (float[N] x) => (float[N] y) { y = Neg(x) }")).context()
    x, y = numbers(6), numbers(6)
    assert context.enqueue({"x": x.ctypes.data, "y": y.ctypes.data}, {"x": (6,)}) == {"y": (6,)}
    assert_array_equal(y, -x)


def test_unknown_operator():
    with pytest.raises(tk.ModelError, match="Frobnicate"):
        engine_of(make_model("g (float[N] x) => (float[N] y) { y = Frobnicate(x) }"))
