"""Squeeze-and-excite scales the next convolution's weights, where those are smaller than the image."""

import pytest

import tensorkiln as tk
from tests.compiler.tools import check
from tests.support import make_model, random_array


@pytest.mark.parametrize(
    ("gate", "side", "last"),
    [("Sigmoid", 13, "matmul"), ("HardSigmoid", 13, "matmul"), ("Sigmoid", 5, "conv"), ("Relu", 13, "conv")],
)
def test_a_gated_block(gate, side, last, device):
    model = make_model(
        f"""g (float[B,16,{side},{side}] x) => (y) {{
            narrow = Conv(x, first) wide = Conv(narrow, expand) pooled = GlobalAveragePool(wide)
            squeezed = Conv(pooled, squeeze) excited = Conv(squeezed, excite) gate = {gate}(excited)
            gated = Mul(gate, wide) projected = Conv(gated, project, bias) y = Add(projected, narrow) }}""",
        first=random_array(16, 16, 1, 1) / 4,
        expand=random_array(48, 16, 1, 1) / 4,
        squeeze=random_array(4, 48, 1, 1),
        excite=random_array(48, 4, 1, 1),
        project=random_array(16, 48, 1, 1) / 7,
        bias=random_array(16),
    )
    inputs = [{"x": random_array(batch, 16, side, side)} for batch in (1, 3)]
    kernels = check(model, inputs, device, "fp16", shapes={"B": tk.Range(1, 2, 4)})
    assert kernels[-5:] == ["reduction", "conv", "conv", "pointwise", last]
