"""Kernels that take their open sizes from memory, on a grid for the largest sizes."""

import random

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.plan.program import Launch, walk
from tests.compiler.test_teams import use_teams
from tests.compiler.test_tensor_maps import block
from tests.compiler.tools import check, use_gpu_tactics
from tests.production.templates import transformer
from tests.support import make_model, random_array


@pytest.fixture(autouse=True)
def _stretch_the_first_run(monkeypatch):
    monkeypatch.setenv("TENSORKILN_EMULATOR_SEED", "1")


def elastic(model, **shapes):
    plan = tk.build(model, device="emulator", precision="fp16", shapes=shapes).plan
    return [step.is_elastic for step in walk(plan.programs[0].steps) if isinstance(step, Launch)]


@pytest.mark.parametrize("seed", range(3))
def test_spare_programs_change_nothing(seed, device, monkeypatch):
    use_gpu_tactics(monkeypatch, random.Random(seed))
    rng = np.random.default_rng(seed)
    inputs = [{"ids": rng.integers(0, 11, n), "mask": random_array(1, 1, n)} for n in (3, 300, 70)]
    check(transformer(), inputs, device, "fp16", shapes={"N": tk.Range(1, 64, 300)})
    assert all(elastic(transformer(), N=tk.Range(1, 64, 300)))


def test_spare_rows_of_a_map_change_nothing(monkeypatch):
    taken = use_teams(monkeypatch, 0)
    check(block("N"), {"x": random_array(70, 264)}, "emulator", "fp16", shapes={"N": tk.Range(1, 200, 700)})
    assert all(elastic(block("N"), N=tk.Range(1, 200, 700))) and taken


@pytest.mark.parametrize(
    "parts",
    [
        "a = Relu(x) p = MatMul(a, w) s = Sigmoid(x)",
        "a = Softmax(x) s = Softmax<axis=0>(x) t = Add(a, s) p = MatMul(t, w)",  # `s` is sure to be written first
    ],
)
def test_a_map_of_some_of_a_buffers_rows_must_have_its_true_size(parts, monkeypatch):
    """With more rows, it would write over the other part."""
    taken = use_teams(monkeypatch, 0)
    model = make_model(
        f"g (float[N,128] x) => (y) {{ {parts} both = Concat<axis=0>(p, s) y = MatMul(both, w) }}",
        w=random_array(128, 128),
    )
    check(model, {"x": random_array(70, 128)}, "emulator", "fp16", shapes={"N": tk.Range(1, 200, 700)})
    assert not all(elastic(model, N=tk.Range(1, 200, 700))) and taken


def test_a_hand_written_kernel_gets_its_true_grid():
    model = make_model("g (float[N,301] x) => (y) { y = CumSum(x, a) }", a=1)
    assert not all(elastic(model, N=tk.Range(1, 9, 37)))
