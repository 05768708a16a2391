"""Products by teams of warps, with each tactic forced. With two programs, each takes many tiles."""

import re
from dataclasses import replace

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import tensorkiln as tk
from tensorkiln.compiler.kernels.matmul import Product
from tensorkiln.compiler.kernels.matmul_tactics import Tiling
from tensorkiln.compiler.kernels.stacked_conv import StackedConv
from tensorkiln.compiler.kernels.team_product import TeamProduct
from tensorkiln.plan.targets import arch_target
from tensorkiln.runtime.devices import gpu_target
from tensorkiln.runtime.workers import shared_pool
from tests.compiler.test_eight_bits import FLOAT8, qdq, quantized_model, weights
from tests.compiler.test_tensor_maps import block, matrix
from tests.compiler.tools import check, conv_model, force, generated_ptx
from tests.support import make_model, random_array, relative_error


@pytest.fixture(autouse=True)
def _needs_hopper(request):
    if request.node.get_closest_marker("gpu") and gpu_target(0).arch != 90:
        pytest.skip("needs sm_90")


def use_teams(monkeypatch, number):
    """Gives a list that the tactics taken are added to."""
    taken = []

    def tactics(self):
        self.options = replace(self.options, target=replace(self.options.target, multiprocessors=2))
        teams = replace(self, options=replace(self.options, target=arch_target("sm_90"))).team_tactics()
        teams = [replace(x, loops=number % 2 == 1) for x in teams]
        taken.extend(teams[number % len(teams) :][:1] if teams else [])
        return taken[-1:] if teams else Product.tactics(self)

    for template in (TeamProduct, StackedConv):
        monkeypatch.setattr(template, "tactics", tactics)
    return taken


@pytest.mark.parametrize("number", range(7))
def test_each_tactic(number, device, monkeypatch):
    taken = use_teams(monkeypatch, number)
    check(block(1003, residual="z = Relu(biased)"), {"x": random_array(1003, 264)}, device, "fp16")
    assert taken


@pytest.mark.parametrize("number", range(4))
def test_residuals_at_open_row_counts(number, device, monkeypatch):
    taken = use_teams(monkeypatch, number)
    inputs = [{"x": random_array(rows, 264)} for rows in (1, 700, 129)]
    check(block("rows"), inputs, device, "bf16" if number == 1 else "fp16", shapes={"rows": tk.Range(1, 256, 700)})
    assert taken


@pytest.mark.parametrize("number", range(5))
def test_convs_gather_their_pixels(number, device, monkeypatch):
    taken, shape = use_teams(monkeypatch, number), (3, 64 if number % 2 else 32, 31, 22)
    model = conv_model(shape, 200, (3, 3), pads=(1, 1, 1, 1), strides=(1, 2))
    check(model, {"x": random_array(*shape)}, device, "fp16")
    assert taken


def test_a_transposed_operand_is_left_to_plain_tactics(device, monkeypatch):
    taken = use_teams(monkeypatch, 0)
    model = make_model(
        "g (float[2,32,128] x) => (y) { p = MatMul(w, x) t = Transpose<perm=[0,2,1]>(p) y = MatMul(t, v) }",
        w=matrix(64, 32),
        v=matrix(64, 128),
    )
    check(model, {"x": random_array(2, 32, 128)}, device, "fp16")
    assert not taken


def test_a_folded_norm(device, monkeypatch):
    taken = use_teams(monkeypatch, 0)
    model = make_model(
        """g (float[4500,128] x) => (y) {
            a = Relu(x) p = MatMul(a, w) n = LayerNormalization(p, s) q = MatMul(n, w) r = Add(q, n)
            y = MatMul(r, w) }""",
        s=1 + random_array(128) / 4,
        w=matrix(128, 128),
    )
    assert "reduction" not in check(model, {"x": random_array(4500, 128)}, device, "fp16")
    assert len(taken) == 3


@pytest.mark.parametrize(("zero", "number"), [(np.int8(-100), 0), (np.int8(0), 3), (np.zeros((), FLOAT8), 1)])
def test_eight_bits(zero, number, device, monkeypatch):
    shape = (2, 128, 19, 17)
    layers = [weights(name, 128, 128, taps, taps, dtype=zero.dtype.type) for name, taps in [("w", 3), ("ww", 1)]]
    body = f"""g = Conv<pads=[1,1,1,1]>(x_d, w) {qdq("g")} h = Conv(g_d, ww) sum = Add(h, x_d) {qdq("sum")}
        y = Conv(sum_d, ww)"""
    model, inputs = quantized_model(shape, body, layers, zero), {"x": random_array(*shape)}
    if zero.dtype == FLOAT8:
        # Hopper sums FP8 in fewer bits than FP32 has, and each later rounding magnifies that. So teams are held
        # to a plain tactic that adds in the same order.
        for template in (TeamProduct, StackedConv):
            force(monkeypatch, template, Tiling(64, 64, 128, 4, 2))
        expected = tk.build(model, device=device, effort=0, cache_dir=None).run(inputs)["y"]
    else:
        (expected,) = ReferenceEvaluator(model).run(None, inputs)
    taken = use_teams(monkeypatch, number)
    assert relative_error(tk.build(model, device=device, effort=0).run(inputs)["y"], expected) <= 1e-2
    assert len(taken) == 3


@pytest.mark.parametrize("model", [block(523), conv_model((3, 64, 9, 9), 128, (3, 3), pads=(1, 1, 1, 1))])
def test_they_compile_to_roles(model, monkeypatch):
    use_teams(monkeypatch, 0)
    (ptx,) = (ptx for name, ptx in generated_ptx(monkeypatch, model, "sm_90", "fp16") if name in ("matmul", "conv"))
    assert all(word in ptx for word in ("setmaxnreg", "wgmma.mma_async", "cp.async.bulk.tensor"))
    assert ptx.count("griddepcontrol.wait") == 3


@pytest.mark.parametrize("number", [0, 1])
def test_no_barrier_shares_its_memory_with_a_tile(number, monkeypatch):
    use_teams(monkeypatch, number)
    plan = tk.build(block(523), arch="sm_90", precision="fp16").plan
    (kernel,) = (kernel for kernel in plan.kernels if kernel.name == "matmul")
    code = shared_pool().call("tensorkiln.compiler.tuning.toolchain:_disassemble", kernel.cubin)
    starts = [int(offset or "0", 16) for offset in re.findall(r"SYNCS\.EXCH\.64 URZ, \[\w+(?:\+(\w+))?\]", code)]
    assert len(set(starts)) == len(starts) > 6
    assert min(starts) >= kernel.shared_bytes - 1024  # the smallest things come last
