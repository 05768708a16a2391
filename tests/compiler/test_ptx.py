"""What the templates compile to, for each GPU that we support. It needs no GPU."""

import re

import pytest

from tensorkiln.compiler.kernels import pointwise
from tests.compiler.tools import generated_ptx
from tests.support import make_model, random_array

TENSOR_CORES = {
    "sm_80": "mma.sync",
    "sm_87": "mma.sync",
    "sm_89": "mma.sync",
    "sm_90": "wgmma.mma_async",
    "sm_100": "tcgen05.mma",
    "sm_120": "mma.sync",
}


def network():
    """One kernel of each template, and each way to load a product's operand."""
    return make_model(
        """g (float[32,3,128,128] x) => (y) {
            stem = Conv<strides=[2,2], pads=[3,3,3,3]>(x, w7)
            pooled = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(stem)
            padded = Conv<pads=[1,1,1,1]>(pooled, w3)
            last = Conv(padded, w1) shortcut = Conv(pooled, v1) block = Add(last, shortcut)
            rows = Transpose<perm=[0,2,3,1]>(block) product = MatMul(rows, m) y = Softmax(product) }""",
        w7=random_array(64, 3, 7, 7),
        w3=random_array(64, 64, 3, 3),
        w1=random_array(256, 64, 1, 1),
        v1=random_array(256, 64, 1, 1, seed=1),
        m=random_array(256, 128),
    )


@pytest.mark.parametrize("arch", TENSOR_CORES)
def test_tensor_cores_and_wide_loads(arch, monkeypatch):
    monkeypatch.setattr(pointwise, "_PATCHES", ())  # these load 8 bytes at a time, to leave registers for the patch
    kernels = generated_ptx(monkeypatch, network(), arch, "fp16")
    assert [name for name, _ in kernels] == ["pointwise", "conv", "window", "conv", "conv", "matmul", "reduction"]
    for name, ptx in kernels:
        assert ("griddepcontrol.wait" in ptx) == (int(arch[3:]) >= 90)
        assert re.search(r"st\.global\.v4\.b32", ptx), name
        if name in ("conv", "matmul"):
            assert TENSOR_CORES[arch] in ptx
            assert set(re.findall(r"cp\.async\.c[ag]\.shared\.global.*?\], (0x\w+)", ptx)) == {"0x10"}
        if name != "pointwise":  # which gathers the image's planes
            assert not re.search(r"ld\.global\.b16", ptx), name
            assert "ld.global.v4.b32" in ptx or name in ("conv", "matmul")


def test_fp32_is_not_plain_tf32(monkeypatch):
    model = make_model("g (float[64,256] x) => (y) { y = MatMul(x, w) }", w=random_array(256, 64))
    counts = {}
    for precision in ("fp32", "tf32"):
        ((_, ptx),) = generated_ptx(monkeypatch, model, "sm_80", precision)
        counts[precision] = (ptx.count("mma.sync"), ptx.count("cvt.rna.tf32.f32"))
    assert counts["fp32"][0] >= 3 and counts["fp32"][0] % 3 == 0 and counts["fp32"][1] > 0
    assert counts["tf32"][0] > 0 and counts["tf32"][1] == 0
