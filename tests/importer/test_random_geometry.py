"""Seeded random attributes for the operators that move windows and cut, at fixed and open sizes."""

import random

import pytest

from tests.importer.support import check_at, model_of
from tests.support import random_array

SEEDS = 12


def listed(rng, count, least, most):
    return [rng.randint(least, most) for _ in range(count)]


def padding(rng, rank, most):
    if rng.random() < 0.3:
        return f'auto_pad="{rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}"'
    return f"pads={listed(rng, 2 * rank, 0, most)}, dilations={listed(rng, rank, 1, 2)}"


def conv(rng, rank):
    groups = rng.choice([1, 2, 4])
    weights = random_array(groups * rng.randint(1, 3), 4 // groups, *listed(rng, rank, 1, 3))
    body = f"y = Conv<{padding(rng, rank, 3)}, strides={listed(rng, rank, 1, 3)}, group={groups}>(x, w)"
    return body, {"w": weights}


def conv_transpose(rng, rank):
    groups, strides = rng.choice([1, 2, 4]), listed(rng, rank, 1, 3)
    pads = padding(rng, rank, 2)
    # With a kernel shorter than the stride, ONNX Runtime's SAME gives less than the size that ONNX defines.
    taps = [rng.randint(stride if "SAME" in pads else 1, 4) for stride in strides]
    weights = random_array(4, rng.randint(1, 3), *taps)
    extra = [rng.randrange(stride) for stride in strides]
    body = f"y = ConvTranspose<{pads}, {strides=}, output_padding={extra}, group={groups}>(x, w, b)"
    return body, {"w": weights, "b": random_array(groups * weights.shape[1])}


def pool(rng, rank):
    kind = rng.choice(["MaxPool<", "LpPool<p=3,", "AveragePool<", "AveragePool<count_include_pad=1,"])
    window = f"kernel_shape={listed(rng, rank, 2, 3)}, strides={listed(rng, rank, 1, 3)}"
    return f"y = {kind} {window}, {padding(rng, rank, 1)}, ceil_mode={rng.randint(0, 1)}>(x)", {}


def resize(rng, rank):
    mode = rng.choice(["nearest", "nearest", "linear", *["cubic"] * (rank == 2)])
    coordinates = rng.choice(
        ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners", "half_pixel_symmetric"]
    )
    rounding = rng.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
    head = f'y = Resize<mode="{mode}", coordinate_transformation_mode="{coordinates}", nearest_mode="{rounding}">'
    if rng.random() < 0.5:
        return f"{head}(x, , s)", {"s": [1, 1, *(rng.choice([0.25, 0.5, 0.6, 1.5, 2.0, 3.0]) for _ in range(rank))]}
    return f"a = Shape<end=2>(x) s = Concat<axis=0>(a, t) {head}(x, , , s)", {"t": listed(rng, rank, 1, 20)}


def cut(rng, rank):
    starts, ends = listed(rng, rank, -14, 14), listed(rng, rank, -14, 14)
    steps = [rng.choice([1, 1, 2, 3, -1, -2]) for _ in range(rank)]
    return "y = Slice(x, a, b, c, d)", {"a": starts, "b": ends, "c": list(range(-rank, 0)), "d": steps}


def pad(rng, rank):
    mode = rng.choice(["constant", "edge", "reflect", "wrap"])
    return f'y = Pad<mode="{mode}">(x, p, , a)', {"p": listed(rng, 2 * rank, -1, 2), "a": list(range(-rank, 0))}


def check(make, seed, device):
    rng = random.Random(seed)
    rank = rng.choice([1, 2, 2, 3])
    body, constants = make(rng, rank)
    model = model_of(body, f"float[N,4,{','.join('DHW'[:rank])}] x", **constants)
    count = rng.choice([1, 3])
    all_sizes = [dict(zip("NDHW", [rng.randint(1, 2), *listed(rng, 3, 5, 12)], strict=True)) for _ in range(count)]
    check_at(model, device, *all_sizes, tolerance=1e-4)


@pytest.mark.parametrize("make", [conv, conv_transpose, pool, resize, cut, pad])
def test_matches_onnx_runtime(make, device):
    for seed in range(SEEDS):
        check(make, seed, device)
