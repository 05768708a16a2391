"""Latencies by the wall clock, and figures that are printed as they come."""

import resource
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


class Figures(dict[str, Any]):
    def __init__(self, title: str) -> None:
        print(f"\n{title}", flush=True)

    def add(self, name: str, value: float, unit: str, note: str = "") -> None:
        self[name] = {"value": value, "unit": unit, "note": note}
        print(f"  {name:<62}{value:>11,.{0 if abs(value) >= 1000 else 3}f} {unit}  {note}".rstrip(), flush=True)

    def judge(self, name: str, value: float, unit: str, is_met: bool, target: str) -> None:
        self.add(name, value, unit, f"target {target}: {'met' if is_met else 'MISSED'}")

    def fail(self, name: str, error: Exception) -> None:
        self[name] = {"failure": repr(error)}
        print(f"  {name}: {error!r}"[:400], flush=True)


def median_ms(calls: dict[str, Callable[[], Any]], rounds: int = 5, repeats: int = 40) -> dict[str, float]:
    """Of single calls that wait for their own work. Contenders take turns, and warm up again on each."""
    samples = defaultdict(list)
    for name, call in list(calls.items()) * rounds:
        for repeat in range(-3, repeats):
            start = time.perf_counter()
            call()
            if repeat >= 0:
                samples[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(seconds) for name, seconds in samples.items()}


def rate_and_load(run: Callable[[], Sequence[object]]) -> tuple[float, str]:
    """Images a second in one pass, and how busy the process was. Idle cores mean waiting, as for the GIL."""
    before, start = resource.getrusage(resource.RUSAGE_SELF), time.perf_counter()
    count = len(run())
    after, seconds = resource.getrusage(resource.RUSAGE_SELF), time.perf_counter() - start
    user, system = (after.ru_utime - before.ru_utime) / seconds, (after.ru_stime - before.ru_stime) / seconds
    return count / seconds, f"{user:.1f} cores busy, and {system:.1f} in the system"


def rate(run: Callable[[], Sequence[object]], passes: int = 2) -> tuple[float, Sequence[object]]:
    """Images a second in the best pass, and its results. The first pass starts workers and allocates."""
    rates = []
    for _ in range(passes):
        start = time.perf_counter()
        results = run()
        rates.append(len(results) / (time.perf_counter() - start))
    return max(rates), results


def difference(found: Any, expected: Any) -> float:
    """Relative L2."""
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
