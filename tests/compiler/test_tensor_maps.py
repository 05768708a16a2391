"""Products whose tiles move through tensor maps (TMA), with each tactic forced on sizes that no tile divides."""

import re
from dataclasses import replace

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import tensorkiln as tk
from tensorkiln.compiler.kernels.mapped_product import MappedProduct
from tensorkiln.compiler.tuning.tuner import Tuner
from tensorkiln.plan.targets import arch_target
from tensorkiln.runtime.devices import gpu_target
from tests.compiler.test_eight_bits import FLOAT8, qdq, quantized_model, weights
from tests.compiler.tools import check, generated_ptx, use_mapped_tactic
from tests.support import make_model, random_array, relative_error


@pytest.fixture(autouse=True)
def _needs_the_copy_engine(request):
    if request.node.get_closest_marker("gpu") and gpu_target(0).arch < 90:
        pytest.skip("needs sm_90 or later")


def matrix(*shape):
    return random_array(*shape, seed=sum(shape)) / np.float32(np.sqrt(shape[0]))


def block(rows, width=264, residual="z = Add(biased, a)"):
    """The norms keep the product's operand and result in the arena."""
    return make_model(
        f"""g (float[{rows},{width}] x) => (y) {{
            a = LayerNormalization(x, s) product = MatMul(a, w) biased = Add(product, b) {residual}
            y = LayerNormalization(z, s) }}""",
        s=np.ones(width, np.float32),
        w=matrix(width, width),
        b=random_array(width),
    )


def maps_of(drafts):
    return [sum(kind.startswith("tensordesc") for kind in draft.parameters) for draft in drafts]


@pytest.mark.parametrize("number", range(7))
def test_each_tactic(number, device, monkeypatch):
    drafts = use_mapped_tactic(monkeypatch, number)
    check(block(523, residual="z = Relu(biased)"), {"x": random_array(523, 264)}, device, "fp16")
    assert maps_of(drafts) == [3]


@pytest.mark.parametrize("number", range(4))
def test_residuals_at_open_row_counts(number, device, monkeypatch):
    drafts = use_mapped_tactic(monkeypatch, number, band=number + 1)
    inputs = [{"x": random_array(rows, 264)} for rows in (1, 700, 129)]
    check(block("rows"), inputs, device, "bf16" if number == 1 else "fp16", shapes={"rows": tk.Range(1, 256, 700)})
    assert maps_of(drafts) == [4]


def test_slices_concats_and_results_that_are_no_matrix(device, monkeypatch):
    drafts = use_mapped_tactic(monkeypatch, 0)
    model = make_model(
        """g (float[3,8,9,7] x) => (y) {
            a = Conv<pads=[1,1,1,1]>(x, w3) left, right = Split<axis=1, num_outputs=2>(a)
            c = Conv(right, w1) both = Concat<axis=1>(left, c) y = Conv(both, v1) }""",
        w3=random_array(144, 8, 3, 3) / 8,
        w1=random_array(40, 72, 1, 1) / 8,
        v1=random_array(37, 112, 1, 1) / 8,
    )
    check(model, {"x": random_array(3, 8, 9, 7)}, device, "fp16")
    assert maps_of(drafts) == [3, 2]


@pytest.mark.parametrize(("dtype", "number"), [(np.int8, 0), (np.int8, 1), (FLOAT8, 0), (FLOAT8, 3)])
def test_eight_bits(dtype, number, device, monkeypatch):
    drafts = use_mapped_tactic(monkeypatch, number)
    layers = [weights("w", 272, 272, axis=1, dtype=dtype), weights("last", 272, 40, axis=1, dtype=dtype)]
    body = f"g = MatMul(x_d, w) {qdq('g')} h = MatMul(g_d, w) sum = Add(h, x_d) {qdq('sum')} y = MatMul(sum_d, last)"
    model, inputs = quantized_model((300, 272), body, layers, np.zeros((), dtype)), {"x": random_array(300, 272)}
    (expected,) = ReferenceEvaluator(model).run(None, inputs)
    assert relative_error(tk.build(model, device=device, effort=0).run(inputs)["y"], expected) <= 1e-2
    assert maps_of(drafts) == [3, 4, 2]


def test_only_timed_builds_of_large_products_try_them(monkeypatch):
    templates, choose = [], Tuner.choose
    monkeypatch.setattr(Tuner, "choose", lambda self, each: templates.extend(each) or choose(self, each))
    for rows in (8192, 256):
        tk.build(block(rows, 768), arch="sm_90", precision="fp16")
    large, small = (template for template in templates if isinstance(template, MappedProduct))

    def kinds(template, arch, **options):
        options = replace(template.options, target=arch_target(arch), **options)
        names = map(str, replace(template, options=options).tactics())
        return {kind for name in names for kind in ("tma", "teams") if name.startswith(kind)}

    assert [kinds(large, arch, gpu=0) for arch in ("sm_89", "sm_90", "sm_100")] == [set(), {"teams"}, {"tma"}]
    for arch in ("sm_90", "sm_100"):
        assert kinds(large, arch) == kinds(large, arch, gpu=0, effort=0) == kinds(small, arch, gpu=0) == set()


@pytest.mark.parametrize("number", [0, 2])
def test_copies_lie_between_the_waits(number, monkeypatch):
    use_mapped_tactic(monkeypatch, number)
    ptx = dict(generated_ptx(monkeypatch, block(523), "sm_90", "fp16"))["matmul"]
    events = re.findall(r"griddepcontrol\.wait|cp\.async\.bulk\.(?:tensor|wait_group \d)", ptx)
    assert events[0] == "griddepcontrol.wait" and events[-1] == "cp.async.bulk.wait_group 0"
    assert "cp.async.bulk.tensor" in events and "wgmma.mma_async" in ptx
    parameters = re.findall(r"\.param (?:\.align \d+ )?\.(\w+)", ptx)
    assert parameters[:20] == ["b8", "u32", "u32", "u64", "u64"] * 4


@pytest.mark.gpu
def test_the_tuner_times_them_and_they_agree(tmp_path, caplog):
    """Large enough that each lasting program takes several tiles, and that a race would show."""
    timings = tmp_path / "timings.json"
    model, inputs = block(12601, 768), {"x": random_array(12601, 768)}
    check(model, inputs, "cuda", "fp16", effort=2, timing_cache=timings, cache_dir=None)
    times = re.findall(r'"(?:tma|teams)[^"]*": ([\w.]+)', timings.read_text())
    assert times and any(time != "null" for time in times)
    assert not [record.message for record in caplog.records if record.levelname == "WARNING"]
