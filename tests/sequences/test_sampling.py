import numpy as np
import pytest

from tests.sequences.checks import assert_same, build, check
from tests.support import make_model, random_array


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "align"), [("nearest", 0), ("linear", 0), ("linear", 1), ("cubic", 0), ("cubic", 1)])
def test_grid_sample(device, mode, align, padding):
    model = make_model(f"""g (float[B,2,H,W] x, float[B,5,N,2] grid) => (float[B,2,5,N] y) {{
        y = GridSample<mode="{mode}", align_corners={align}, padding_mode="{padding}">(x, grid)
    }}""")
    feed = {"x": random_array(2, 2, 4, 6), "grid": random_array(2, 5, 7, 2) * 1.5}
    check(model, device, feed, B=(1, 1, 2), H=(1, 3, 8), W=(1, 3, 8), N=(1, 3, 8))


def test_grid_sample_survives_bad_coordinates(device):
    model = make_model("g (float[1,1,2,2] x, float[1,1,3,2] grid) => (float[1,1,1,3] y) { y = GridSample(x, grid) }")
    grid = np.float32([[[[1e30, 0], [0, -1e30], [np.nan, np.inf]]]])
    assert build(model, device).run({"x": random_array(1, 1, 2, 2), "grid": grid})["y"].ravel()[:2].tolist() == [0, 0]


@pytest.mark.parametrize("align", [0, 1])
def test_spatial_transformer_in_three_dimensions(device, align):
    model = make_model(f"""g (float[B,2,3,H,4] x, float[B,3,4] theta) => (float[B,2,3,H,4] y) {{
        size = Shape(x)
        grid = AffineGrid<align_corners={align}>(theta, size)
        y = GridSample<align_corners={align}>(x, grid)
    }}""")
    check(
        model, device, {"x": random_array(2, 2, 3, 5, 4), "theta": random_array(2, 3, 4) / 2}, B=(1, 1, 2), H=(2, 3, 8)
    )


def test_deform_conv(device):
    model = make_model(
        """g (float[B,4,H,7] x, float[B,24,P,6] offsets, float[B,12,P,6] mask) => (float[B,6,P,6] y) {
            y = DeformConv<group=2, offset_group=2, strides=[2,1], dilations=[1,2], pads=[1,0,1,1]>(
                x, w, offsets, b, mask)
        }""",
        w=random_array(6, 2, 3, 2),
        b=random_array(6),
    )
    feed = {"x": random_array(2, 4, 6, 7), "offsets": random_array(2, 24, 3, 6), "mask": random_array(2, 12, 3, 6)}
    check(model, device, feed, B=(1, 1, 2), H=(3, 4, 8), P=(1, 2, 4))


@pytest.mark.parametrize(
    ("attributes", "blocks"), [("strides=[2,3], pads=[1,0,2,1]", 15), ("strides=[2,2], dilations=[2,3]", 6)]
)
def test_col2im(device, attributes, blocks):
    model = make_model(
        f"g (float[B,12,{blocks}] x) => (float[B,2,8,9] y) {{ y = Col2Im<{attributes}>(x, image, block) }}",
        image=np.int64([8, 9]),
        block=np.int64([3, 2]),
    )
    check(model, device, {"x": random_array(2, 12, blocks)}, B=(1, 1, 2))


@pytest.mark.parametrize("size", ["", ", size"])
def test_max_unpool_undoes_max_pool(device, size):
    model = make_model(f"""g (float[B,2,H,6] x) => (float[B,2,?,6] y) {{
        size = Shape(x)
        pooled, places = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)
        y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(pooled, places{size})
    }}""")
    check(model, device, {"x": random_array(2, 2, 5 if size else 4, 6)}, B=(1, 1, 2), H=(2, 4, 8))


def test_det(device):
    engine = build(make_model("g (float[B,N,N] x) => (float[B] y) { y = Det(x) }"), device, B=(1, 1, 4), N=(1, 3, 100))
    singular, swapped = np.ones((1, 3, 3), np.float32), np.eye(3, dtype=np.float32)[None, ::-1]
    for x in (random_array(3, 4, 4), random_array(1, 1, 1), random_array(1, 35, 35), singular, swapped):
        assert_same(engine.run(x), {"y": np.linalg.det(x.astype(np.float64)).astype(np.float32)}, 1e-4)
