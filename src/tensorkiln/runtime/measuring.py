"""Inputs to time an engine with, and the timing loops."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.plan.describe import describe_launch
from tensorkiln.plan.program import Plan
from tensorkiln.runtime.backend import PHASES, Session
from tensorkiln.runtime.tensors import Signature


def sample_inputs(signature: Signature, shapes: Mapping[str, Sequence[int]]) -> dict[str, np.ndarray]:
    """Random floats, and zeros for the rest, since zero is a valid index. Images are uint8, with channels last."""
    generator = np.random.default_rng(0)
    given = signature.input_shapes({info.name: info.ranges[0].opt for info in signature.inputs} | dict(shapes))
    signature.bind(given)
    samples = {
        info.name: np.zeros(shape, info.dtype)
        if info.dtype.kind in "biu"
        else generator.random(shape, np.float32).astype(info.dtype, copy=False)
        for info, shape in zip(signature.inputs, given, strict=True)
    }
    for name, port in signature.images.items():
        shape = len(samples[name]), port.height, port.width, port.options.channels
        samples[name] = generator.integers(0, 256, shape, np.uint8)
    return samples


def time_runs(session: Session, values: Sequence[Any], runs: int, warmup: int, seconds: float) -> dict[str, np.ndarray]:
    for _ in range(warmup):
        session.time_run(values)
    samples: list[tuple[float, ...]] = []
    end = time.perf_counter() + seconds
    while len(samples) < max(runs, 1) or time.perf_counter() < end:
        samples.append(session.time_run(values))
    return dict(zip(PHASES, np.array(samples).T, strict=True))


def time_kernels(session: Session, plan: Plan, values: Sequence[Any], runs: int) -> list[dict[str, Any]]:
    samples = [session.time_launches(values) for _ in range(max(runs, 1))]
    return [
        describe_launch(plan, times[0][1], times[0][0]) | {"ms": statistics.median(ms for _, _, ms in times)}
        for times in zip(*samples, strict=True)
    ]
