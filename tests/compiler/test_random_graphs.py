"""Random graphs agree with ONNX Runtime. The emulator also fails any access outside a kernel's own tensors."""

import random

import numpy as np
import pytest

import tensorkiln as tk
from tests.compiler.random_graphs import RandomGraph
from tests.compiler.tools import use_gpu_tactics, use_large_tactics, use_merges
from tests.support import reference

QUICK = 60


@pytest.mark.parametrize(
    "seed", [*range(QUICK), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(QUICK, 1000))]
)
def test_random_graph(seed, device, monkeypatch):
    graph = RandomGraph(seed)
    model = graph.model()
    if seed % 4 == 0:
        use_gpu_tactics(monkeypatch, random.Random(seed))
    if seed % 5 < 2:
        use_merges(monkeypatch)
    if seed % 6 == 3:
        use_large_tactics(monkeypatch, random.Random(seed))
    precision, tolerance = ("fp16", 2e-2) if seed % 3 == 0 else ("fp32", 1e-4)
    with tk.build(model, device=device, precision=precision, shapes=graph.shapes(), effort=0) as engine:
        for inputs in graph.inputs():
            outputs = engine.run(inputs)
            for name, expected in reference(model, inputs).items():
                assert outputs[name].shape == expected.shape
                expected = expected.astype(np.float64)  # an overflowing norm would let anything pass
                # Sums may cancel, so the error is held against the values' size, or 1.
                scale = max(np.linalg.norm(expected), np.sqrt(expected.size))
                assert np.linalg.norm(outputs[name] - expected) <= tolerance * scale, (name, graph.lines)
