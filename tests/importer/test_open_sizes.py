"""One engine per operator, run at several sizes against ONNX Runtime."""

import numpy as np
import pytest

import tensorkiln as tk
from tests.importer.support import assert_matches, check_at, feeds_for, model_of
from tests.support import random_array

SIZES = ({"N": 1, "H": 5, "W": 7}, {"N": 2, "H": 10, "W": 6}, {"N": 3, "H": 13, "W": 16})
END = 2**63 - 1
HEIGHT = "h = Shape<start=2, end=3>(x)"
SPACE = "s = Shape<start=2>(x)"
WEIGHTS, BIAS = random_array(4, 2, 3, 3), random_array(4)
BYTES = "uint8[N,4,H,W] x"


def int8(*shape):
    return (random_array(*shape) * 40).astype(np.int8)


MODELS = {
    "conv same": model_of('y = Conv<auto_pad="SAME_LOWER", strides=[2,3], group=2>(x, w, b)', w=WEIGHTS, b=BIAS),
    "conv transposed": model_of(
        "y = ConvTranspose<strides=[2,3], pads=[1,0,0,2], output_padding=[1,0], group=2>(x, w, b)", w=WEIGHTS, b=BIAS
    ),
    "conv transposed dilated": model_of("y = ConvTranspose<strides=[1,2], dilations=[2,3]>(x, w)", w=WEIGHTS),
    "conv transposed same": model_of('y = ConvTranspose<strides=[2,2], auto_pad="SAME_UPPER">(x, w)', w=WEIGHTS),
    "max pool ceil": model_of("y = MaxPool<kernel_shape=[3,2], strides=[2,3], pads=[1,1,1,1], ceil_mode=1>(x)"),
    "max pool indices": model_of("m, y = MaxPool<kernel_shape=[2,3], strides=[2,1], storage_order=1>(x)"),
    "average pool": model_of("y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,0,1,2], ceil_mode=1>(x)"),
    "average pool with pads": model_of(
        "y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,0,1,1], ceil_mode=1, count_include_pad=1>(x)"
    ),
    "global pool": model_of("y = GlobalAveragePool(x)"),
    "group norm": model_of("y = GroupNormalization<num_groups=2>(x, b, b)", opset=21, b=BIAS),
    "local response norm": model_of("y = LRN<size=3, alpha=0.5>(x)"),
    "old softmax": model_of("y = Softmax<axis=2>(x)", opset=11),
    "arg max": model_of("r = Round(x) y = ArgMax<axis=2, select_last_index=1, keepdims=0>(r)"),
    "slice from the end": model_of("y = Slice(x, a, b, c, d)", a=[-7, 1], b=[END, 9], c=[2, 3], d=[2, 3]),
    "slice backward": model_of("y = Slice(x, a, b, c, d)", a=[8, -2], b=[-END, 1], c=[2, 3], d=[-1, -2]),
    "split evenly": model_of("a, y = Split<axis=3, num_outputs=2>(x)"),
    "pad reflect": model_of('y = Pad<mode="reflect">(x, p)', p=[0, 0, 3, 0, 0, 1, 2, 4]),
    "pad wrap": model_of('y = Pad<mode="wrap">(x, p)', p=[0, 0, 3, 1, 0, 0, 2, 4]),
    "pad edge and crop": model_of('y = Pad<mode="edge">(x, p)', p=[0, 0, -1, 2, 0, 0, 2, -2]),
    "pad to a multiple": model_of(
        f"{SPACE} n = Neg(s) r = Mod(n, k) p = Concat<axis=0>(z, r) y = Pad(x, p, v)", k=4, z=[0] * 6, v=1.5
    ),
    "tile": model_of("y = Tile(x, r)", r=[2, 1, 1, 3]),
    "reshape": model_of(f"{HEIGHT} s = Concat<axis=0>(a, h) y = Reshape(x, s)", a=[0, -1, 2]),
    "gather the last": model_of("y = Gather<axis=2>(x, i)", i=-1),
    "gather unevenly": model_of("y = Gather<axis=3>(x, i)", i=[[0, -1], [4, 2]]),
    "triangle": model_of("y = Trilu<upper=0>(x, k)", k=1),
    "einsum": model_of('y = Einsum<equation="n...hw,nchv,ck->nkv...w">(x, x, w)', w=random_array(4, 3)),
    "float range": model_of(f"{HEIGHT} q = Squeeze(h) f = Cast<to=1>(q) y = Range(a, f, d)", a=0.5, d=2.0),
    "backward range": model_of(f"{HEIGHT} q = Squeeze(h) y = Range(q, a, d)", a=6, d=-2),
    "upsample": model_of("y = Upsample<scales=[1.0,1.0,2.0,1.5]>(x)", opset=7),
    "nearest to a size": model_of(
        'y = Resize<nearest_mode="floor", coordinate_transformation_mode="asymmetric", axes=[2,3]>(x, , , s)', s=[15, 9]
    ),
    "linear by scales": model_of('y = Resize<mode="linear">(x, , s)', s=[1, 1, 0.7, 2.0]),
    "cubic corners": model_of(
        'y = Resize<mode="cubic", coordinate_transformation_mode="align_corners", axes=[2,3]>(x, , , s)', s=[9, 4]
    ),
    "antialiased": model_of(
        'y = Resize<mode="linear", antialias=1, exclude_outside=1, axes=[2,3]>(x, , , s)', s=[3, 8]
    ),
    "scales from sizes": model_of(
        "a = Shape(x) s = Gather(a, i) f = Cast<to=1>(s) r = Div(t, f) c = Concat<axis=0>(o, r) y = Upsample(x, c)",
        opset=9,
        i=[2, 3],
        t=[26.0, 21.0],
        o=[1.0, 1.0],
    ),
    "integer conv": model_of(
        "y = ConvInteger<pads=[1,1,1,1], group=2>(x, w, z)", BYTES, w=int8(4, 2, 3, 3).view(np.uint8), z=np.uint8(99)
    ),
    "quantized per axis": model_of(
        "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)", s=[0.01, 0.02, 0.1, 1.0], z=int8(4)
    ),
    "dynamic quantization": model_of("y, s, z = DynamicQuantizeLinear(x)"),
    "sequence": model_of("s = SplitToSequence<axis=1, keepdims=0>(x) y = ConcatFromSequence<axis=-1, new_axis=1>(s)"),
}


@pytest.mark.parametrize("name", MODELS)
def test_matches_onnx_runtime(name, device):
    check_at(MODELS[name], device, *SIZES)


@pytest.mark.parametrize("name", ["global pool", "average pool", "linear by scales", "cubic corners", "upsample"])
def test_counts_and_coordinates_stay_exact_in_fp16(name, device):
    """Past 2048, FP16 skips whole numbers, and it ends at 65504."""
    model, sizes = MODELS[name], {"N": 1, "H": 23, "W": 3001}
    shapes = {"N": 1, "H": tk.Range(5, 8, 32), "W": tk.Range(5, 8, 4000)}
    engine = tk.build(model, precision="fp16", device=device, shapes=shapes, effort=0)
    assert_matches(engine, model, {"x": feeds_for(model, sizes)["x"] + 2}, tolerance=2e-3)


@pytest.mark.parametrize("name", ["conv transposed", "slice backward", "tile", "pad wrap", "old softmax", "arg max"])
def test_an_empty_batch(name, device):
    shapes = {"N": tk.Range(0, 1, 2), "H": 5, "W": 7}
    engine = tk.build(MODELS[name], device=device, shapes=shapes, effort=0)
    full, empty = (engine.run(random_array(batch, 4, 5, 7))["y"] for batch in (2, 0))
    assert empty.shape == (0, *full.shape[1:])
