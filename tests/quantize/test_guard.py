import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.build import quantizing
from tensorkiln.quantize.deviation import deviation
from tests.quantize.models import error_of, grids, linear, readers_in_8_bits, residual, unguarded, weights
from tests.support import make_model, random_array, reference, relative_error

X, FRESH = random_array(200, 16), random_array(16, 16, seed=1)


def detector(head):
    """Boxes from 0 to 640 and scores from 0 to 1 in one tensor, which a layer then reads."""
    graph = f"""g (float[N,16] x) => (float[N,8] y) {{
        [boxes] b = MatMul(x, wb)
        s = Sigmoid(b)
        pixels = Mul(s, side)
        [scores] c = MatMul(x, wc)
        p = Sigmoid(c)
        both = Concat<axis=1>(pixels, p)
        [head] y = {head}
    }}"""
    eye = np.eye(8, dtype=np.float32)
    return make_model(graph, wb=weights(16, 4), wc=weights(16, 4, seed=1), side=np.float32(640), eye=eye)


@pytest.mark.parametrize("head", ["Identity(both)", "MatMul(both, eye)"])
def test_a_detectors_scores_survive_beside_its_boxes(any_device, head):
    model = detector(head)
    engine = tk.build(model, precision="int8", device=any_device, calibration=X, effort=0)
    assert relative_error(engine.run(FRESH)["y"][:, 4:], reference(model, {"x": FRESH})["y"][:, 4:]) < 0.02
    assert engine.inspect()["quantization"]["layers"] == ["boxes", "scores"]


def test_the_whole_output_would_hide_the_ruined_scores():
    model = detector("MatMul(both, eye)")
    network = tk.quantize(model, unguarded(X))
    assert error_of(network, model, FRESH) < 0.02 < 0.5 < error_of(network, model, FRESH, np.s_[:, 4:])


def test_a_small_part_that_is_no_probability_is_seen_too():
    expected = random_array(8, 6, 5) * np.float32([100, 100, 100, 100, 1, 1])[:, None]
    actual = expected.copy()
    actual[:, 4:] = 0
    assert deviation([actual], [expected]) > 0.9
    assert deviation([expected * np.nan], [expected]) == np.inf


def test_a_map_of_scores_counts_double_and_a_classifiers_scores_do_not():
    scores = np.random.default_rng(0).random((4, 50, 6), np.float32)
    noisy = scores + random_array(4, 50, 6) / 100
    plain = np.sqrt(np.mean((noisy - scores) ** 2)) / scores.std()
    boxes = np.full((4, 50, 4), 640, np.float32)
    for actual, expected, weight in (
        (noisy, scores, 2),
        (np.dstack([boxes, noisy]), np.dstack([boxes, scores]), 2),
        (noisy * 10, scores * 10, 1),
        (noisy.reshape(4, 300, 1, 1), scores.reshape(4, 300, 1, 1), 1),
    ):
        assert deviation([actual], [expected]) == pytest.approx(weight * plain, rel=1e-3)


def test_a_residual_stream_with_one_huge_channel(any_device):
    graph = """g (float[N,16] x) => (float[N,8] y) {
        [embed] e = MatMul(x, we)
        stream = Add(e, huge)
        [up] u = MatMul(stream, wu)
        g = Gelu(u)
        [down] d = MatMul(g, wd)
        next = Add(stream, d)
        rest = Sub(next, huge)
        [head] y = MatMul(rest, wh)
    }"""
    huge = np.float32([1000] + [0] * 15)
    up = weights(16, 32) * (huge == 0)[:, None]
    model = make_model(graph, we=weights(16, 16), huge=huge, wu=up, wd=weights(32, 16), wh=weights(16, 8))
    assert error_of(tk.quantize(model, unguarded(X)), model, FRESH) > 0.5
    engine = tk.build(model, precision="int8", device=any_device, calibration=X, effort=0)
    assert engine.inspect()["quantization"]["layers"] == ["embed", "down", "head"]
    assert relative_error(engine.run(FRESH)["y"], reference(model, {"x": FRESH})["y"]) < 0.08


def test_a_residual_sum_reads_floats_when_sharing_would_hurt():
    graph = """g (float[N,16] x) => (float[N,16] y) {
        stream = Add(x, huge)
        [branch] b = MatMul(stream, w)
        [sum] next = Add(stream, b)
        y = Sub(next, huge)
    }"""
    huge = np.float32([1000] + [0] * 15)
    network = tk.quantize(make_model(graph, huge=huge, w=weights(16, 16) * (huge == 0)[:, None] / 100), X)
    assert network.quantization["moved"] == ["sum"] and readers_in_8_bits(network) == {"branch"}


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_tighter_tolerance_moves_more_and_holds_on_fresh_data(device, monkeypatch):
    builds = []
    monkeypatch.setattr(quantizing, "build", lambda *args, **options: builds.append(1) or tk.build(*args, **options))
    x, fresh, shares = random_array(160, 3, 8, 8), random_array(32, 3, 8, 8, seed=1), []
    for tolerance in (0.1, 0.007, 1e-4):
        builds.clear()
        network = tk.quantize(residual(), tk.Calibration(x, tolerance=tolerance), device=device)
        assert network.quantization["errors"]["y"] <= tolerance
        assert error_of(network, residual(), fresh) <= 1.3 * tolerance
        assert len(builds) <= 7
        shares.append(network.quantization["share"])
    assert shares[0] > shares[1] > shares[2] == 0


def test_held_aside_samples_do_not_calibrate():
    x = np.eye(10, 16, dtype=np.float32)
    scales = []
    for row in range(10):
        scaled = x.copy()
        scaled[row] *= 100
        scales.append(grids(tk.quantize(linear(), tk.Calibration(scaled, "minmax", tolerance=1e9)))["x"][0])
    assert min(scales) == pytest.approx(1 / 255) and max(scales) == pytest.approx(100 / 255)


def test_choices_are_judged_by_what_they_choose_from():
    graph = """g (float[N,16] x) => (int64[N,3] order, float[N,8] y) {
        [before] scores = MatMul(x, a)
        best, order = TopK(scores, k)
        [after] y = MatMul(best, b)
    }"""
    report = tk.quantize(make_model(graph, a=weights(16, 50), b=weights(3, 8), k=[3]), X).quantization
    assert list(report["errors"]) == ["scores"] and report["layers"] == ["before"]


def test_a_layer_pinned_to_8_bits_is_not_moved():
    calibration = tk.Calibration(X, tolerance=1e-4)
    with pytest.raises(tk.ModelError, match="above the tolerance"):
        tk.quantize(linear(), calibration, layer_precisions={"first": "int8"})
    with pytest.raises(tk.InputError, match="precision of 'first'"):
        tk.build(linear(), device="cpu", layer_precisions={"first": "int8"})


def test_the_guard_makes_the_same_choice_on_our_own_kernels(device):
    model = detector("MatMul(both, eye)")
    here, there = (tk.quantize(model, tk.Calibration(X[:20], device=d)).quantization["moved"] for d in ("cpu", device))
    assert here == there and there[0] == "head"
