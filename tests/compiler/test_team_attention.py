"""Attention by teams of warps, with each tactic forced, and so few programs that each goes round its rings often."""

from dataclasses import replace

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import tensorkiln as tk
from tensorkiln.compiler.kernels import team_attention
from tensorkiln.compiler.kernels.attention import FlashAttention
from tensorkiln.compiler.kernels.team_attention import TeamAttention, TeamBlocks
from tensorkiln.plan.targets import arch_target
from tests.compiler.test_attention import GUARDED, PADDING, PRODUCT, WEIGHTS, attention, inputs_for, projected
from tests.compiler.test_teams import _needs_hopper  # noqa: F401
from tests.compiler.tools import TOLERANCE, check, generated_ptx
from tests.support import reference, relative_error

PLAIN = PRODUCT + "scores = Identity(s)" + WEIGHTS
PADDED = PRODUCT + PADDING.format("lowest") + WEIGHTS


def on_hopper(template):
    return replace(template, options=replace(template.options, target=arch_target("sm_90")))


def use_teams(monkeypatch, teams, programs=2):
    """Gives a list that the tactics taken are added to. No other stands in for one that fails to compile."""
    taken = []

    def tactics(self):
        self.options = replace(self.options, target=replace(self.options.target, multiprocessors=programs))
        chosen = [x for x in on_hopper(self).team_tactics() if x.teams == teams]
        taken.extend(chosen)
        return chosen or FlashAttention.tactics(self)

    monkeypatch.setattr(TeamAttention, "tactics", tactics)
    return taken


def batch_for(device):
    return 2 if device == "emulator" else 101


CASES = {
    "three blocks of keys": (3, "fp16", lambda batch: attention(PLAIN, q=(batch, 3, 197, 64), keys=197)),
    "fewer tiles than teams": (4, "bf16", lambda batch: attention(PADDED, q=(batch, 5, 128, 64), keys=128)),
    "whole tiles past the last query, a full mask and an epilogue": (
        2,
        "fp16",
        lambda batch: attention(
            PRODUCT + "scores = Add(s, full) p = Softmax(scores) a = MatMul(p, v) b = Add(a, q) y = Relu(b)",
            q=(batch, 2, 576, 40),
            keys=77,
        ),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_many_heads(case, device, monkeypatch):
    teams, precision, make = CASES[case]
    taken, model = use_teams(monkeypatch, teams, programs=2 if device == "emulator" else 37), make(batch_for(device))
    check(model, inputs_for(model), device, precision, cache_dir=None)
    assert taken


def test_open_sizes(device, monkeypatch):
    taken, most = use_teams(monkeypatch, 3), batch_for(device)
    model = attention(PADDED, q=("B", 2, "N", 64), keys="N")
    shapes = {"B": tk.Range(1, 2, most), "N": tk.Range(1, 100, 150)}
    inputs = [inputs_for(model, B=batch, N=length) for batch, length in [(1, 1), (most, 150), (most, 64)]]
    check(model, inputs, device, "fp16", shapes=shapes, cache_dir=None)
    assert taken


def test_masked_rows_and_a_neighbour_of_nans(device, monkeypatch):
    """The first sequence is padded over a whole block, the second is all NaN, and the third is all padding."""
    taken = use_teams(monkeypatch, 2)
    model = attention(PRODUCT + PADDING.format("never") + GUARDED, q=(3, 4, 70, 64), keys=250)
    inputs = inputs_for(model)
    inputs["keep"][0, ..., :140], inputs["keep"][2] = False, False
    expected = reference(model, inputs)["y"]
    for name in "qkv":
        inputs[name][1] = np.nan
    y = tk.build(model, device=device, precision="fp16", effort=0, cache_dir=None).run(inputs)["y"]
    assert taken and relative_error(y[0], expected[0]) < TOLERANCE["fp16"] and not y[2].any()


@pytest.mark.parametrize("seed", range(6))
def test_random_sizes(seed, monkeypatch):
    """The emulator fails any access outside a tensor."""
    rng = np.random.default_rng(seed)
    queries = int(rng.integers(1, 12)) * 64 - int(rng.choice([0, 0, 1, 59]))
    depth, width = (int(x) for x in rng.choice([24, 32, 56, 64], 2))
    taken = use_teams(monkeypatch, 2 + seed % 3)
    model = attention(PADDED, q=(1, 3, queries, depth), keys=int(rng.integers(17, 129)), width=width)
    check(model, inputs_for(model), "emulator", "fp16", cache_dir=None)
    assert taken


def test_grouped_and_causal(monkeypatch):
    taken = use_teams(monkeypatch, 2)
    model = attention("y = Attention<is_causal=1>(q, k, v)", q=(1, 4, 77, 128), keys=77, key_heads=2, opset=23)
    check(model, inputs_for(model), "emulator", "fp16", cache_dir=None)
    assert taken


def test_a_result_in_eight_bits(monkeypatch):
    taken = use_teams(monkeypatch, 3)
    body = PRODUCT + "p = Softmax(s) a = MatMul(p, v) y = QuantizeLinear(a, step, middle)"
    model = attention(body, q=(2, 2, 70, 64), keys=70, step=np.float32(0.01), middle=np.int8(3))
    inputs = inputs_for(model)
    y = tk.build(model, device="emulator", precision="fp16", effort=0, cache_dir=None).run(inputs)["y"]
    misses = np.abs(y.astype(int) - ReferenceEvaluator(model).run(None, inputs)[0])
    assert taken and misses.max() <= 1 and misses.mean() < 0.05


@pytest.mark.parametrize(
    ("precision", "batch", "depth", "keys", "teams"),
    [
        ("fp16", 64, 64, 128, [4, 3]),
        ("fp16", 64, 64, 197, [3, 2]),
        ("fp16", 8, 64, 197, []),
        ("tf32", 64, 64, 70, []),
        ("fp16", 64, 36, 70, []),
        ("fp16", 64, 256, 70, []),
        ("fp16", 64, 64, 16, []),
        ("fp16", 64, 64, 257, []),
    ],
)
def test_what_a_gpu_would_time(precision, batch, depth, keys, teams, monkeypatch):
    offered, own = [], TeamAttention.tactics

    def tactics(self):
        offered[:] = own(on_hopper(self))
        return FlashAttention.tactics(self)

    monkeypatch.setattr(team_attention, "has_teams", lambda options: True)
    monkeypatch.setattr(TeamAttention, "tactics", tactics)
    tk.build(
        attention(PLAIN, q=(batch, 12, 70, depth), keys=keys), device="emulator", precision=precision, cache_dir=None
    )
    assert offered and [x.teams for x in offered if isinstance(x, TeamBlocks)] == teams


def test_they_compile_to_roles(monkeypatch):
    use_teams(monkeypatch, 3)
    ptx = dict(generated_ptx(monkeypatch, projected(2, 197), "sm_90", "fp16", cache_dir=None))["attention"]
    assert all(word in ptx for word in ("setmaxnreg", "wgmma.mma_async", "cp.async.cg", "st.global.v4.b32"))
    assert ptx.count("griddepcontrol.wait") == 4 and "ld.global" not in ptx
