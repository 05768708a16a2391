"""The one timing method that every contender gets."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

BURST_MS = 40
SINGLE_CALLS = 10  # in each round

METHOD = (
    "Contenders take turns, in rounds. ms: the median over rounds of the time per call in a burst of back-to-back "
    "calls, between CUDA events, the second recorded once every stream is idle. latency_ms: the median wall time of "
    "one call and a synchronisation. host_ms: the median time until that call returned. ratio: the best peer's ms over "
    "ours. latency_ratio: the lowest latency_ms of any peer over ours."
)


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def time_single(call: Callable[[], Any]) -> tuple[float, float]:
    """Milliseconds until one call returned, and until its work was done."""
    synchronize()
    start = time.perf_counter()
    outputs = call()
    returned = time.perf_counter()
    synchronize()
    finished = time.perf_counter()
    del outputs
    return (returned - start) * 1e3, (finished - start) * 1e3


def time_burst(call: Callable[[], Any], calls: int) -> float:
    """Milliseconds per call, of calls made back to back."""
    if not torch.cuda.is_initialized():
        return statistics.mean(time_single(call)[1] for _ in range(calls))
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    synchronize()
    start.record()
    start.synchronize()
    for _ in range(calls):
        call()
    # Some contenders work on streams of their own. Waiting for the whole device keeps all of that between the
    # events, and costs everyone the same few microseconds in a burst.
    synchronize()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / calls


def time_in_rounds(calls: dict[str, Callable[[], Any]], rounds: int) -> dict[str, dict[str, Any]]:
    """Each contender's figures (see METHOD), or the exception that it raised, under "failure"."""
    samples: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in calls}
    results: dict[str, dict[str, Any]] = {}
    names = list(calls)
    for turn in range(rounds):
        # Rotating the order shares out the heat that each contender leaves to the next.
        first = turn % max(len(names), 1)
        for name in names[first:] + names[:first]:
            try:
                if name not in results:
                    _time_turn(calls[name], samples[name])
            except Exception as error:
                results[name] = {"failure": error}
    for name, series in samples.items():
        if name not in results:
            results[name] = {key: statistics.median(values) for key, values in series.items()}
            results[name]["rounds_ms"] = series["ms"]
    return results


def _time_turn(call: Callable[[], Any], series: dict[str, list[float]]) -> None:
    estimate_ms = time_burst(call, 3)  # also the warm-up
    series["ms"].append(time_burst(call, max(5, math.ceil(BURST_MS / estimate_ms))))
    for _ in range(SINGLE_CALLS):
        host_ms, latency_ms = time_single(call)
        series["host_ms"].append(host_ms)
        series["latency_ms"].append(latency_ms)
