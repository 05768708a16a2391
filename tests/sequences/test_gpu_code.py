"""The hand-written kernels compile for a GPU, with one that has little shared memory as the strictest case."""

import pytest

import tensorkiln as tk
from tests.sequences.test_detection import roi_align, suppression
from tests.sequences.test_recurrent import layer
from tests.support import make_model

STEPS = tk.Range(1, 9, 99)
CASES = {
    "suppress": (suppression, {"B": 1, "C": 2, "N": tk.Range(0, 100, 3000)}),
    "align_regions": (lambda: roi_align('mode="max"'), {"B": 1, "H": STEPS, "N": STEPS}),
    "eliminate": (lambda: make_model("g (float[2,N,N] x) => (float[2] y) { y = Det(x) }"), {"N": STEPS}),
    "recur_alone": (lambda: layer("GRU", 20), {"T": STEPS, "B": 1}),
    "recur_together": (lambda: layer("LSTM", 256), {"T": STEPS, "B": 512}),
}


@pytest.mark.parametrize("kernel", CASES)
@pytest.mark.parametrize(
    ("arch", "precision"), [("sm_86", "fp32"), pytest.param("sm_90", "fp16", marks=pytest.mark.slow)]
)
def test_kernel_compiles(kernel, arch, precision):
    model, shapes = CASES[kernel]
    plan = tk.build(model(), arch=arch, precision=precision, shapes=shapes).plan
    (found,) = (each for each in plan.kernels if kernel in each.name)
    assert found.cubin and found.shared_bytes <= plan.target.shared_bytes
