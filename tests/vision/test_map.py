import itertools
import threading
import time

import numpy as np
import pytest

import tensorkiln as tk
from tests.support import make_model
from tests.vision.pictures import BATCH, jpeg, levels_engine, noise


def doubler(device="cpu"):
    model = make_model("g (float[N,L] x) => (float[N,L] y) { y = Add(x, x) }")
    return tk.build(model, device=device, effort=0, shapes=BATCH | {"L": tk.Range(1, 2, 4)})


def spy_on_batches(engine, monkeypatch):
    sizes, run = [], engine.run
    monkeypatch.setattr(engine, "run", lambda inputs, *rest: sizes.append(len(inputs["x"])) or run(inputs, *rest))
    return sizes


@pytest.mark.parametrize("source", [list, iter])
def test_each_item_gets_what_run_gives_it(any_device, source):
    engine = levels_engine(any_device)
    items = [jpeg(20 + n, 90 - n, n) if n % 3 else noise(5 + n, 40, 3) for n in range(21)]
    items.insert(4, [noise(9, 9), noise(8, 3, 3)])
    results = list(engine.map(source(items), batch_size=8))
    assert len(results) == len(items)
    for place in (0, 1, 4, 5, 21):
        expected = engine.run(items[place])
        np.testing.assert_array_equal(results[place]["y"], expected["y"])
        assert list(results[place].transforms) == list(expected.transforms)


def test_large_photos_are_resized_early_to_the_same_picture(device, monkeypatch):
    monkeypatch.setattr("tensorkiln.runtime.decoding.HOST_BATCH_BYTES", 0)
    for fit in ({"resize": "crop", "crop_fraction": 0.8}, {"align": "center", "antialias": True}):
        engine, image = levels_engine(device, **fit), noise(41, 99, 3)
        (result,), expected = engine.map([image]), engine.run(image)
        assert np.abs(result["y"] - expected["y"]).max() <= 1
        assert result.transforms == expected.transforms


def test_tensors_are_batched_only_on_request_and_where_their_shapes_agree(monkeypatch):
    engine = doubler()
    items = [
        np.full((rows, length), n, np.float32) for n, (rows, length) in enumerate([(1, 2), (3, 2), (2, 3), (15, 3)])
    ]
    sizes = spy_on_batches(engine, monkeypatch)
    for batch_size in (None, 4):
        for result, item in zip(engine.map(items, batch_size), items, strict=True):
            np.testing.assert_array_equal(result["y"], 2 * item)
    assert sizes == [1, 3, 2, 15, 4, 2, 15]


def test_outputs_without_a_row_for_each_image_are_not_batched():
    model = make_model("g (float[N,1,4,4] x) => (float y) { y = ReduceMax<keepdims=0>(x) }")
    engine = tk.build(model, device="cpu", shapes=BATCH, preprocess=tk.ImageInput("gray", scale=1))
    assert [result["y"] for result in engine.map([np.full((4, 4), n, np.uint8) for n in (9, 3, 5)])] == [9, 3, 5]
    with pytest.raises(tk.InputError, match="from 1 to 1"):
        engine.map([], batch_size=2)


def test_a_live_source_never_waits_for_a_full_batch():
    answered = threading.Semaphore(0)

    def camera():
        for _ in range(3):
            yield noise(9, 9)
            assert answered.acquire(timeout=20), "the frame was held back"

    assert len([answered.release() for _ in levels_engine("cpu").map(camera(), batch_size=16)]) == 3


def test_a_source_may_reuse_its_buffer():
    def camera(frame):
        for level in range(60):
            frame[...] = level
            yield frame

    results = levels_engine("cpu").map(camera(np.empty((24, 32), np.uint8)))
    assert [result["y"].max() for result in results] == list(range(60))


def test_an_endless_source_is_read_only_a_little_ahead_and_is_let_go(monkeypatch):
    monkeypatch.setattr("tensorkiln.runtime.mapping.usable_cores", lambda: 2)
    drawn, before = itertools.count(), set(threading.enumerate())
    results = levels_engine("cpu").map((noise(4, 4) for _ in drawn), batch_size=4)
    next(results)
    time.sleep(0.2)
    threads = set(threading.enumerate()) - before
    results.close()
    for thread in threads:
        thread.join(20)
    assert not any(thread.is_alive() for thread in threads)
    assert next(drawn) <= 4 * 6


def test_a_bad_item_fails_alone_and_in_its_place(tmp_path):
    (tmp_path / "cut.jpg").write_bytes(jpeg(99, 99)[:900])
    engine, items = levels_engine("cpu"), [jpeg(9, 9), tmp_path / "cut.jpg", jpeg(7, 7)]
    first, error, last = engine.map(items, on_error="return")
    assert (first.transforms[0].width, last.transforms[0].width) == (9, 7)
    assert isinstance(error, tk.InputError)
    assert len(list(engine.map(items, on_error="skip"))) == 2
    results = engine.map(items)
    next(results)
    with pytest.raises(tk.InputError, match=r"cut\.jpg"):
        next(results)


def test_an_item_that_fails_in_the_model_spares_its_batch():
    model = make_model("g (int64[N] x) => (float[N] y) { y = Gather(table, x) }", table=np.float32([5, 6]))
    results = tk.build(model, device="cpu", shapes=BATCH).map([[0], [7], [1]], batch_size=3, on_error="skip")
    assert [result["y"].item() for result in results] == [5, 6]


def test_an_error_of_the_source_comes_after_its_items():
    def source():
        yield np.ones((1, 1), np.float32)
        raise KeyError("unplugged")

    results = doubler().map(source(), batch_size=4, on_error="skip")
    assert next(results)["y"] == 2
    with pytest.raises(KeyError, match="unplugged"):
        next(results)
    assert list(doubler().map([])) == list(doubler().map(iter([]))) == []


def test_mistakes_that_are_no_items_fault_are_never_skipped():
    engine = levels_engine("cpu")
    with pytest.raises(tk.InputError, match="Put it in a list"):
        engine.map(noise(9, 9, 3))
    with pytest.raises(tk.InputError, match="rbg"):
        engine.map([noise(9, 9, 3)], on_error="skip", array_channels="rbg")
    engine.close()
    with pytest.raises(tk.InputError, match="closed"):
        list(engine.map([noise(9, 9, 3)], on_error="skip"))
