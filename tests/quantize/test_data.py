import tracemalloc

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tests.cli.conftest import cli  # noqa: F401
from tests.quantize.models import checked, error_of, grids, linear, residual, unguarded, weights
from tests.support import make_model, random_array, reference, relative_error

X = random_array(60, 16)


def build(calibration, **options):
    return tk.build(linear(), precision="int8", device="cpu", calibration=calibration, **options)


@pytest.mark.parametrize("method", ["mse", "entropy", "minmax", "percentile"])
def test_order_and_batch_size_change_nothing(method):
    shuffled = np.random.default_rng(0).permutation(X)
    forms = [X, ({"x": batch} for batch in np.array_split(shuffled, 7)), list(shuffled.astype(np.float64))]
    first, *others = (tk.quantize(linear(), tk.Calibration(data, method)) for data in forms)
    assert {other.fingerprint() for other in others} == {first.fingerprint()}
    one_by_one = tk.quantize(linear(), tk.Calibration(X, method, batch_size=1))
    np.testing.assert_allclose([*grids(one_by_one).values()], [*grids(first).values()], rtol=1e-5)


def test_a_generator_may_reuse_its_buffer():
    def batches():
        buffer = np.empty((6, 16), np.float32)
        for batch in np.split(X, 10):
            buffer[...] = batch
            yield buffer

    assert tk.quantize(linear(), batches()).fingerprint() == tk.quantize(linear(), X).fingerprint()


def test_several_inputs_of_open_lengths():
    graph = "g (int64[N,T] ids, float[N,T,1] mask) => (float[N,T,8] y) "
    model = make_model(
        graph + "{ e = Gather(table, ids)\n m = Mul(e, mask)\n y = MatMul(m, w) }",
        table=random_array(50, 16),
        w=weights(16, 8),
    )
    random = np.random.default_rng(0)
    batches = [{"ids": random.integers(50, size=(3, n), dtype=np.int32), "mask": np.ones((3, n, 1))} for n in (2, 9, 5)]
    engine = tk.build(model, precision="int8", device="cpu", shapes={"T": tk.Range(1, 4, 20)}, calibration=batches)
    feed = {"ids": random.integers(50, size=(2, 17)), "mask": np.ones((2, 17, 1), np.float32)}
    assert 0 < relative_error(engine.run(feed)["y"], reference(model, feed)["y"]) < 0.03


def test_a_first_axis_that_is_no_batch_is_kept_whole_and_a_mask_may_be_infinite():
    graph = """g (float[N,16] x, float[N,N] mask) => (float[N,8] y) {
        links = Softmax(mask)
        mixed = MatMul(links, x)
        y = MatMul(mixed, w)
    }"""
    model = make_model(graph, w=weights(16, 8))
    feeds = [{"x": X[:n], "mask": np.where(np.tri(n), 0, -np.inf).astype(np.float32)} for n in (5, 9, 12)]
    actual = reference(checked(tk.quantize(model, feeds)), feeds[1])["y"]
    assert 0 < relative_error(actual, reference(model, feeds[1])["y"]) < 0.03


def test_a_fixed_batch_takes_batches_of_any_size():
    model = make_model("g (float[8,16] x) => (float[8,8] y) { y = MatMul(x, w) }", w=weights(16, 8))
    assert 0 < error_of(tk.quantize(model, np.array_split(X, 20)), model, X[:8]) < 0.03


def test_memory_does_not_grow_with_the_data():
    model = make_model("g (float[N,64,4096] x) => (float[N,64,1] y) { y = MatMul(x, w) }", w=weights(4096, 1))
    sample = random_array(1, 64, 4096)
    tracemalloc.start()
    tk.quantize(model, unguarded((sample * (1 + n) for n in range(300)), method="minmax"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 150 * sample.nbytes


def test_an_image_folder_goes_through_the_preprocessing(tmp_path):
    pillow = pytest.importorskip("PIL.Image")
    for number in range(6):
        pixels = np.random.default_rng(number).integers(256, size=(9, 20, 3), dtype=np.uint8)
        pillow.fromarray(pixels).save(tmp_path / f"фото {number}.PNG")
    (tmp_path / "notes.txt").write_text("no image")
    images, paths = tk.ImageInput("bgr", mean=0.5, std=0.25), tk.image_files(tmp_path)
    expected = tk.quantize(residual(), tk.preprocess(paths, images, (1, 3, 8, 8))[0]).fingerprint()
    for data in (tmp_path, paths, [{"x": path.read_bytes()} for path in paths]):
        assert tk.quantize(residual(), data, preprocess=images).fingerprint() == expected
    engine = tk.build(residual(), precision="int8", device="cpu", preprocess=images, calibration=tmp_path)
    assert engine.run(paths)["y"].shape == (6, 10)
    with pytest.raises(tk.InputError, match="preprocess="):
        tk.quantize(residual(), tmp_path)


def test_ranges_set_by_hand_are_kept():
    network = tk.quantize(linear(), unguarded(X, ranges={"x": 12.7, "r": (0, 51)}))
    assert grids(network) == {"x": (pytest.approx(0.1), 0), "r": (pytest.approx(0.2), -128)}
    report = tk.quantize(linear(), tk.Calibration(ranges={"x": 4})).quantization
    assert (report["layers"], report["without_range"], report["checked"]) == (["first"], ["r"], False)


def test_weights_alone_need_no_data(any_device):
    calibration, x = tk.Calibration(weights_only=True), random_array(2, 3, 8, 8)
    network = tk.quantize(residual(), calibration)
    assert not grids(network)
    assert checked(network).ByteSize() < 0.45 * residual().ByteSize()
    engine = tk.build(
        residual(), precision="int8", device=any_device, calibration=calibration, shapes={"N": 2}, effort=0
    )
    assert 0.002 < relative_error(engine.run(x)["y"], reference(residual(), {"x": x})["y"]) < 0.03


def test_calibration_runs_on_the_device_that_is_asked_for(device):
    here, there = (grids(tk.quantize(linear(), unguarded(X[:8], method="minmax", device=d))) for d in ("cpu", device))
    np.testing.assert_allclose([*there.values()], [*here.values()], rtol=1e-4)


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        (None, "needs the ranges"),
        (tk.Calibration(), "needs the ranges"),
        ([], "no samples"),
        (X[:0], "no samples"),
        ("missing", "does not exist"),
        (5, "iterable"),
        ([X, X * np.nan], "NaN in calibration batch 1"),
        ([X * np.inf], "NaN or infinity in '[xr]'"),
        ([np.sign(X) * np.float32(3e38)], "computes NaN or infinity"),
        ([X[:, :5]], "its samples have"),
        ([{"z": X}], "Expected the calibration inputs"),
        ([(X, np.arange(60))], "Expected an array"),
        (tk.Calibration(ranges={"z": 1}), "'z'"),
    ],
)
def test_bad_data_gets_a_clear_error(calibration, message):
    with pytest.raises(tk.Error, match=message):
        build(calibration)


def test_an_empty_folder_and_a_float_precision_are_refused(tmp_path):
    with pytest.raises(tk.InputError, match=r"no \.npy"):
        build(tmp_path)
    with pytest.raises(tk.InputError, match="no images"):
        tk.quantize(residual(), tmp_path, preprocess=tk.ImageInput("rgb"))
    with pytest.raises(tk.InputError, match="goes with the precision"):
        tk.build(linear(), precision="fp16", device="cpu", calibration=X)
    with pytest.raises(tk.InputError, match="sm_89"):
        tk.build(linear(), precision="fp8", arch="sm_87", calibration=X)


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "kl"},
        {"batch_size": 0},
        {"tolerance": -1},
        {"percentile": 0.99},
        {"ranges": {"x": (1, 0)}},
        {"cache": 1},
    ],
)
def test_bad_settings_are_refused_by_name(settings):
    with pytest.raises(tk.InputError, match=next(iter(settings)).rstrip("s")):
        tk.Calibration(X, **settings)


def test_the_command_line(cli):  # noqa: F811
    onnx.save(linear(), "model.onnx")
    np.save("data.npy", X)
    flags = ("--precision", "int8", "--device", "cpu", "--calibration-cache", "model.cache")
    cli("build", "model.onnx", *flags, "--calibration", "data.npy", "--calibration-method", "Min-Max")
    shown = cli("inspect", "model.engine").out
    assert "in int8" in shown and "100.0% of the multiplications" in shown and "12 samples held aside" in shown
    result = cli("build", "model.onnx", *flags)
    assert "unchecked" in result.out and "unchecked" in result.err
    assert "--calibration" in cli("build", "model.onnx", *flags[:4], status=1).err


def test_samples_that_are_all_the_same_are_reported(caplog):
    tk.quantize(linear(), random_array(6, 16))
    assert "the same" not in caplog.text
    tk.quantize(linear(), np.zeros((6, 16), np.float32))  # as from a calibrator that never fills its buffer
    assert "All 6 calibration samples are the same" in caplog.text
