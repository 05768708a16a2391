import numpy as np
import pytest

import tensorkiln as tk
from tests.sequences.checks import assert_same, build, check
from tests.support import make_model, random_array, reference


def suppression(centred=0):
    return make_model(f"""
        g (float[B,N,4] boxes, float[B,C,N] scores, int64[1] most, float[1] iou, float[1] least) => (int64[K,3] kept) {{
            kept = NonMaxSuppression<center_point_box={centred}>(boxes, scores, most, iou, least)
        }}""")


def candidates(batch, classes, count, most, iou, least, centred=0, field=40):
    """Whole coordinates, so that overlaps are exact and often equal the threshold; and tied scores."""
    generator = np.random.default_rng(count)
    first, size = generator.integers(0, field, (batch, count, 2)), generator.integers(-6, 12, (batch, count, 2))
    return {
        "boxes": np.concatenate([first, size if centred else first + size], 2).astype(np.float32),
        "scores": generator.random((batch, classes, count), np.float32).round(2),
        "most": np.int64([most]),
        "iou": np.float32([iou]),
        "least": np.float32([least]),
    }


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_with_thresholds_as_data(device, centred):
    cases = [(2, 2, 300, 2**63 - 1, 0.25, 0.1), (1, 1, 520, 150, 0.5, -1), (1, 3, 256, 5, 0, 0.5)]
    nothing = [(1, 1, 9, 0, 0.5, 0), (1, 2, 200, 9, 0.5, 2), (1, 1, 0, 9, 0.5, 0)]
    feeds = [candidates(*case, centred) for case in cases + nothing]
    check(suppression(centred), device, *feeds, B=(1, 1, 2), C=(1, 1, 3), N=(0, 100, 1000))


def test_a_chain_of_overlaps_keeps_every_other_box(device):
    left = np.arange(200, dtype=np.float32)
    feed = candidates(1, 1, 200, 200, 0.2, -1000)
    feed |= {"boxes": np.stack([0 * left, left, 0 * left + 1, left + 2], 1)[None], "scores": -left[None, None]}
    feed["scores"][0, 0, -1] = np.nan
    assert build(suppression(), device, B=1, C=1, N=200).run(feed)["kept"][:, 2].tolist() == list(range(0, 200, 2))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", [(1, 1, 40_000, 10**9, 0.5, 0), (2, 80, 8400, 100, 0.3, 0.6), (1, 4, 9000, 700, 0.3, 0)]
)
def test_suppression_of_many_boxes_on_every_run(case):
    feed, model = candidates(*case, field=300), suppression()
    engine, expected = build(model, "cuda", B=case[0], C=case[1], N=case[2]), reference(model, feed)
    for _ in range(10):
        assert_same(engine.run(feed), expected)


def roi_align(attributes):
    return make_model(f"""g (float[B,3,H,9] x, float[N,4] regions, int64[N] images) => (float[N,3,2,3] y) {{
        y = RoiAlign<output_height=2, output_width=3, spatial_scale=0.5, {attributes}>(x, regions, images)
    }}""")


def regions(*boxes):
    return {"x": random_array(2, 3, 7, 9) - 1, "regions": np.float32(boxes), "images": np.arange(len(boxes)) % 2}


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize(
    "attributes", ["sampling_ratio=2", "sampling_ratio=0", 'coordinate_transformation_mode="output_half_pixel"']
)
def test_roi_align(device, mode, attributes):
    feed = regions([1.3, 2.1, 15.2, 11.7], [-9.1, -5.2, 6.3, 30.4], [4, 4, 4, 4], [-150.3, 3.1, 20.7, 6.2])
    check(roi_align(f'mode="{mode}", {attributes}'), device, feed, B=(1, 1, 2), H=(1, 5, 9), N=(0, 2, 9))


def test_roi_align_survives_bad_regions(device):
    engine = build(roi_align('mode="avg"'), device, B=2, H=7, N=2)
    feed = regions([0, -1e30, 2, 1e30], [np.nan, 0, np.inf, 4])
    assert engine.run(feed)["y"].shape == (2, 3, 2, 3)
    with pytest.raises(tk.InputError, match="out of range"):
        engine.run(feed | {"images": [0, -1]})
