"""Time a cold build, builds with warm caches, and a new process's way from an engine file to its first answer."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from benchmarks import report
from benchmarks.case import TOLERANCES, as_tensors, relative_error
from benchmarks.exports import export
from benchmarks.models import MODELS

CACHE_VARIABLES = ("TRITON_CACHE_DIR", "TENSORKILN_CACHE", "CUDA_CACHE_PATH")


def probe(caches: Path, *arguments: object) -> report.Record:
    environment = os.environ | {name: str(caches / name) for name in CACHE_VARIABLES}
    command = [sys.executable, "-m", "benchmarks.startup_probe", *map(str, arguments)]
    finished = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=False)
    if finished.returncode:
        sys.exit(f"The {arguments[0]} step ended with code {finished.returncode}.")
    return json.loads(finished.stdout.splitlines()[-1])


def measure(options: argparse.Namespace, folder: Path) -> Iterator[tuple[str, report.Record]]:
    model = MODELS[options.model]
    network, sample = model.network(options.small), model.sample(options.batch, options.small)
    export(model, network, sample, folder / "model.onnx")
    np.savez(folder / "inputs.npz", **{name: tensor.numpy() for name, tensor in sample.items()})

    build = ("build", folder, options.device, "fp16")
    yield "cold build", probe(folder / "first", *build)
    yield "build with a warm timing cache, other caches empty", probe(folder / "second", *build)
    yield "build with warm timing and Triton caches", probe(folder / "second", *build)
    loaded = probe(folder / "third", "load", folder, options.device)
    with np.load(folder / "outputs.npz") as outputs:
        error = relative_error(as_tensors(outputs), as_tensors(network(*sample.values())))
    yield "load and first answer", loaded | {"error": error}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    parser.add_argument("--model", default="resnet50", choices=MODELS)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), help="folder for startup.json")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--small", action="store_true", help="few and narrow layers, to try the benchmark out")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    card = torch.cuda.get_device_name() if options.device == "cuda" and torch.cuda.is_available() else "CPU"
    results = report.describe_run("benchmarks.startup") | {"card": card, "cores": len(os.sched_getaffinity(0))}
    with tempfile.TemporaryDirectory() as folder:
        for step, figures in measure(options, Path(folder)):
            results[step] = figures
            texts = (
                f"{key} {value:.3g}" if isinstance(value, float) else f"{key} {value}" for key, value in figures.items()
            )
            print(f"{step}: {', '.join(texts)}", flush=True)
            report.write_json(options.out / "startup.json", results)
    return 0 if results["load and first answer"]["error"] <= TOLERANCES["fp16"] else 1


if __name__ == "__main__":
    sys.exit(main())
