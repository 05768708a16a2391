import struct

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.quantize import pipeline
from tensorkiln.quantize.cache_file import parse_cache
from tests.quantize.models import error_of, grids, linear, unguarded
from tests.support import random_array, reference, relative_error

X = np.random.default_rng(0).random((40, 16), np.float32)


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "model.cache"


def tensorrt_cache(path, **magnitudes):
    lines = (f"{name}: {struct.pack('>f', magnitude / 127).hex()}\n" for name, magnitude in magnitudes.items())
    path.write_text("TRT-8600-EntropyCalibration2\n" + "".join(lines))
    return path.read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_the_format(cache, encoding, end):
    lines = ["TRT-5102-EntropyCalibration2", "层 a:0: 3C010A14", "(Unnamed Layer* 3) [Scale]_output: 3c010a14", ""]
    spans = parse_cache(end.join(lines).encode(encoding), cache)
    assert spans == {"层 a:0": pytest.approx((-127 * 0.00787594, 127 * 0.00787594))}


@pytest.mark.parametrize(("name", "count"), [("retinaface", 163), ("yolov5_qat2ptq", 197)])
def test_real_caches_parse(data, name, count):
    path = data / "calibration" / f"{name}.cache"
    spans = parse_cache(path.read_bytes(), path)
    assert len(spans) == count
    assert parse_cache(path.read_bytes().replace(b"\n", b"\r\n"), path) == spans


@pytest.mark.parametrize("text", ["notes", "TRT-8600-X\nx 3c010a14", "TRT-8600-X\nx: 3c01", "TRT-8600-X\nx: bc010a14"])
def test_another_file_is_refused_and_kept(cache, text):
    cache.write_text(text)
    with pytest.raises(tk.InputError, match="cache"):
        tk.quantize(linear(), tk.Calibration(X, cache=cache))
    assert cache.read_text() == text


def test_our_cache_gives_the_same_network_with_or_without_data(cache, monkeypatch):
    first = tk.quantize(linear(), tk.Calibration(X, cache=cache, tolerance=0.004))
    assert first.quantization["moved"]
    assert parse_cache(cache.read_bytes(), cache)["x"][1] == pytest.approx(1, abs=0.01)
    monkeypatch.setattr(pipeline, "observe", None)
    for data in (None, X[::-1]):
        again = tk.quantize(linear(), tk.Calibration(data, cache=cache, tolerance=0.004))
        assert again.fingerprint() == first.fingerprint()


@pytest.mark.parametrize("is_ours", [True, False])
@pytest.mark.parametrize(("before", "after"), [(1, 255), (255, 1)])
def test_a_cache_for_other_data_is_not_used(cache, is_ours, before, after):
    tk.quantize(linear(), tk.Calibration(X * before, cache=cache))
    written = cache.read_bytes()
    if not is_ours:
        cache.with_name("model.cache.tensorkiln.json").unlink()
    network = tk.quantize(linear(), tk.Calibration(X * after, cache=cache))
    assert network.quantization["layers"] == ["first", "second"]
    assert error_of(network, linear(), X * after) < 0.03
    assert (cache.read_bytes() != written) == is_ours


def test_a_cache_for_other_weights_or_another_model_is_refused(cache):
    tk.quantize(linear(), tk.Calibration(X, cache=cache))
    with pytest.raises(tk.InputError, match="other weights"):
        tk.quantize(linear(seed=1), tk.Calibration(cache=cache))
    tensorrt_cache(cache, x=1, conv1=2, conv2=3, prob=1)
    with pytest.raises(tk.InputError, match="another model"):
        tk.quantize(linear(), tk.Calibration(cache=cache))
    with pytest.raises(tk.InputError, match="missing"):
        tk.quantize(linear(), tk.Calibration(cache=cache.with_name("none")))


def test_tensorrts_cache_is_used_and_never_overwritten(cache, caplog):
    written = tensorrt_cache(cache, x=1.27, h=3, y=3)
    alone = tk.quantize(linear(), tk.Calibration(cache=cache))
    assert grids(alone) == {"x": (pytest.approx(0.01), 0)}
    assert "1 tensors have no range" in caplog.text and "unchecked" in caplog.text
    with_data = grids(tk.quantize(linear(), tk.Calibration(X, cache=cache)))
    assert with_data["x"] == grids(alone)["x"] and "r" in with_data
    assert [path.read_bytes() for path in cache.parent.iterdir()] == [written]


def test_the_engine_cache_follows_the_data_and_the_calibration_cache(cache, tmp_path):
    def build(calibration):
        return tk.build(
            linear(), precision="int8", device="cpu", calibration=calibration, cache_dir=tmp_path / "engines"
        )

    def engines():
        return len(tk.Cache(tmp_path / "engines").entries())

    for factor in (1, 255, 1):
        x = random_array(4, 16).clip(0, 1) * factor
        actual = build(iter([X * factor])).run(x)["y"]
        assert relative_error(actual, reference(linear(), {"x": x})["y"]) < 0.03
    assert engines() == 2
    for _ in range(2):
        build(unguarded(X, cache=cache))
        build(unguarded(X, cache=cache))
        cache.unlink()  # it is written again, though the engine is cached
    assert engines() == 3
    for magnitude in (1, 2):
        tensorrt_cache(cache, x=magnitude, r=3)
        build(tk.Calibration(cache=cache))
    assert engines() == 5
