import pytest

import tensorkiln as tk
from tests.quantize.models import weights
from tests.support import random_array, relative_error

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def negate(x, y, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, -tl.load(x + at, at < count), at < count)


@tk.plugin("NegateBetweenLayers", kernel="triton")
def negate_plugin(gpu, x):
    return gpu.launch(negate, (x.size + 1023) // 1024, x, gpu.output(x.shape, x.dtype), x.size, BLOCK=1024)


def test_a_model_that_only_the_gpu_can_run_is_calibrated_there(device):
    network, first, second = tk.Network(), weights(16, 32), weights(32, 8)
    network.output(negate_plugin(network, network.input("x", (8, 16)) @ first) @ second, "y")
    engine = tk.build(network, precision="int8", device=device, calibration=random_array(40, 16), effort=0)
    report, x = engine.inspect()["quantization"], random_array(8, 16)
    assert len(report["layers"]) == 2 and report["checked"]
    assert relative_error(engine.run(x)["y"], -x @ first @ second) < 0.05
