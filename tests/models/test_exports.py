"""Real architectures, as PyTorch's two exporters spell them, against ONNX Runtime."""

import functools

import numpy as np
import onnxruntime
import pytest

import tensorkiln as tk

for package in ("torch", "torchvision", "transformers", "onnxscript"):
    pytest.importorskip(package)

from benchmarks.exports import EXPORTERS, export  # noqa: E402
from benchmarks.models import MODELS  # noqa: E402

pytestmark = pytest.mark.slow

NAMES = ["bert", "vit", "gpt2", "efficientnet_b0", "convnext", "swin", "detr", "unet", "whisper_encoder"]
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def make(name, exporter, small=True, open_sizes=False):
        model = MODELS[name]
        path = tmp_path_factory.mktemp(name) / "model.onnx"
        return export(model, model.network(small), model.sample(2, small), path, exporter, open_sizes)

    return make


def assert_matches(engine, path, sample, tolerance):
    inputs = {name: tensor.numpy() for name, tensor in sample.items()}
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    outputs = engine.run(inputs)
    assert list(outputs) == [output.name for output in session.get_outputs()]
    for (name, output), expected in zip(outputs.items(), session.run(None, inputs), strict=True):
        assert (output.shape, output.dtype) == (expected.shape, expected.dtype), name
        assert np.linalg.norm(output - expected) / np.linalg.norm(expected) <= tolerance, name


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("name", NAMES)
def test_static_export(exported, name, exporter, precision, device):
    path = exported(name, exporter)
    engine = tk.build(path, precision=precision, device=device, effort=0)
    assert_matches(engine, path, MODELS[name].sample(2, small=True, seed=7), TOLERANCES[precision])


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("name", NAMES)
def test_one_engine_serves_sizes_that_the_export_never_saw(exported, name, exporter, precision, device):
    path = exported(name, exporter, open_sizes=True)
    shapes, lengths = {"batch": tk.Range(1, 2, 4)}, (None, None)
    if "input_ids" in MODELS[name].inputs:
        shapes["sequence"], lengths = tk.Range(2, 16, 48), (5, 37)
    engine = tk.build(path, precision=precision, device=device, shapes=shapes, effort=0)
    for batch, length in zip((1, 3), lengths, strict=True):
        assert_matches(engine, path, MODELS[name].sample(batch, True, length, seed=7), TOLERANCES[precision])


@pytest.mark.parametrize("open_sizes", [False, True], ids=["static", "open"])
@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize(("name", "shapes"), [("bert", {"sequence": 16}), ("vit", {})], ids=["bert", "vit"])
def test_each_layer_has_one_attention_kernel(exported, name, shapes, exporter, open_sizes, device):
    shapes = shapes | {"batch": tk.Range(1, 2, 4)} if open_sizes else None
    path = exported(name, exporter, open_sizes=open_sizes)
    engine = tk.build(path, precision="fp16", device=device, shapes=shapes, effort=0)
    kernels = [kernel["name"] for kernel in engine.inspect()["kernels"]]
    layers = MODELS[name].define(True).model.config.num_hidden_layers
    assert sum(kernel.startswith("attention") for kernel in kernels) == layers, kernels


@pytest.mark.gpu
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("name", NAMES)
def test_full_size(exported, name, exporter, precision):
    path = exported(name, exporter, small=False)
    engine = tk.build(path, precision=precision, device="cuda", effort=0, cache_dir=None)
    assert_matches(engine, path, MODELS[name].sample(2, seed=7), TOLERANCES[precision])
