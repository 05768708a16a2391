"""Convolutions whose programs take several lines of the result, with each tactic forced."""

from dataclasses import replace

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.compiler.kernels.matmul import Product
from tensorkiln.compiler.kernels.stacked_conv import StackedConv
from tensorkiln.plan.targets import arch_target
from tests.compiler.test_eight_bits import quantized_model, weights
from tests.compiler.tools import check, conv_model
from tests.support import random_array, reference, relative_error


def use_stack(monkeypatch, number):
    """Gives a list that the tactics taken are added to."""
    taken = []

    def tactics(self):
        stacks = replace(self, options=replace(self.options, target=arch_target("sm_90"))).stacks()
        taken.extend(stacks[number % len(stacks) :][:1] if stacks else [])
        return taken[-1:] if stacks else Product.tactics(self)

    monkeypatch.setattr(StackedConv, "tactics", tactics)
    return taken


@pytest.mark.parametrize(
    ("shape", "filters", "taps", "attributes"),
    [
        ((3, 32, 12, 13), 24, (3, 3), {"pads": (1, 1, 1, 1)}),
        ((2, 64, 8, 19), 64, (3, 3), {"pads": (1, 1, 1, 1)}),
        ((2, 32, 15, 9), 40, (5, 2), {"pads": (2, 0, 3, 1), "strides": (2, 1), "dilations": (1, 2)}),
        ((2, 3, 40, 37), 64, (7, 7), {"pads": (3, 3, 3, 3), "strides": (2, 2)}),
        ((2, 64, 4, 5, 3), 144, (3, 3, 1), {"pads": (1, 1, 0, 1, 1, 0), "group": 2}),
        ((5, 32, 42), 16, (3,), {}),
    ],
)
@pytest.mark.parametrize("number", range(3))
def test_each_tactic(shape, filters, taps, attributes, number, device, monkeypatch):
    taken = use_stack(monkeypatch, number)
    check(conv_model(shape, filters, taps, **attributes), {"x": random_array(*shape)}, device, "fp16")
    assert taken


def test_a_residual_at_open_sizes(device, monkeypatch):
    taken = use_stack(monkeypatch, 0)
    model = conv_model(("batch", 64, 4, "width"), 64, (3, 3), "y = Add(c, x)", pads=(1, 1, 1, 1))
    inputs = [{"x": random_array(batch, 64, 4, width)} for batch, width in [(1, 1), (5, 31)]]
    check(model, inputs, device, "fp16", shapes={"batch": tk.Range(1, 2, 5), "width": tk.Range(1, 8, 40)})
    assert taken


@pytest.mark.parametrize("number", range(2))
def test_eight_bits(number, device, monkeypatch):
    taken, shape = use_stack(monkeypatch, number), (3, 64, 8, 11)
    model = quantized_model(shape, "y = Conv<pads=[1,1,1,1]>(x_d, w)", [weights("w", 64, 64, 3, 3)], np.int8(-77))
    engine, inputs = tk.build(model, device=device, effort=0), {"x": random_array(*shape)}
    assert relative_error(engine.run(inputs)["y"], reference(model, inputs)["y"]) <= 1e-5
    assert taken
