"""The files in stored/ were written by release 0.1.0, and must open in every later one. Never write them again.

tk.quantize("model.onnx", tk.Calibration("samples.npy", cache="model.cache", tolerance=0.012)).save("quantized.onnx")
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.quantize import pipeline
from tests.quantize.models import grids
from tests.support import random_array, reference, relative_error


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "stored")


@pytest.mark.parametrize("has_data", [False, True])
def test_it_gives_the_network_that_it_gave_then(stored, has_data, monkeypatch):
    monkeypatch.setattr(pipeline, "observe", None)
    data = stored / "samples.npy" if has_data else None
    network = tk.quantize(stored / "model.onnx", tk.Calibration(data, cache=stored / "model.cache", tolerance=0.012))
    assert network.quantization["moved"] == ["head"]
    assert grids(network) == grids(tk.Network(stored / "quantized.onnx"))
    inputs = {"x": random_array(8, 2, 3, 3, seed=1)}
    now, then = (reference(model, inputs)["y"] for model in (network.to_onnx(), stored / "quantized.onnx"))
    assert relative_error(now, then) < 1e-6  # which takes the corrected biases too


def test_it_still_knows_other_weights(stored):
    network = tk.Network(stored / "model.onnx")
    network.replace("z", network.constant(np.ones((6, 3), np.float32)))
    with pytest.raises(tk.InputError, match="other weights"):
        tk.quantize(network, tk.Calibration(cache=stored / "model.cache"))
