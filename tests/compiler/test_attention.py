"""Attention: its spellings, its masks, each of its tactics, and what it compiles to."""

import re

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.compiler.kernels.attention import _FULL_GPU, _IDLE_GPU, Blocks, FlashAttention
from tests.compiler.test_ptx import TENSOR_CORES
from tests.compiler.tools import TOLERANCE, check, force, generated_ptx
from tests.support import make_model, random_array, reference, relative_error

LOWEST = np.finfo(np.float32).min
NUMBERS = {"zero": 0, "one": 1, "root": 0.42, "scale": 0.177, "divisor": 5.66, "lowest": LOWEST, "never": -np.inf}
PRODUCT = "kt = Transpose<perm=[0,1,3,2]>(k) products = MatMul(q, kt) s = Mul(products, scale) "
WEIGHTS = " p = Softmax(scores) y = MatMul(p, v)"
GUARDED = " p = Softmax(scores) bad = IsNaN(p) safe = Where(bad, zero, p) y = MatMul(safe, v)"
PADDING = "bias = Where(keep, zero, {}) scores = Add(s, bias)"


def attention(body, q=(2, 3, 19, 24), keys=37, key_heads=None, width=None, opset=20, **constants):
    """A model of q, k, v, and of `keep` [batch, 1, 1, keys] and `full` [batch, 1, queries, keys] if it names them."""
    batch, heads, queries, depth = q
    k = (batch, key_heads or heads, keys, depth)
    shapes = {"q": q, "k": k, "v": (*k[:3], width or depth), "keep": (batch, 1, 1, keys)}
    shapes["full"] = (batch, 1, queries, keys)
    words = set(re.findall(r"\w+", body))
    declared = [
        f"{'bool' if name == 'keep' else 'float'}{list(shapes[name])} {name}" for name in shapes if name in words
    ]
    numbers = {name: np.float32(number) for name, number in NUMBERS.items() if name in words}
    header = f"g ({', '.join(declared)}) => (y)".replace("'", "")
    return make_model(f"{header} {{ {body} }}", opset=opset, **numbers, **constants)


def inputs_for(model, **open_sizes):
    inputs = {}
    for seed, x in enumerate(model.graph.input):
        values = random_array(
            *(d.dim_value or open_sizes[d.dim_param] for d in x.type.tensor_type.shape.dim), seed=seed
        )
        inputs[x.name] = values > -0.5 if x.name == "keep" else values
    if "keep" in inputs:
        inputs["keep"][..., 0] = True
    return inputs


def ints(*numbers):
    return np.array(numbers, np.int64)


SPELLINGS = {
    "scaled scores": lambda: attention(PRODUCT + "scores = Identity(s)" + WEIGHTS),
    "scaled operands": lambda: attention(
        "a = Mul(q, root) b = Mul(root, k) kt = Transpose<perm=[0,1,3,2]>(b) scores = MatMul(a, kt)" + GUARDED
    ),
    "divided, with a full mask": lambda: attention(
        "kt = Transpose<perm=[0,1,3,2]>(k) a = MatMul(q, kt) s = Div(a, divisor) scores = Add(full, s)" + WEIGHTS
    ),
    "negative scale": lambda: attention(PRODUCT + "scores = Neg(s)" + WEIGHTS),
    "masked fill": lambda: attention(PRODUCT + "scores = Where(keep, s, lowest)" + WEIGHTS),
    "constant causal mask": lambda: attention(
        PRODUCT + "scores = Where(past, s, never)" + WEIGHTS, past=np.tri(19, 37, 18, bool)
    ),
    "einsum": lambda: attention(
        """a = Einsum<equation="bhid,bhjd->bhij">(q, k) scores = Mul(a, scale) p = Softmax(scores)
        y = Einsum<equation="bhij,bhjd->bhid">(p, v)"""
    ),
    "three axes, with four for the mask": lambda: attention(
        """q3 = Reshape(q, rows) k3 = Reshape(k, rows) v3 = Reshape(v, rows) kt = Transpose<perm=[0,2,1]>(k3)
        a = MatMul(q3, kt) a4 = Reshape(a, four) masked = Add(a4, full) scores = Reshape(masked, three)
        p = Softmax(scores) y = MatMul(p, v3)""",
        rows=ints(6, -1, 24),
        four=ints(2, 3, 19, 37),
        three=ints(6, 19, 37),
    ),
    "biases by head and by window": lambda: attention(
        PRODUCT + "a = Add(s, by_head) b = Reshape(a, five) c = Add(b, by_window) scores = Reshape(c, four)" + WEIGHTS,
        q=(4, 3, 9, 16),
        keys=9,
        by_head=random_array(1, 3, 9, 9),
        by_window=random_array(1, 2, 1, 9, 9),
        five=ints(2, 2, 3, 9, 9),
        four=ints(4, 3, 9, 9),
    ),
    "one head of keys": lambda: attention(PRODUCT + "scores = Identity(s)" + WEIGHTS, key_heads=1),
    "one query": lambda: attention(PRODUCT + "scores = Add(s, full)" + WEIGHTS, q=(2, 3, 1, 24)),
    "odd head sizes": lambda: attention(PRODUCT + "scores = Identity(s)" + WEIGHTS, q=(2, 3, 19, 13), width=7),
    "epilogue": lambda: attention(PRODUCT + "p = Softmax(s) a = MatMul(p, v) b = Add(a, q) y = Relu(b)"),
    "operator, grouped and causal": lambda: attention(
        "y = Attention<is_causal=1>(q, k, v)", q=(2, 4, 37, 16), key_heads=2, opset=23
    ),
    "operator, capped": lambda: attention("y = Attention<softcap=2.0>(q, k, v)", opset=23),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_is_one_kernel(spelling, device):
    model = SPELLINGS[spelling]()
    assert check(model, inputs_for(model), device) == ["attention"]


@pytest.mark.parametrize("precision", ["tf32", "fp16", "bf16"])
def test_precisions(precision, device):
    model = attention(PRODUCT + PADDING.format("lowest") + GUARDED)
    assert check(model, inputs_for(model), device, precision).count("attention") == 1


@pytest.mark.parametrize(
    "body",
    [
        PRODUCT + "p = Softmax(s) a = MatMul(p, v) seen = ReduceMax(p) y = Add(a, seen)",
        PRODUCT + "p = Softmax<axis=2>(s) y = MatMul(p, v)",
        PRODUCT + "p = Softmax(s) a = Mul(p, full) y = MatMul(a, v)",
    ],
    ids=["weights read elsewhere", "softmax over queries", "weights changed"],
)
def test_what_is_not_attention_is_left_alone(body, device):
    model = attention(body)
    assert "attention" not in check(model, inputs_for(model), device)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("fill", "tail", "whole_row"), [("lowest", WEIGHTS, "mean"), ("never", WEIGHTS, "nan"), ("never", GUARDED, "zero")]
)
def test_masked_blocks_and_rows(fill, tail, whole_row, precision, device, monkeypatch):
    """One sequence is padded on the left, over whole blocks of keys, and the other is all padding."""
    force(monkeypatch, FlashAttention, Blocks(32, 16, 2, 2))
    model = attention(PRODUCT + PADDING.format(fill) + tail, q=(2, 1, 19, 24))
    inputs = inputs_for(model)
    inputs["keep"][0, ..., :34], inputs["keep"][0, ..., 34:], inputs["keep"][1] = False, True, False
    y = tk.build(model, device=device, precision=precision, effort=0, cache_dir=None).run(inputs)["y"]
    assert relative_error(y[0], reference(model, inputs)["y"][0]) < TOLERANCE[precision]
    expected = {"mean": inputs["v"][1].mean(1, keepdims=True), "nan": np.nan, "zero": 0}[whole_row]
    np.testing.assert_allclose(y[1], np.broadcast_to(expected, y[1].shape), atol=TOLERANCE[precision])


CAUSAL = {
    "constant": "scores = Where(past, s, {0})",
    "added": "triangle = Where(past, zero, {0}) scores = Add(s, triangle)",
    "padded too": "seen = And(past, keep) bias = Where(seen, zero, {0}) scores = Add(s, bias)",
}


@pytest.mark.parametrize("fill", ["lowest", "never"])
@pytest.mark.parametrize(("mask", "horizon"), [("constant", 0), ("added", 9), ("padded too", 0), ("constant", -20)])
def test_causal_masks_skip_blocks_with_the_same_result(mask, horizon, fill, device, monkeypatch):
    """Padding on the left, or a negative horizon, leaves rows that see no key."""
    force(monkeypatch, FlashAttention, Blocks(16, 16, 4, 2))
    body = PRODUCT + CAUSAL[mask].format(fill) + GUARDED
    model = attention(body, q=(1, 2, 50, 16), keys=59, past=np.tri(50, 59, horizon, bool))
    inputs = inputs_for(model)
    if "keep" in inputs:
        inputs["keep"][..., :3] = False
    check(model, inputs, device, cache_dir=None)
    # Only a kernel that reads the last value can be poisoned by it.
    inputs["v"][..., -1, :] = np.nan
    y = tk.build(model, device=device, effort=0, cache_dir=None).run(inputs)["y"]
    assert np.isfinite(y[..., 32 if horizon < 0 else 16, :]).all()


def test_a_causal_mask_of_open_length(device, monkeypatch):
    force(monkeypatch, FlashAttention, Blocks(32, 16, 2, 2))
    model = attention("y = Attention<is_causal=1>(q, k, v)", q=(1, 2, "N", 16), keys="N", opset=23)
    inputs = [inputs_for(model, N=length) for length in (1, 33, 70)]
    assert check(model, inputs, device, shapes={"N": tk.Range(1, 32, 70)}, cache_dir=None) == ["attention"]


def test_open_batch_and_lengths_far_from_the_optimum(device):
    model = attention(PRODUCT + PADDING.format("never") + GUARDED, q=("B", 2, "M", 16), keys="N")
    shapes = {"B": tk.Range(1, 2, 3), "M": tk.Range(1, 16, 70), "N": tk.Range(1, 16, 600)}
    sizes = [(1, 1, 1), (3, 70, 600), (2, 17, 513), (1, 3, 64)]
    inputs = [inputs_for(model, B=batch, M=queries, N=keys) for batch, queries, keys in sizes]
    assert check(model, inputs, device, "fp16", shapes=shapes).count("attention") == 1


@pytest.mark.parametrize("keys", [3, 16])
def test_a_few_keys_lose_nothing_to_16_bit_weights(keys, device):
    model = attention("y = Attention(q, k, v)", keys=keys, opset=23)
    inputs = {name: x.astype(np.float16).astype(np.float32) for name, x in inputs_for(model).items()}
    engine = tk.build(model, precision="fp16", device=device, effort=0)
    assert relative_error(engine.run(inputs)["y"], reference(model, inputs)["y"]) < 1e-5


def test_every_tactic(device, monkeypatch):
    """140 keys leave a small last block, and 120 a masked one."""
    models = [
        attention(PRODUCT + "scores = Identity(s)" + WEIGHTS, q=(1, 1, 70, 64), keys=140),
        attention(PRODUCT + PADDING.format("lowest") + WEIGHTS, q=(1, 1, 70, 40), keys=120),
    ]
    tactics = [Blocks(*each) for each in dict.fromkeys(_FULL_GPU + _IDLE_GPU)]
    if device == "emulator":  # which has no use for warps and stages
        tactics = list({(tactic.queries, tactic.keys): tactic for tactic in tactics}.values())
    for number, tactic in enumerate(tactics):
        force(monkeypatch, FlashAttention, tactic)
        for model in models if device == "emulator" else [models[number % 2]]:
            assert "attention" in check(model, inputs_for(model), device, "fp16", cache_dir=None)


def projected(batch, length):
    """Self-attention of 4 heads of 64, with its projections."""
    heads = "".join(
        f"{x}1 = MatMul(x, w{x}) {x}2 = Add({x}1, b{x}) {x}3 = Reshape({x}2, split) "
        f"{x} = Transpose<perm=[0,2,1,3]>({x}3) "
        for x in "qkv"
    )
    return make_model(
        f"""g (float[{batch},{length},256] x, bool[{batch},1,1,{length}] keep) => (y) {{
            {heads} {PRODUCT} {PADDING.format("lowest")} p = Softmax(scores) a = MatMul(p, v)
            t = Transpose<perm=[0,2,1,3]>(a) joined = Reshape(t, join) y = MatMul(joined, wo) }}""",
        **{f"w{x}": random_array(256, 256, seed=ord(x)) / 16 for x in "qkvo"},
        **{f"b{x}": random_array(256, seed=ord(x)) for x in "qkv"},
        **{name: np.float32(NUMBERS[name]) for name in ("scale", "zero", "lowest")},
        split=ints(0, 0, 4, 64),
        join=ints(0, 0, 256),
    )


def test_heads_are_read_from_one_projection_and_each_row_is_as_at_batch_1(device):
    model = projected("B", 21)
    inputs = inputs_for(model, B=4)
    with tk.build(model, device=device, precision="fp16", shapes={"B": tk.Range(1, 4, 4)}, effort=0) as engine:
        kernels = [kernel["name"] for kernel in engine.inspect()["kernels"]]
        assert sorted(kernels) == ["attention", "matmul", "matmul", "pointwise", "pointwise"]  # for x and the mask
        y = engine.run(inputs)["y"]
        assert relative_error(y, reference(model, inputs)["y"]) < TOLERANCE["fp16"]
        for row in range(4):
            alone = engine.run({name: x[row : row + 1] for name, x in inputs.items()})["y"]
            assert relative_error(alone[0], y[row]) < 1e-3


def test_a_mask_beyond_fp16_leaves_later_products_in_fp16():
    body = PRODUCT + "scores = Where(keep, s, lowest) p = Softmax(scores) a = MatMul(p, v) y = MatMul(a, w)"
    kernels = tk.build(attention(body, w=random_array(24, 8)), device="emulator", precision="fp16").inspect()["kernels"]
    assert [(kernel["name"], kernel["precision"]) for kernel in kernels[-2:]] == [
        ("attention", "fp16"),
        ("matmul", "fp16"),
    ]


@pytest.mark.parametrize("arch", TENSOR_CORES)
def test_tensor_cores_and_wide_copies(arch, monkeypatch):
    model, shapes = projected("B", "N"), {"B": tk.Range(1, 32, 32), "N": tk.Range(8, 384, 512)}
    ptx = dict(generated_ptx(monkeypatch, model, arch, "fp16", shapes=shapes, cache_dir=None))["attention"]
    assert TENSOR_CORES[arch] in ptx
    copies = re.findall(r"cp\.async\.c[ag]\.shared\.global.*?\], (0x\w+)", ptx)
    assert "0x10" in copies and "0x2" not in copies
    assert "ld.global.b16" not in ptx and "st.global.v4.b32" in ptx
    assert "ex2.approx" in ptx


def test_the_loops_of_a_causal_mask_compile(monkeypatch):
    body = PRODUCT + CAUSAL["padded too"].format("lowest") + WEIGHTS
    model = attention(body, q=(8, 12, 256, 64), keys=256, past=np.tri(256, dtype=bool))
    ptx = dict(generated_ptx(monkeypatch, model, "sm_90", "bf16", cache_dir=None))["attention"]
    assert TENSOR_CORES["sm_90"] in ptx and "cp.async.cg" in ptx


@pytest.mark.parametrize(("arch", "precision"), [("sm_86", "fp32"), ("sm_90", "tf32")])
def test_the_largest_heads_fit(arch, precision):
    model = attention(PRODUCT + "scores = Identity(s)" + WEIGHTS, q=(1, 1, 64, 256), keys=128)
    engine = tk.build(model, arch=arch, precision=precision)
    assert [kernel["name"] for kernel in engine.inspect()["kernels"]] == ["attention"]
