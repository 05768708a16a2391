"""Other values of the runtime's own settings, to tell which suit a machine."""

import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import cv2
import numpy as np

import tensorkiln as tk
from benchmarks.images.figures import Figures, median_ms, rate
from tensorkiln.runtime import decoding

_BAND_KIB = (384, 768, 4096)
# Batches at once for nvJPEG, and for OpenCV beside it.
_BATCHES = ((1, 0), (2, 0), (3, 0), (5, 0), (7, 0), (3, 1), (3, 2), (5, 1), (5, 2), (7, 1))


def for_frames(figures: Figures, engine: tk.Engine, next_frame: Callable[[], np.ndarray]) -> None:
    from tensorkiln.runtime.cuda import image_upload

    def run(all_cores_bytes: int, band_kib: int) -> None:
        image_upload.ALL_CORES_BYTES, image_upload.BAND_BYTES = all_cores_bytes, band_kib << 10
        engine.run(next_frame())

    calls = {"ours, if OpenCV's threads gather": partial(run, 0, _BAND_KIB[0])}
    calls |= {f"ours, if one thread gathers, with BAND_BYTES of {n} KiB": partial(run, 1 << 40, n) for n in _BAND_KIB}
    with mock.patch.multiple(image_upload, ALL_CORES_BYTES=0, BAND_BYTES=0):
        times = median_ms(calls, 3, 25)
        # Threads fall asleep between a camera's frames.
        for name in list(calls)[::2][:2]:
            times[f"{name}, after a pause"] = _after_pauses(calls[name])
    for name, ms in (times | _gathering_alone(next_frame)).items():
        figures.add(name, ms, "ms")


def _after_pauses(call: Callable[[], object]) -> float:
    seconds = []
    for _ in range(11):
        time.sleep(0.02)
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return 1e3 * float(np.median(seconds))


def _gathering_alone(next_frame: Callable[[], np.ndarray]) -> dict[str, float]:
    """Every third row, into pinned memory."""
    from tensorkiln.runtime.cuda.gpu import open_gpu
    from tensorkiln.runtime.cuda.memory import PinnedMemory

    shape = next_frame()[1::3].shape
    memory = PinnedMemory(open_gpu(0), int(np.prod(shape)))
    pinned, rows = memory.array.reshape(shape), 1 + 3 * np.arange(shape[0])
    ways = {
        "gathering alone, by take": lambda: next_frame().take(rows, 0, pinned, "clip"),
        "gathering alone, by a strided copy": lambda: np.copyto(pinned, next_frame()[1::3]),
        "gathering alone, by OpenCV": lambda: cv2.cvtColor(next_frame()[1::3], cv2.COLOR_BGR2RGB, pinned),
    }
    return median_ms(ways, 3, 25)


def for_folders(figures: Figures, engine: tk.Engine, paths: list[Path]) -> None:
    """Needs an engine that has just mapped JPEGs. Making decoders takes long, so all settings share one set."""
    (routes,) = engine._backend.idle_routes.values()
    if not routes.jpegs.is_in_use:
        return
    usual, half = routes.jpegs.free, paths[: len(paths) // 2]
    batch = paths[: engine.inputs[0].ranges[0].max[0]]
    decoders = usual + [routes.jpegs.new_decoder(batch) for _ in range(max(_BATCHES)[0] - len(usual))]
    wait_for_decoders()

    def time_setting(name: str, nvjpeg: int, opencv: int, items: list) -> None:
        routes.jpegs.free = decoders[:nvjpeg]
        with mock.patch.multiple(decoding, NVJPEG_BATCHES=nvjpeg, OPENCV_BATCHES_BESIDE=opencv):
            found = rate(lambda: list(engine.map(items)), passes=1)[0]
        figures.add(f"{name}NVJPEG_BATCHES {nvjpeg}, OPENCV_BATCHES_BESIDE {opencv}", found, "images/s")

    for nvjpeg, opencv in _BATCHES:
        time_setting("", nvjpeg, opencv, half if nvjpeg > 1 else half[: len(half) // 4])
    for decoder in decoders:
        decoder.reader.uses_process = False
    time_setting("read by threads: ", decoding.NVJPEG_BATCHES, 0, half)
    routes.jpegs.free = usual


def wait_for_decoders() -> None:
    while starting := [thread for thread in threading.enumerate() if thread.name == "tensorkiln-nvjpeg"]:
        starting[0].join()
