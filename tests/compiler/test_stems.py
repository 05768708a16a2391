"""Convolutions over few channels, which read their input as lines and may give several pixels in a row."""

import random

import pytest

import tensorkiln as tk
from tests.compiler.tools import check, conv_model
from tests.support import random_array


@pytest.mark.parametrize("seed", range(24))
def test_random_geometries(seed, device):
    rng = random.Random(seed)
    rank = rng.choice([1, 2, 2, 2, 3])
    taps, strides, pads = ([rng.randint(*span) for _ in range(rank)] for span in [(1, 7), (1, 3), (0, 2)])
    results = [rng.choice([3, 4, 8, 16]) for _ in range(rank)]
    space = [max((n - 1) * s + t - 2 * p, 1) for n, s, t, p in zip(results, strides, taps, pads, strict=True)]
    shape = (2, rng.choice([1, 2, 3, 3, 4, 6, 9]), *space)
    dilations = [1 + (seed % 8 == 0 and count == 1) for count in taps]
    model = conv_model(shape, rng.choice([5, 16, 64]), taps, strides=strides, pads=pads * 2, dilations=dilations)
    assert check(model, {"x": random_array(*shape)}, device, rng.choice(["fp32", "fp16"])) == ["pointwise", "conv"]


@pytest.mark.parametrize("width", [32, "width"])
def test_open_sizes(width, device):
    model = conv_model(("n", 3, "height", width), 32, (7, 7), strides=(2, 2), pads=(3, 3, 3, 3))
    shapes = {name: tk.Range(1, 8, 40) for name in ("n", "height", width) if isinstance(name, str)}
    inputs = [{"x": random_array(n, 3, side, side + 1 if width == "width" else 32)} for n, side in [(1, 1), (3, 22)]]
    check(model, inputs, device, "fp16", shapes=shapes)
