"""A new process's first pass over a folder, which is all that `tensorkiln run` makes, and where its start goes."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any
from unittest import mock

import tensorkiln as tk
from benchmarks.images.figures import Figures, difference, rate
from tensorkiln.runtime.workers import Worker

_RUNTIME = "tensorkiln.runtime."
SETTINGS: dict[str, dict[str, Any]] = {
    "as it is": {},
    "OpenCV working while nvJPEG starts": {"decoding.LONG_JOB": 1 << 30, "cuda.jpeg_decoders.TRIAL_AFTER": 0},
    "one nvJPEG handle": {"cuda.jpeg_decoders.SHARES_HANDLE": True},
    "three decoders": {"decoding.NVJPEG_BATCHES": 3},
}
_WATCHED = (
    "cuda.nvjpeg._library",
    "cuda.nvjpeg._call",
    "cuda.nvjpeg.JpegDecoder.check",
    "jpeg_reader.JpegReader.start_process",
    "jpeg_reader.JpegReader.read",
    "cuda.memory.PinnedMemory.__init__",
    "cuda.memory.DeviceMemory.__init__",
    "cuda.graph.Graph.__init__",
    "engine.Engine.run",
)
_SHOWN_CALLS = 6
_SHARES = (0, 0.01, 0.1, 0.25, 0.5, 0.75, 1)


def measure(figures: Figures, engine: Path, folder: Path) -> None:
    for name, settings in SETTINGS.items():
        try:
            with Worker() as worker:
                first, later, error, lines = worker.call(f"{__name__}:in_new_process", engine, folder, settings)
        except Exception as failure:
            figures.fail(name, failure)
        else:
            note = f"then {later:,.0f}; the passes differ by {error:.1e}"
            figures.add(f"a new process's first pass, {name}", first, "images/s", note)
            print(*(f"      {line}" for line in lines), sep="\n", flush=True)


def in_new_process(path: Path, folder: Path, settings: dict[str, Any]) -> tuple[float, float, float, list[str]]:
    calls: dict[str, list[tuple[float, float]]] = defaultdict(list)
    arrivals: list[float] = []

    def logits() -> list[Any]:
        found = []
        for result in engine.map(photos):
            arrivals.append(time.perf_counter())
            found.extend(result.values())
        return found

    with contextlib.ExitStack() as stack:
        engine, photos = stack.enter_context(tk.load(path)), tk.image_files(folder)
        for name, value in settings.items():
            stack.enter_context(mock.patch(_RUNTIME + name, value))
        for name in _WATCHED:
            stack.enter_context(mock.patch(_RUNTIME + name, _timed(name, calls)))
        start = time.perf_counter()
        first, first_logits = rate(logits, passes=1)
        wait_for_decoders()
        shares = (f"{share:.0%} at {1e3 * (arrivals[int(share * (len(photos) - 1))] - start):.0f}" for share in _SHARES)
        lines = [f"results, in ms: {', '.join(shares)}"]
        lines += [_calls_text(name, sorted(spans), start) for name, spans in list(calls.items())]
        later, later_logits = rate(logits)
    return first, later, difference(first_logits, later_logits), lines


def wait_for_decoders() -> None:
    while starting := [thread for thread in threading.enumerate() if thread.name == "tensorkiln-nvjpeg"]:
        starting[0].join()


def _timed(name: str, calls: dict[str, list[tuple[float, float]]]) -> Callable[..., Any]:
    function = resolve_name(_RUNTIME + name)
    label = function.__qualname__.removesuffix(".__init__")

    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        try:
            return function(*arguments)
        finally:
            calls[arguments[0] if label == "_call" else label].append((start, time.perf_counter() - start))

    return timed


def _calls_text(name: str, spans: list[tuple[float, float]], origin: float) -> str:
    """The longest calls, as their start + their length."""
    longest = sorted(sorted(spans, key=lambda span: -span[1])[:_SHOWN_CALLS])
    shown = " ".join(f"{1e3 * (start - origin):.0f}+{1e3 * seconds:.0f}" for start, seconds in longest)
    return f"{name:<31}{len(spans):>4} calls, {1e3 * sum(seconds for _, seconds in spans):>5.0f} ms; longest: {shown}"
