"""INT8 on the `cpu` device against ONNX Runtime in FP32: `python -m benchmarks.cpu_int8 resnet50`."""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

import tensorkiln as tk
from benchmarks.accuracy import DATA, exported, options_for, photos
from benchmarks.pretrained import CLASSIFIERS, SIDE

RUNS_IN_A_ROW = 3
# A session's threads spin for a while after a run, and would take processors from the other one.
PAUSE_SECONDS = 0.1


def milliseconds(runs: dict[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """In turns, so that other work on the machine slows all alike."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(PAUSE_SECONDS)
            for _ in range(RUNS_IN_A_ROW):
                started = time.perf_counter()
                run()
                times[name].append(1000 * (time.perf_counter() - started))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu_int8", description=__doc__)
    parser.add_argument("model", choices=CLASSIFIERS)
    parser.add_argument("--photos", type=Path, default=DATA / "images" / "imagenet")
    parser.add_argument("--models-dir", type=Path, default=Path("build/pretrained"))
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--samples", type=int, default=200, help="to calibrate on")
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    model, settings = exported(options.model, options.models_dir), options_for(options.model)
    calibration, scored, _ = photos(options.photos)
    network = tk.quantize(model, calibration[: options.samples], device="cpu", **settings)
    peer = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    for batch in options.batches:
        feed = {"image": tk.preprocess(scored[:batch], settings["preprocess"], (batch, 3, SIDE, SIDE))[0]}
        with tk.build(network, precision="int8", device="cpu", shapes={"batch": batch}) as engine:
            runs = {"onnxruntime_fp32": partial(peer.run, None, feed), "int8": partial(engine.run, feed)}
            times = milliseconds(runs, options.rounds)
        figures = {name: {"median_ms": float(np.median(each)), "best_ms": min(each)} for name, each in times.items()}
        print(json.dumps({"model": options.model, "batch": batch, **figures}), flush=True)


if __name__ == "__main__":
    main()
