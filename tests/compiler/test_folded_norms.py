"""A norm between products has no kernel of its own, and is as exact as one that has."""

import random

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tensorkiln.compiler.kernels.matmul import Product
from tensorkiln.compiler.kernels.matmul_tactics import Tiling
from tensorkiln.compiler.kernels.pointwise import Pointwise, Tile
from tensorkiln.compiler.passes import norms, order
from tests.compiler.test_norms import NORMS
from tests.compiler.tools import check, force, generated_ptx, use_gpu_tactics, use_mapped_tactic, use_merges
from tests.support import make_model, random_array, reference, relative_error

LAYER, RMS = NORMS["layer"], NORMS["rms"]
MAKER = "a = MatMul(z, w) x = Add(a, bias)"
READER = "u = MatMul(n, up) b = Add(u, raised) h = Relu(b) o = MatMul(h, down) c = Add(o, lowered)"
AFTER, BEFORE = f"{READER} y = Add(c, n)", f"{READER} y = Add(c, x)"  # where the norm stands to the residual sum


def block(norm=LAYER, tail=AFTER, width=96, rows="B,S", maker=MAKER, outputs="y", **changes):
    body = f"{maker} {norm} {tail}"
    constants = {
        "w": random_array(32, width) / 6,
        "bias": random_array(width) + 1,
        "gain": random_array(width, seed=1),
        "shift": random_array(width, seed=2),
        "up": random_array(width, 80) / 10,
        "raised": random_array(80),
        "down": random_array(80, width) / 9,
        "lowered": random_array(width, seed=3),
        "last": np.array([-1]),
        "two": np.float32(2),
        "tiny": np.float32(1e-5),
    }
    used = {name: value for name, value in (constants | changes).items() if name in body}
    return make_model(f"g (float[{rows},32] z) => ({outputs}) {{ {body} }}", opset=23, **used)


def check_open(model, device, precision="fp16"):
    """The kernels after the one that narrows the input."""
    inputs = [{"z": random_array(*rows, 32)} for rows in ((1, 1), (3, 45))]
    return check(model, inputs, device, precision, shapes={"B": tk.Range(1, 1, 3), "S": tk.Range(1, 20, 50)})[1:]


def as_if_large(monkeypatch):
    monkeypatch.setattr(norms, "_RUNS", ((0, 16), (np.inf, 64)))
    monkeypatch.setattr(norms, "_MOST_BESIDE", 0)


@pytest.mark.parametrize(
    ("norm", "tail", "precision"),
    [
        ("layer", AFTER, "fp16"),
        ("layer", BEFORE, "bf16"),
        ("layer, in steps", BEFORE, "fp16"),
        ("rms", AFTER, "fp16"),
        ("rms, in steps", BEFORE, "fp16"),
    ],
    ids=lambda value: {AFTER: "after", BEFORE: "before"}.get(value),
)
def test_only_the_products_are_left(norm, tail, precision, device):
    assert check_open(block(NORMS[norm], tail), device, precision) == ["matmul"] * 3


@pytest.mark.parametrize(("width", "rows"), [(32, (1, 1)), (400, (2, 9)), (1040, (1, 3))])
def test_widths_and_fixed_rows(width, rows, device):
    model = block(width=width, rows="{},{}".format(*rows))
    kernels = check(model, {"z": random_array(*rows, 32)}, device, "fp16")
    assert kernels.count("matmul") == 3 and "reduction" not in kernels


@pytest.mark.parametrize(
    "tactic",
    [
        Tiling(64, 16, 32, 4, 2, early_loads=True),
        Tiling(64, 64, 16, 4, 2, piece=32),
        Tiling(128, 128, 32, 4, 2, piece=32),
        Tiling(64, 64, 128, 4, 2, lasting=1),
    ],
    ids=str,
)
def test_tactics(tactic, device, monkeypatch):
    monkeypatch.setattr(norms, "_RUNS", ((np.inf, 16),))
    force(monkeypatch, Product, tactic)
    assert check_open(block(), device) == ["matmul"] * 3


@pytest.mark.parametrize("early", [False, True])
def test_split_sums(early, device, monkeypatch):
    force(monkeypatch, Product, Tiling(64, 64, 16, 4, 2, splits=2, early_loads=early))
    model = block(up=random_array(96, 64) / 10, raised=random_array(64), down=random_array(64, 96) / 8)
    assert check_open(model, device) == ["matmul"] * 3


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("number", [1, 2])
def test_tensor_maps(number, is_large, device, monkeypatch):
    if is_large:
        as_if_large(monkeypatch)
    drafts = use_mapped_tactic(monkeypatch, number if is_large else -number)
    kernels = check_open(block(width=320), device)
    assert kernels == ["matmul", *["statistics"] * is_large, "matmul", "matmul"] and len(drafts) == 3


@pytest.mark.parametrize("seed", range(3))
def test_large_problems_finish_the_statistics_once(seed, device, monkeypatch):
    as_if_large(monkeypatch)
    use_gpu_tactics(monkeypatch, random.Random(seed))
    assert check_open(block([LAYER, RMS][seed % 2], width=320), device) == ["matmul", "statistics", "matmul", "matmul"]


def test_chained_products(device, monkeypatch):
    as_if_large(monkeypatch)
    use_merges(monkeypatch)
    assert check_open(block(width=64), device)[-2:] == ["statistics", "matmul_chain"]


@pytest.mark.parametrize(
    "rows",
    [
        "r = Gather<axis=1>(n, first)",
        "r = Transpose<perm=[1,0,2]>(n)",
        "r = Transpose<perm=[1,0,2]>(n) k = MatMul(n, w2)",
    ],
    ids=["some", "reordered", "two readers"],
)
def test_readers_of_other_rows(rows, device):
    model = block(
        tail=f"{rows} y = MatMul(r, up)",
        outputs="y, k" if "k =" in rows else "y",
        first=np.array(0),
        w2=random_array(96, 24),
    )
    assert set(check_open(model, device)) == {"matmul"}


@pytest.mark.parametrize("tile", [None, Tile(2, 1, 32, 1), Tile(8, 4, 32, 1, patch=(2, 2))], ids=str)
def test_after_a_depthwise_conv(tile, device, monkeypatch):
    own = Pointwise.tactics
    monkeypatch.setattr(Pointwise, "tactics", lambda self: [tile] if tile and self.group.run > 1 else own(self))
    maker = """a = MatMul(z, w) t = Transpose<perm=[0,3,1,2]>(a)
        k = Conv<group=96, pads=[1,1,1,1]>(t, taps, bias) x = Transpose<perm=[0,2,3,1]>(k)"""
    model = block(tail=f"{READER} y = Add(c, a)", rows="B,2,6", maker=maker, taps=random_array(96, 1, 3, 3))
    inputs = [{"z": random_array(batch, 2, 6, 32)} for batch in (1, 3)]
    kernels = check(model, inputs, device, "fp16", shapes={"B": tk.Range(1, 1, 3)})
    assert kernels[1:] == ["matmul", "window", "matmul", "matmul"]


def test_moments_have_a_kernel_where_the_product_is_full(device, monkeypatch):
    trial = norms.fuse

    def then_fill(*arguments):
        fusion = trial(*arguments)
        monkeypatch.setattr("tensorkiln.compiler.fusion._MOST_MEMBERS", 3)
        return fusion

    monkeypatch.setattr(norms, "fuse", then_fill)
    assert "statistics" in check_open(block(), device)


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({"outputs": "y, n"}, {}),
        ({"maker": "a = MatMul(z, w) e = Exp(a) x = Add(e, bias)"}, {}),
        ({"maker": "x = Concat<axis=2>(z, z, z)"}, {}),
        ({"tail": f"{READER} t = Softmax(n) y = Add(c, t)"}, {}),
        ({"gain": np.full(96, 1e-4, np.float32)}, {}),
        ({"width": 40}, {}),
        ({"norm": "[norm] " + LAYER}, {"layer_precisions": {"norm": "fp32"}}),
        ({}, {"precision": "tf32"}),
    ],
    ids=["output", "wide", "no product", "other reader", "tiny weights", "odd width", "pinned", "tf32"],
)
def test_what_keeps_its_kernel(changes, options):
    kernels = check(
        block(rows="2,9", **changes), {"z": random_array(2, 9, 32)}, "emulator", **{"precision": "fp16", **options}
    )
    assert "reduction" in kernels


OUTLIERS = np.where(np.isin(np.arange(256), [5, 70]), [[1e3], [-1e4]], 0)
HARD_ROWS = {
    "far from zero": 100 + random_array(8, 256),
    "outliers": np.repeat(OUTLIERS, 4, 0) + random_array(8, 256),
    "runs that differ": np.repeat(random_array(8, 16) * 100, 16, 1) + random_array(8, 256) / 10,
    "small": random_array(8, 256) / 1000,
    "constant": np.repeat([[0], [1], [-3.3], [0.1], [777], [6e4], [1e-3], [5]], 256, 1),
}


@pytest.mark.parametrize("kind", HARD_ROWS)
def test_hard_rows_lose_no_more_than_with_a_kernel(kind, device, monkeypatch):
    """Each one-hot input picks a row of the first weights."""
    rows = np.tile(HARD_ROWS[kind], (4, 1)).astype(np.float32)
    norm = "n = LayerNormalization<epsilon=1e-12>(x, gain, shift)"
    model = block(norm, width=256, rows="1,32", maker="x = MatMul(z, w)", w=rows)
    inputs, errors = {"z": np.eye(32, dtype=np.float32)[None]}, {}
    weights = {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}
    centred = rows.astype(np.float64) - rows.mean(1, np.float64, keepdims=True)
    n = centred / np.sqrt(centred.var(1, keepdims=True) + 1e-12) * weights["gain"] + weights["shift"]
    expected = np.maximum(n @ weights["up"] + weights["raised"], 0) @ weights["down"] + weights["lowered"] + n
    for _ in range(2):
        with tk.build(model, device=device, precision="fp16", effort=0, cache_dir=None) as engine:
            has_kernel = any(kernel["name"] == "reduction" for kernel in engine.inspect()["kernels"])
            errors[has_kernel] = relative_error(engine.run(inputs)["y"][0], expected)
        monkeypatch.setattr(order, "PASSES", [run for run in order.PASSES if run is not norms.fold_norms])
    assert errors[False] <= 1.5 * errors[True]


def test_a_half_model_that_normalizes_in_fp32(device):
    norm = """wide = Cast<to=1>(x) p = Pow(wide, two) v = ReduceMean(p, last) e = Add(v, tiny) r = Sqrt(e)
        q = Div(wide, r) narrow = Cast<to=10>(q) n = Mul(gain, narrow)"""
    model = block(norm, rows="2,9")
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    for x in model.graph.initializer:
        if x.name not in ("two", "tiny", "last"):
            x.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(x).astype(np.float16), x.name))
    assert check(model, {"z": random_array(2, 9, 32, dtype=np.float16)}, device, "fp16") == ["matmul"] * 3


def test_rows_chosen_by_data_after_the_norm(device):
    tail = """s = ReduceMax<keepdims=0>(z) c = Cast<to=7>(s) e = Sub(c, last)
        r = Slice(n, zero, e, first) y = MatMul(r, up)"""
    model = block(tail=tail, rows="2,9", zero=np.array([0]), first=np.array([1]))
    assert "reduction" in check(model, {"z": random_array(2, 9, 32)}, device, "fp16")


def test_a_nan_stays_in_its_row(device):
    model, z = block(rows="1,5"), random_array(1, 5, 32)
    z[0, 2, 7] = np.nan
    with tk.build(model, device=device, precision="fp16", effort=0) as engine:
        assert (np.isnan(engine.run({"z": z})["y"]) == np.isnan(reference(model, {"z": z})["y"])).all()


def test_profiles_share_the_folded_weights():
    small, large = ({"B": batch, "S": 64} for batch in (1, 512))
    one, both = (tk.build(block(), device="emulator", precision="fp16", shapes=x).plan for x in (small, [small, large]))
    assert len(both.programs) == 2 and len(both.weights) == len(one.weights)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_kernels_compile(arch, monkeypatch):
    shapes = [{"B": 1, "S": tk.Range(1, 100, 200)}, {"B": 512, "S": 127}]
    kernels = generated_ptx(monkeypatch, block(width=320), arch, "fp16", shapes=shapes)
    assert [name for name, _ in kernels].count("statistics") == 1 and len(kernels) == 9
