import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tests.sequences.checks import assert_same, build, check
from tests.support import make_model, random_array


def type_name(dtype):
    return onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))).lower()


def top_k(dtype, largest=1, k=None):
    kind, weights = type_name(dtype), {} if k is None else {"k": np.int64([k])}
    return make_model(
        f"""g ({kind}[R,N] x{", int64[1] k" * (k is None)}) => ({kind}[R,K] values, int64[R,K] indices) {{
            values, indices = TopK<largest={largest}>(x, k)
        }}""",
        **weights,
    )


def expected_top(x, k, largest):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    indices = np.argsort(-ranks if largest else ranks, axis=1, kind="stable")[:, :k]
    return {"values": np.take_along_axis(x, indices, 1), "indices": indices}


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "int8", "uint32", "int64", "uint64"])
def test_top_k_orders_extremes_and_ties(device, dtype, largest):
    if dtype.startswith("float"):
        pool = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1, 1 + np.finfo(dtype).eps, -1, -2.5]
    else:
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        pool = [least, least + 1, most, most - 1, most // 2, most // 2 + 1, 0, 1]
    x = np.random.default_rng(0).choice(np.array(pool, dtype), (3, 29))
    assert_same(build(top_k(dtype, largest, 25), device, R=3, N=29).run(x), expected_top(x, 25, largest), 0)


@pytest.mark.parametrize("k", [1, 5, 1500])
def test_top_k_of_long_rows(device, k):
    engine = build(top_k("float32", k=k), device, R=(1, 2, 3), N=(1500, 3000, 300_000))
    for shape in [(2, 2049), (1, 1500)]:
        x = random_array(*shape).round(2)
        assert_same(engine.run(x), expected_top(x, k, 1), 0)


def test_top_k_with_k_as_data(device):
    engine = build(top_k("float32"), device, R=2, N=(1, 10, 1200))
    for length, k in [(1100, 1100), (1100, 3), (7, 0), (1, 1)]:
        x = random_array(2, length)
        assert_same(engine.run({"x": x, "k": [k]}), expected_top(x, k, 1), 0)
    with pytest.raises(tk.InputError, match=r"\bk\b"):
        engine.run({"x": random_array(2, 5), "k": [6]})


def test_non_zero_and_compress(device):
    model = make_model("""g (float[A,3,B] x, bool[C] flags) => (int64[3,N] places, float[A,3,M] kept, float[K] flat) {
        places = NonZero(x)
        kept = Compress<axis=-1>(x, flags)
        flat = Compress(x, flags)
    }""")
    feeds = [
        {"x": random_array(a, 3, b).round() * scale, "flags": random_array(c) * scale > 0}
        for a, b, c, scale in [(2, 9, 7, 1), (1, 4, 4, 0), (0, 4, 0, 1), (3, 2000, 2000, 1)]
    ]
    check(model, device, *feeds, A=(0, 2, 4), B=(1, 2000, 9000), C=(0, 5, 9000))


@pytest.mark.parametrize("attributes", ["sorted=1", "sorted=0", "axis=0", "axis=1, sorted=0"])
def test_unique(device, attributes):
    shape = "P,Q" if "axis" in attributes else "P"
    model = make_model(f"""g (float[A,B] x) => (float[{shape}] y, int64[N] firsts, int64[M] inverse, int64[N] counts) {{
        y, firsts, inverse, counts = Unique<{attributes}>(x)
    }}""")
    feeds = [{"x": (random_array(*shape) * 0.6).round() + 0} for shape in [(12, 3), (3, 11), (1, 1)]]
    check(model, device, *feeds, A=(1, 4, 12), B=(1, 4, 11))


def test_unique_counts_nans_as_one(device):
    model = make_model("g (float[5] x) => (float[N] y, int64[N] firsts) { y, firsts = Unique(x) }")
    outputs = build(model, device).run(np.float32([np.nan, 2, np.nan, 2, -np.inf]))
    assert_same(outputs, {"y": np.float32([-np.inf, 2, np.nan]), "firsts": np.int64([4, 1, 0])})


@pytest.mark.parametrize(("axis", "exclusive", "reverse"), [(0, 0, 0), (1, 1, 1), (2, 1, 0), (-1, 0, 1)])
def test_cum_sum(device, axis, exclusive, reverse):
    model = make_model(
        f"g (float[2,A,B] x) => (float[2,A,B] y) {{ y = CumSum<exclusive={exclusive}, reverse={reverse}>(x, axis) }}",
        axis=np.int64(axis),
    )
    feeds = [{"x": random_array(2, *shape)} for shape in [(5, 7), (1100, 3), (1, 4099)]]
    check(model, device, *feeds, A=(1, 5, 1100), B=(1, 7, 5000))


def test_cum_prod_and_integers_across_chunks(device):
    model = make_model(
        "g (int64[N] x) => (int64[N] total, int64[N] product) { total = CumSum(x, axis) product = CumProd(x, axis) }",
        opset=26,
        axis=np.int64(0),
    )
    x = np.where(random_array(4500) > 0, 3, -1)
    assert_same(build(model, device, N=(1, 10, 10**7)).run(x), {"total": x.cumsum(), "product": x.cumprod()})


@pytest.mark.parametrize("batch_axis", [0, 1])
def test_reverse_sequence(device, batch_axis):
    model = make_model(f"""g (float[N,N,2] x, int64[N] lengths) => (float[N,N,2] y) {{
        y = ReverseSequence<batch_axis={batch_axis}, time_axis={1 - batch_axis}>(x, lengths)
    }}""")
    check(model, device, {"x": random_array(4, 4, 2), "lengths": np.int64([4, 0, 1, 3])}, N=(1, 2, 8))


@pytest.mark.gpu
def test_millions_of_elements():
    x = random_array(2, 3_000_000).round(3)
    for k in (100, 3_000_000):
        assert_same(build(top_k("float32", k=k), "cuda", R=2, N=3_000_000).run(x), expected_top(x, k, 1), 0)
    model = make_model("g (float[2,N] x) => (int64[2,M] y) { positive = Relu(x) y = NonZero(positive) }")
    check(model, "cuda", {"x": x}, N=(1, 1000, 3_000_000))


@pytest.mark.gpu
@pytest.mark.slow
def test_past_two_to_the_31_elements():
    length = 2**30 + 5
    model = make_model(
        """g (int8[2,N] x) => (int8[2,2] values, int64[2,2] indices, int32[2] totals) {
            values, indices = TopK(x, k)
            wide = Cast<to=6>(x)
            sums = CumSum(wide, last)
            totals = Gather<axis=1>(sums, last)
        }""",
        k=np.int64([2]),
        last=np.int64(-1),
    )
    x = np.ones((2, length), np.int8)
    x[1, -1] = 9
    outputs = build(model, "cuda", N=length).run(x)
    assert outputs["indices"].tolist() == [[0, 1], [length - 1, 0]]
    assert outputs["totals"].tolist() == [length, length + 8]
