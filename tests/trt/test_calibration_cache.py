"""A calibrator keeps only the bytes of its cache."""

import numpy as np
import pytest

import tensorkiln as tk
import tensorkiln.trt as trt
from tests.quantize.models import linear
from tests.quantize.test_guard import detector
from tests.support import random_array, reference, relative_error
from tests.trt.support import Script, run

X = random_array(8, 16, seed=99) / 2  # within what 80 samples calibrate


class Calibrator(trt.IInt8MinMaxCalibrator):
    def __init__(self, cache=None, batches=10):
        self.cache, self.left = cache, [random_array(8, 16, seed=seed) for seed in range(batches)]

    def get_batch(self, names):
        self.batch = self.left.pop() if self.left else None
        return None if self.batch is None else [self.batch.ctypes.data]

    def read_calibration_cache(self):
        return self.cache

    def write_calibration_cache(self, cache):
        self.cache = bytes(cache)


def script_for(model, calibrator, batch=8):
    script = Script(model)
    script.network.get_input(0).shape = (batch, 16)
    script.config.set_flag(trt.BuilderFlag.INT8)
    script.config.int8_calibrator = calibrator
    return script


def cache_of(model):
    script_for(model, calibrator := Calibrator()).build()
    return calibrator.cache


def tripled():
    network = tk.Network(linear())
    network.replace("a", network.constant(network.tensor("a").value.const_value.numpy() * 3))
    return network.to_onnx()


def test_a_cache_for_other_weights_is_made_again():
    calibrator = Calibrator(before := cache_of(linear()))
    script = script_for(tripled(), calibrator)
    assert relative_error(script.run(x=X)["y"], reference(tripled(), {"x": X})["y"]) < 0.03
    assert "other weights" in script.log.text
    assert calibrator.cache == cache_of(tripled()) != before


def test_without_batches_it_is_an_error_and_the_cache_stays():
    calibrator = Calibrator(before := cache_of(linear()), batches=0)
    text = script_for(tripled(), calibrator).failure()
    assert "other weights" in text and "get_batch gave no batch" in text
    assert calibrator.cache == before


@pytest.mark.parametrize("saved", [bytes, lambda data: data.replace(b"\n", b"\r\n"), lambda data: data.decode()])
def test_a_build_from_the_cache_keeps_the_guards_choices(saved):
    model = detector("MatMul(both, eye)")
    first = script_for(model, calibrator := Calibrator()).build()
    second = script_for(model, Calibrator(saved(calibrator.cache), batches=0)).build()
    assert "head" in second.native.inspect()["quantization"]["moved"]
    np.testing.assert_array_equal(run(second, x=X)["y"], run(first, x=X)["y"])


def test_one_cache_serves_another_batch_size_and_the_native_api(tmp_path):
    cache = cache_of(linear())
    engine = script_for(linear(), Calibrator(cache, batches=0), batch=2).build()
    assert engine.native.inspect()["quantization"]["layers"] == ["first", "second"]
    (tmp_path / "cache").write_bytes(cache)
    tk.quantize(linear(), tk.Calibration(cache=tmp_path / "cache"))
    with pytest.raises(tk.StaleCacheError):
        tk.quantize(tripled(), tk.Calibration(cache=tmp_path / "cache"))


def test_a_cache_without_our_record_is_used_and_not_written():
    lines = cache_of(linear()).splitlines(keepends=True)
    plain = b"".join(line for line in lines if b"TensorKiln" not in line)
    script_for(tripled(), calibrator := Calibrator(plain)).build()
    assert calibrator.cache == plain and len(calibrator.left) == 10


def test_a_calibrator_that_is_not_used_is_reported():
    script = script_for(linear(), Calibrator())
    script.config.clear_flag(trt.BuilderFlag.INT8)
    script.build()
    assert "no effect, since BuilderFlag.INT8 is off" in script.log.text
