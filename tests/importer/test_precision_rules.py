"""Spellings and weights for which the plain arithmetic would lose digits."""

import numpy as np
import pytest

import tensorkiln as tk
from tests.importer.support import model_of
from tests.support import random_array, reference, relative_error


@pytest.mark.parametrize(
    ("mean", "pins", "precision"), [(30, None, "fp32"), (0, None, "fp16"), (30, {"*": "fp16"}, "fp16")]
)
def test_a_narrow_conv_whose_bias_cancels_its_sum_runs_in_fp32(mean, pins, precision, device):
    w, x = random_array(16, 8, 1, 1), random_array(1, 8, 6, 6) * np.float32(0.1) + np.float32(mean)
    model = model_of("y = Conv(x, w, b)", "float[1,8,6,6] x", w=w, b=-w.sum((1, 2, 3)) * np.float32(mean))
    engine = tk.build(model, precision="fp16", layer_precisions=pins, device=device, effort=0)
    assert [k["precision"] for k in engine.inspect()["kernels"] if k["name"].startswith("conv")] == [precision]
    assert (relative_error(engine.run(x)["y"], reference(model, {"x": x})["y"]) < 2e-3) == (pins is None)


def test_a_spelled_out_log_softmax_keeps_a_tiny_loss(device):
    body = "m = ReduceMax(x, last) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, last) l = Log(s) y = Sub(d, l)"
    x = random_array(5, 9) * 20
    shifted = x.astype(np.longdouble) - x.max(1, keepdims=True)
    expected = shifted - np.log1p(np.sort(np.exp(shifted))[:, :-1].sum(1, keepdims=True))
    engine = tk.build(model_of(body, "float[5,9] x", last=[-1]), device=device, effort=0)
    np.testing.assert_allclose(engine.run(x)["y"], expected.astype(np.float32), rtol=1e-4)
