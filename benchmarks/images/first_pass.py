"""A new process's first pass over a folder, which is all that `tensorkiln run` makes."""

import threading
from pathlib import Path

import tensorkiln as tk
from benchmarks.images.figures import rate
from tensorkiln.runtime.workers import Worker


def in_new_process(engine: Path, folder: Path) -> float:
    """Images a second."""
    with Worker() as worker:
        return worker.call(f"{__name__}:first_pass", engine, folder)


def first_pass(path: Path, folder: Path) -> float:
    with tk.load(path) as engine:
        images_a_second, _ = rate(lambda: list(engine.map(folder)), passes=1)
        wait_for_decoders()
    return images_a_second


def wait_for_decoders() -> None:
    while starting := [thread for thread in threading.enumerate() if thread.name == "tensorkiln-nvjpeg"]:
        starting[0].join()
