"""Operators and modes that ONNX's node tests leave out."""

import ml_dtypes
import numpy as np
import pytest

import tensorkiln as tk
from tests.importer.support import assert_matches, check_at, feeds_for, model_of
from tests.support import random_array, reference


def test_noise_has_its_distribution_and_differs_between_nodes_and_runs(device):
    model = model_of(
        """a = RandomNormalLike<mean=3.0, scale=2.0>(x)  b = RandomNormalLike<mean=3.0, scale=2.0>(x)
        c = RandomUniformLike<low=1.0, high=5.0, seed=7.0>(x)  d = Bernoulli(x)  y = Concat<axis=0>(a, b, c, d)""",
        "float[1,20000] x",
    )
    engine = tk.build(model, device=device, effort=0)
    first, second = (engine.run(np.full((1, 20000), 0.1, np.float32))["y"] for _ in range(2))
    np.testing.assert_allclose(first.mean(1), [3, 3, 3, 0.1], atol=0.1)
    np.testing.assert_allclose(first.std(1), [2, 2, 4 / 12**0.5, 0.3], atol=0.1)
    assert np.abs(np.corrcoef([first[0], first[1], second[0]]) - np.eye(3)).max() < 0.05
    np.testing.assert_array_equal(first[2], second[2])


def test_multinomial_follows_the_chances(device):
    chances = np.float32([[0.1, 0.6, 0.3], [0.5, 0.25, 0.25]])
    model = model_of("y = Multinomial<sample_size=4000, seed=1.0>(x)", "float[2,3] x")
    samples = tk.build(model, device=device, effort=0).run(np.log(chances))["y"]
    np.testing.assert_allclose([np.bincount(row) / 4000 for row in samples], chances, atol=0.04)


def test_max_roi_pool(device):
    model = model_of("y = MaxRoiPool<pooled_shape=[2,3], spatial_scale=0.5>(x, r)", "float[2,3,9,11] x, float[4,5] r")
    rois = np.float32([[0, 1, 3, 15, 12], [1, 0, 0, 40, 40], [1, 5, 5, 5, 5], [0, -9, 30, 4, 44]])
    assert_matches(tk.build(model, device=device, effort=0), model, {"x": random_array(2, 3, 9, 11), "r": rois})


def test_blocked_int4_weights(device):
    levels = np.random.default_rng(0).integers(-8, 8, (2, 300, 400)).astype(ml_dtypes.int4)
    model = model_of(
        "w = DequantizeLinear<axis=0, block_size=128>(q, s, z) y = MatMul(x, w)",
        "float[N,300] x",
        21,
        q=levels[0],
        z=levels[1, :3],
        s=random_array(3, 400),
    )
    engine = check_at(model, device, {"N": 1}, {"N": 5})
    assert not any("DequantizeLinear_0" in kernel["nodes"] for kernel in engine.inspect()["kernels"])


@pytest.mark.parametrize(
    ("equation", "inputs"),
    [
        ("ij,jk,kl", "float[3,4] a, float[4,5] b, float[5,2] c"),
        ("iij,j...,k->...ki", "float[3,3,4] a, float[4,2,5] b, float[2] c"),
        ("...ij,...jk,ik->...", "float[2,1,3,4] a, float[5,4,2] b, float[3,2] c"),
        ("ij,ij,ij->i", "float[3,1] a, float[3,4] b, float[1,4] c"),
    ],
)
def test_einsum(equation, inputs, device):
    model = model_of(f'y = Einsum<equation="{equation}">(a, b, c)', inputs)
    feeds = feeds_for(model, {})
    actual = tk.build(model, device=device, effort=0).run(feeds)["y"]
    np.testing.assert_allclose(actual, np.einsum(equation, *feeds.values()), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "dtype", "greatest", "least"), [("int8", np.int8, -128, 127), ("bool", np.bool_, False, True)]
)
def test_extremes_of_an_open_axis_that_is_empty(name, dtype, greatest, least, device):
    model = model_of("a = ReduceMax(x) b = ReduceMin(x) y = Concat<axis=0>(a, b)", f"{name}[N] x")
    engine = tk.build(model, device=device, shapes={"N": tk.Range(0, 4, 9)}, effort=0)
    assert engine.run(np.zeros(0, dtype))["y"].tolist() == [greatest, least]
    assert engine.run(np.array([1, 0, 1], dtype))["y"].tolist() == [1, 0]


def test_an_old_prelu_has_a_slope_for_each_channel(device):
    x, slopes = random_array(2, 3, 3, 3), random_array(3)
    engine = tk.build(model_of("y = PRelu(x, s)", "float[2,3,3,3] x", opset=6, s=slopes), device=device, effort=0)
    np.testing.assert_allclose(engine.run(x)["y"], np.where(x < 0, x * slopes[:, None, None], x), rtol=1e-6)


def test_an_attention_mask_of_opset_23_broadcasts_along_the_keys(device):
    x, visible = random_array(1, 2, 3, 8), np.array([[True], [False], [True]])
    masked = model_of("y = Attention(x, x, x, m)", "float[1,2,3,8] x", opset=23, m=visible)
    plain = reference(model_of("y = Attention(x, x, x)", "float[1,2,3,8] x", opset=23), {"x": x})["y"]
    np.testing.assert_allclose(tk.build(masked, device=device, effort=0).run(x)["y"], plain * visible, atol=1e-5)
