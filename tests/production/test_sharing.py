"""A GPU that switches between processes in the middle of a kernel."""

import subprocess
import sys
import time

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.compiler.kernels.team_product import TeamProduct
from tests.runtime.gpu_arrays import InterfaceArray
from tests.support import make_model, random_array

RIVAL = """
from tensorkiln.runtime.cuda.gpu import open_gpu
from tensorkiln.runtime.cuda.memory import DeviceMemory

memory = DeviceMemory(open_gpu(0), 1 << 28)
print(flush=True)
while True:
    memory.fill(1)
"""


def deep_residuals(rows, layers):
    """Large enough for the persistent tactics, and longer than a process's turn on the GPU."""
    lines = (f"p{n} = MatMul(x{n}, w) t{n} = Tanh(p{n}) x{n + 1} = Add(t{n}, x{n})" for n in range(layers))
    body = f"g (float[{rows},768] x0) => (y) {{ {' '.join(lines)} y = ReduceSum(x{layers}, last) }}"
    return make_model(body, w=random_array(768, 768) / 200, last=[1])


@pytest.mark.gpu
def test_another_process_changes_no_bit(monkeypatch):
    tactics = TeamProduct.tactics  # those that stream their weights have the most in flight
    monkeypatch.setattr(TeamProduct, "tactics", lambda self: [x for x in tactics(self) if "held" not in str(x)])
    engine = tk.build(deep_residuals(32768, 60), precision="fp16", effort=1)
    x = InterfaceArray(random_array(32768, 768), stream=1)
    alone = engine.run(x)["y"].numpy()
    assert np.isfinite(alone).all()
    with subprocess.Popen([sys.executable, "-c", RIVAL], stdout=subprocess.PIPE) as rival:
        try:
            assert rival.stdout.readline()
            end = time.monotonic() + 2
            while time.monotonic() < end:
                np.testing.assert_array_equal(engine.run(x)["y"].numpy(), alone)
        finally:
            rival.kill()
