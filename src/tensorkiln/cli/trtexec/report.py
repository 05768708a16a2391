"""The log and the JSON files, in the forms that scripts read from trtexec."""

from __future__ import annotations

import json
import logging
import sys
import time
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tensorkiln as tk

PROFILE_RUNS = 20
_PHASES = ("Enq", "H2d", "Compute", "D2h")


def say(message: str, letter: str = "I") -> None:
    stream = sys.stdout if letter in "IV" else sys.stderr
    print(f"[{time.strftime('%m/%d/%Y-%H:%M:%S')}] [{letter}] {message}", file=stream, flush=True)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), "V" if record.levelno < logging.WARNING else record.levelname[0])


def start_log(is_verbose: bool) -> None:
    logger = logging.getLogger("tensorkiln")
    logger.setLevel(logging.DEBUG if is_verbose else logging.WARNING)
    logger.handlers = [_Handler()]


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def performance(times: np.ndarray, flags: Namespace) -> None:
    enqueue, upload, compute, download = (times[..., 1] - times[..., 0]).T
    latency = upload + compute + download
    seconds = (times[:, 1:].max() - times[:, 1:].min()) / 1e3
    say(f"Timing trace has {len(times)} queries over {seconds:g} s")
    for end in range(flags.avgRuns, len(times) + 1, flags.avgRuns):
        gpu, host, queue = (each[end - flags.avgRuns : end].mean() for each in (compute, latency, enqueue))
        say(
            f"Average on {flags.avgRuns} runs - GPU latency: {gpu:g} ms - Host latency: {host:g} ms "
            f"(enqueue {queue:g} ms)"
        )
    say("=== Performance summary ===")
    say(f"Throughput: {_number(len(times) / seconds)} qps")
    titles = ("Latency", "Enqueue Time", "H2D Latency", "GPU Compute Time", "D2H Latency")
    for title, series in zip(titles, (latency, enqueue, upload, compute, download), strict=True):
        figures = {"min": series.min(), "max": series.max(), "mean": series.mean(), "median": np.median(series)}
        figures |= {f"percentile({share:g}%)": np.percentile(series, share) for share in flags.percentile}
        say(f"{title}: " + ", ".join(f"{name} = {_number(ms)} ms" for name, ms in figures.items()))
    say(f"Total Host Walltime: {_number(seconds)} s")
    say(f"Total GPU Compute Time: {_number(compute.sum() / 1e3)} s")
    if flags.exportTimes:
        keys = [f"{end}{phase}Ms" for phase in _PHASES for end in ("start", "end")]
        keys += ["h2dMs", "computeMs", "d2hMs", "latencyMs"]
        rows = np.column_stack([times.reshape(len(times), -1), upload, compute, download, latency]).tolist()
        _export(flags.exportTimes, [dict(zip(keys, row, strict=True)) for row in rows])


def outputs(arrays: Mapping[str, np.ndarray], flags: Namespace) -> None:
    if flags.dumpOutput:
        say("Output Tensors:")
        for name, array in arrays.items():
            say(f"{name}: ({shape_text(array.shape)})")
            say(" ".join(f"{value:g}" for value in array.ravel().tolist()))
    if flags.exportOutput:
        entries = [
            {"name": n, "dimensions": shape_text(a.shape), "values": a.ravel().tolist()} for n, a in arrays.items()
        ]
        _export(flags.exportOutput, entries)


def layers(engine: tk.Engine, flags: Namespace) -> None:
    entries = [{"Name": _name(each), "LayerType": each["name"], **each} for each in engine.inspect()["kernels"]]
    if flags.dumpLayerInfo:
        say("Layer Information:")
        for entry in entries:
            say(f"Name: {entry['Name']}, LayerType: {entry['name']}, Precision: {entry['precision']}")
    if flags.exportLayerInfo:
        bindings = [info.name for info in (*engine.inputs, *engine.outputs)]
        _export(flags.exportLayerInfo, {"Layers": entries, "Bindings": bindings})


def profile(kernels: Sequence[Mapping[str, Any]], flags: Namespace) -> None:
    """Only each kernel's median is kept, so it stands for the average too."""
    total = sum(kernel["ms"] for kernel in kernels) or 1
    rows = [(k["ms"] * PROFILE_RUNS, k["ms"], k["ms"], 100 * k["ms"] / total, _name(k)) for k in kernels]
    if flags.dumpProfile:
        say(f"=== Profile ({PROFILE_RUNS} iterations ) ===")
        say("   Time(ms)     Avg.(ms)   Median(ms)   Time(%)   Layer")
        for row in rows:
            say("{:11.2f} {:12.4f} {:12.4f} {:9.1f}   {}".format(*row))
    if flags.exportProfile:
        keys = ("timeMs", "averageMs", "medianMs", "percentage", "name")
        _export(flags.exportProfile, [{"count": PROFILE_RUNS}, *(dict(zip(keys, row, strict=True)) for row in rows)])


def _name(kernel: Mapping[str, Any]) -> str:
    return " + ".join(kernel["nodes"]) or kernel["name"]


def _number(value: float) -> str:
    """Never with an exponent, which scripts' patterns don't expect."""
    return np.format_float_positional(value, precision=6, fractional=False, trim="-")


def _export(path: Path, content: object) -> None:
    try:
        path.write_text(json.dumps(content), encoding="utf-8")
    except OSError as error:
        raise tk.InputError(f"Can't write '{path}': {error.strerror}.") from error
