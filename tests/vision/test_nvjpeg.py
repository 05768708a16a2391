"""`map` with nvJPEG: on the doubles, and on a real GPU."""

import itertools
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.runtime.jpeg_reader import JpegReader
from tests.runtime.driver_double import no_collection
from tests.vision.doubles import NvJpeg, engine_on_double
from tests.vision.pictures import jpeg, levels_engine, noise


@pytest.fixture
def nvjpeg(double, monkeypatch):
    library = NvJpeg(double)
    monkeypatch.setattr("tensorkiln.runtime.cuda.nvjpeg._library", lambda: library)
    monkeypatch.setattr("tensorkiln.runtime.decoding.NVJPEG_BATCHES", 2)
    yield library
    join_our_threads()


def join_our_threads():
    names = "tensorkiln-nvjpeg", "tensorkiln-map", "tensorkiln-run", "tensorkiln-load"
    for _ in range(2):  # some start others
        for thread in threading.enumerate():
            if thread.name.startswith(names):
                thread.join(20)


def mapped(engine, files, **options):
    return np.concatenate([result["y"] for result in engine.map(files, 8, **options)])


def test_nvjpeg_gives_the_same_pictures_even_if_it_fails(double, nvjpeg):
    files = [jpeg(60 + 3 * n, 300 - n, n) for n in range(11)]  # the first two are too small for it
    with engine_on_double(double) as engine:
        expected = mapped(engine, files, decoder="opencv")
        assert not nvjpeg.decoded
        for nvjpeg.status in (0, 6, 0):
            before = nvjpeg.decoded
            assert np.abs(mapped(engine, files, decoder="nvjpeg") - expected).max() <= 1
            assert (nvjpeg.decoded - before >= 9) == (not nvjpeg.status)


@pytest.mark.parametrize("mode", ["RGB", "BGR"])
def test_nvjpeg_gets_batches_only_if_it_is_right(double, nvjpeg, monkeypatch, mode):
    nvjpeg.mode = mode
    monkeypatch.setattr("tensorkiln.runtime.cuda.jpeg_decoders.TRIAL_AFTER", 8)
    files = [jpeg(70, 90, n) for n in range(8)]
    with engine_on_double(double) as engine:
        expected = mapped(engine, files, decoder="opencv")
        for _ in range(2):  # the first decoder starts, and then the other
            mapped(engine, files)
            join_our_threads()
        before = nvjpeg.decoded
        assert np.abs(mapped(engine, files) - expected).max() <= 1
        assert before and nvjpeg.decoded - before == 8 * (mode == "RGB")


def test_both_decoders_share_a_long_job_of_mixed_items(engine, request, monkeypatch, tmp_path):
    if "double" in request.fixturenames:
        request.getfixturevalue("nvjpeg")
    monkeypatch.setattr("tensorkiln.runtime.cuda.jpeg_decoders.TRIAL_AFTER", 8)
    items = [jpeg(64 + n, 200 - n, n) for n in range(120)]
    for n in range(48, 120):
        (path := tmp_path / f"{n}.jpg").write_bytes(items[n])
        items[n] = path
    items[40:43] = noise(300, 500, 3), {"x": items[41]}, [items[42], noise(5, 5)]
    expected = [engine.run(item)["y"] for item in items]
    for _ in range(2):
        *results, error = engine.map([*items, tmp_path / "missing.jpg"], 8, on_error="return")
        join_our_threads()
        assert "missing.jpg" in str(error)
        assert max(np.abs(result["y"] - y).mean() for result, y in zip(results, expected, strict=True)) < 1.5
    results = engine.map(items, 8)
    next(results)
    results.close()
    assert len(list(engine.map(items[:20], 8))) == 20
    join_our_threads()


@pytest.mark.parametrize("status", [0, 7])
def test_a_long_job_waits_for_nvjpeg_or_its_refusal(double, nvjpeg, monkeypatch, status):
    create = nvjpeg.nvjpegCreateEx
    nvjpeg.nvjpegCreateEx = lambda *arguments: time.sleep(0.2) or status or create(*arguments)
    monkeypatch.setattr("tensorkiln.runtime.decoding.LONG_JOB", 20)
    monkeypatch.setattr("tensorkiln.runtime.mapping.usable_cores", lambda: 2)
    files = [jpeg(70, 90, n) for n in range(40)]
    with engine_on_double(double) as engine:
        expected = mapped(engine, files, decoder="opencv")
        assert np.abs(mapped(engine, files) - expected).max() <= 1
        join_our_threads()
    assert nvjpeg.decoded == (0 if status else 2 * 8 + 32)  # each decoder's trial, and all batches but the first


def test_closing_an_engine_ends_its_readers_and_decoders(
    double,
    nvjpeg,
):
    with engine_on_double(double) as engine:
        mapped(engine, [jpeg(70, 90)] * 8, decoder="nvjpeg")
        join_our_threads()
        (routes,) = engine._backend.idle_routes.values()
        processes = [decoder.reader._worker._child[0] for decoder in routes.jpegs.free]
        del routes
        assert (len(nvjpeg.handles), len(nvjpeg.states)) == (1, 2)
    assert not nvjpeg.handles and not nvjpeg.states
    assert [process.poll() is not None for process in processes] == [True, True]


def test_jobs_that_overlap_or_are_cut_short_mix_nothing_and_free_all_at_once(double, nvjpeg, monkeypatch):
    monkeypatch.setattr("tensorkiln.runtime.decoding.LONG_JOB", 1)
    files = [jpeg(64 + n, 70, n) for n in range(64)]

    def worst_difference(count):
        results = itertools.islice(engine.map(files, 8), count)
        return np.abs(np.concatenate([result["y"] for result in results]) - expected[:count]).max()

    with no_collection():
        with engine_on_double(double) as engine, ThreadPoolExecutor(2) as threads:
            expected = mapped(engine, files, decoder="opencv")
            assert max(threads.map(worst_difference, (1, 64, 20, 64, 1, 9))) <= 1
            join_our_threads()
        assert not nvjpeg.handles and not double.memory


def test_a_reader_finds_the_same_files_with_and_without_its_process(tmp_path, monkeypatch):
    files = {"a.jpg": jpeg(70, 90), "große.JPG": jpeg(300, 300), "cut.jpg": jpeg(70, 90)[:-9], "ü.jpg": jpeg(99, 64)}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    reader = JpegReader(most_pixels=10_000)
    reader.start_process()
    monkeypatch.chdir(tmp_path)
    for uses_process in (True, False):
        reader.pages[:99_999] = bytes(99_999)
        first, *left_out, last = reader.read(["a.jpg", "missing.jpg", *list(files)[1:]])
        assert reader.uses_process == uses_process
        assert (first[2:], left_out, last[2:]) == ((70, 90), [None] * 3, (99, 64))
        assert reader.pages[last[0] : last[0] + last[1]] == files["ü.jpg"]
        monkeypatch.setattr("sys.executable", "/bin/false")
        reader._worker.close()


@pytest.mark.gpu
def test_real_nvjpeg_shows_the_variants_as_opencv_does(data, caplog):
    caplog.set_level(logging.DEBUG, "tensorkiln.runtime")
    engine = levels_engine("cuda", "N,3,224,224", antialias=True)
    files = tk.image_files(data / "images/variants") + tk.image_files(data / "images/imagenet")[:100]
    try:
        found = mapped(engine, files, decoder="nvjpeg")
    except tk.DeviceError as error:
        pytest.skip(f"nvJPEG is not used here: {error}")
    differences = np.abs(found - mapped(engine, files, decoder="opencv")).mean((1, 2, 3))
    assert "left to OpenCV" not in caplog.text
    assert differences.max() < 2, f"median {np.median(differences)}, worst {files[differences.argmax()]}"
