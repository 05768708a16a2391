"""A published sentence encoder, with its real weights, against ONNX Runtime."""

import os

import numpy as np
import pytest

import tensorkiln as tk
from tests.support import reference, relative_error

LAYERS = 6


@pytest.fixture(scope="module")
def minilm():
    if path := os.environ.get("TENSORKILN_MINILM"):
        return path
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except Exception as error:  # the hub's client has no one type for being unable to connect
        pytest.skip(f"needs Hugging Face, or the model's path in TENSORKILN_MINILM: {error}")


def sentences(lengths):
    words = np.random.default_rng(lengths).integers(1000, 30000, (len(lengths), max(lengths)))
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    return {"input_ids": words * mask, "attention_mask": mask, "token_type_ids": np.zeros_like(words)}


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-5), ("fp16", 4e-3)])
def test_padded_batches(minilm, precision, tolerance, device):
    shapes = {"batch_size": tk.Range(1, 2, 4), "sequence_length": tk.Range(2, 16, 64)}
    with tk.build(minilm, device=device, precision=precision, shapes=shapes, effort=0) as engine:
        kernels = [kernel["name"] for kernel in engine.inspect()["kernels"]]
        assert kernels.count("attention") == LAYERS
        # Besides the layers: the embeddings and the mask. In FP16, only the last norm keeps its kernel.
        assert len(kernels) <= (7 * LAYERS + 2 if precision == "fp32" else 5 * LAYERS + 3)
        for inputs in (sentences([5]), sentences([37, 4, 20])):
            outputs = engine.run(inputs)
            for name, expected in reference(minilm, inputs).items():
                assert relative_error(outputs[name], expected) < tolerance
