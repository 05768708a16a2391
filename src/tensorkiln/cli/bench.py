"""`tensorkiln bench`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import typer

import tensorkiln as tk
from tensorkiln.cli import arrays
from tensorkiln.cli.commands import Json
from tensorkiln.cli.display import nodes_text, print_json, print_table, progress_bars, shape_text
from tensorkiln.cli.models import BuildFlags, ModelOrEngine, is_engine, parse_shapes
from tensorkiln.cli.run import engine_inputs

_PHASES = {
    "latency": "Latency, host to host",
    "compute": "Compute",
    "enqueue": "Enqueue",
    "upload": "Upload",
    "download": "Download",
}
_PERCENTILES = {"min": 0, "median": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}
# Timing runs in this many stretches, so that a bar can move between them.
_ROUNDS = 10


def bench(
    model: ModelOrEngine,
    inputs: arrays.InputFiles = None,
    *,
    warmup: Annotated[int, typer.Option(min=0, help="Runs before timing starts.")] = 10,
    runs: Annotated[int, typer.Option(min=1, help="The least number of timed runs.")] = 10,
    seconds: Annotated[float, typer.Option(min=0, help="The least time to spend on them.")] = 2.0,
    kernels: Annotated[bool, typer.Option("--kernels", help="Also time each kernel alone.")] = False,
    flags: BuildFlags,
    as_json: Json = False,
) -> None:
    """Time an engine or a model, on given or random inputs. For an engine, --shape picks the shape to time."""
    given = arrays.read_arrays(inputs or ())
    with flags.open(model, takes_shape=not given) as engine:
        shapes = _fixed_shapes(engine, flags.shape) if flags.shape and is_engine(model) else None
        tensors = engine_inputs(engine, given) if given else engine.sample_inputs(shapes)
        times = _time(engine, tensors, warmup, runs, seconds)
        calls_per_second = 1000 / times["latency"].mean()
        batch = next((array.shape[0] for array in tensors.values() if array.ndim), 1)
        report = {
            "device": engine.device,
            "precision": engine.precision,
            "shapes": {name: list(array.shape) for name, array in tensors.items()},
            "runs": len(times["latency"]),
            "calls_per_second": calls_per_second,
            "items_per_second": calls_per_second * batch,
            **{f"{phase}_ms": _statistics(times[phase]) for phase in _PHASES},
            **({"kernels": engine.time_kernels(tensors)} if kernels else {}),
        }
    (print_json if as_json else _print_report)(report)


def _fixed_shapes(engine: tk.Engine, texts: Sequence[str]) -> dict[str, tuple[int, ...]]:
    sizes, *others = parse_shapes(texts)
    if others or any(isinstance(entry, tk.Range) for entry in sizes.values()):
        raise tk.InputError("An engine is timed at one shape, so --shape takes no range here, and each name once.")
    dimensions = {size for each in engine.inputs for size in each.shape if isinstance(size, str)}
    shapes = {
        each.name: tuple(sizes.get(size, usual) for size, usual in zip(each.shape, each.ranges[0].opt, strict=True))  # type: ignore[arg-type]
        for each in engine.inputs
        if not sizes.keys().isdisjoint(each.shape)
    }
    by_input = {name: entry for name, entry in sizes.items() if name not in dimensions}
    return shapes | {name: (entry,) if isinstance(entry, int) else entry for name, entry in by_input.items()}


def _time(
    engine: tk.Engine, inputs: dict[str, np.ndarray], warmup: int, runs: int, seconds: float
) -> dict[str, np.ndarray]:
    rounds = min(_ROUNDS, runs)
    stretches = []
    with progress_bars() as progress:
        for done in range(rounds):
            if progress:
                progress("Timing", done, rounds)
            share = len(range(done, runs, rounds))
            stretches.append(engine.time_runs(inputs, share, warmup if done == 0 else min(warmup, 1), seconds / rounds))
    return {phase: np.concatenate([stretch[phase] for stretch in stretches]) for phase in _PHASES}


def _statistics(times: np.ndarray) -> dict[str, float]:
    return {"mean": float(times.mean())} | {name: float(np.percentile(times, q)) for name, q in _PERCENTILES.items()}


def _print_report(report: dict[str, Any]) -> None:
    shapes = ", ".join(f"{name} {shape_text(shape)}" for name, shape in report["shapes"].items())
    print(f"{report['runs']} runs on {report['device']} in {report['precision']}: {shapes}")
    print(f"Throughput: {report['calls_per_second']:,.1f} calls/s, {report['items_per_second']:,.1f} items/s\n")
    phases = _PHASES if report["device"].startswith("cuda") else ["latency"]
    rows = ((_PHASES[phase], *(f"{ms:.3f}" for ms in report[f"{phase}_ms"].values())) for phase in phases)
    print_table(("ms", "mean", *_PERCENTILES), rows)
    if kernels := sorted(report.get("kernels", ()), key=lambda kernel: -kernel["ms"]):
        total = sum(kernel["ms"] for kernel in kernels) or 1
        print()
        print_table(
            ("ms", "Share", "Kernel", "Nodes"),
            ((f"{k['ms']:.4f}", f"{k['ms'] / total:.1%}", k["name"], nodes_text(k["nodes"])) for k in kernels),
        )
    elif "kernels" in report:
        print("\nThis engine has no kernels of its own to time.")
