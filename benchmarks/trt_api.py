"""Time the TensorRT-style API against `engine.run` on GPU arrays, with fixed and with changing addresses."""

import argparse
import itertools
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

import tensorkiln as tk
import tensorkiln.trt as trt
from benchmarks import report
from benchmarks.case import TOLERANCES, as_tensors, relative_error
from benchmarks.exports import export
from benchmarks.models import MODELS
from benchmarks.timing import METHOD, synchronize, time_in_rounds

ADDRESS_SETS = 4

Tensors = dict[str, torch.Tensor]


def enqueuing(context: trt.IExecutionContext, sets: Sequence[Tensors], stream: int) -> Callable[[], Any]:
    """As scripts do it, with every address set before every call."""
    turns = itertools.cycle(sets)

    def call() -> None:
        for name, tensor in next(turns).items():
            context.set_tensor_address(name, tensor.data_ptr())
        context.execute_async_v3(stream)

    return call


def running(engine: tk.Engine, sets: Sequence[Tensors]) -> Callable[[], Any]:
    turns = itertools.cycle([{info.name: tensors[info.name] for info in engine.inputs} for tensors in sets])
    return lambda: engine.run(next(turns))


def measure(options: argparse.Namespace) -> report.Record:
    model, device = MODELS[options.model], options.device
    network, sample = model.network(options.small), model.sample(options.batch, options.small)
    with tempfile.TemporaryDirectory() as folder:
        path = export(model, network, sample, Path(folder, "model.onnx"))
        built = tk.build(
            path, precision="fp16", device=device, timing_cache=options.timing_cache or ..., cache_dir=None
        )
    engine = trt.Runtime(trt.Logger()).deserialize_cuda_engine(built.to_bytes())
    expected = as_tensors(network(*sample.values()))
    blank = {name: torch.zeros_like(tensor) for name, tensor in zip(model.outputs, expected, strict=True)}
    sets = [{name: x.to(device, copy=True) for name, x in (sample | blank).items()} for _ in range(ADDRESS_SETS)]
    stream = torch.cuda.current_stream().cuda_stream if device == "cuda" else 0
    calls = {}
    for addresses, used in (("fixed", sets[:1]), ("changing", sets)):
        calls[f"engine.run, {addresses}"] = running(engine.native, used)
        calls[f"execute_async_v3, {addresses}"] = enqueuing(engine.create_execution_context(), used, stream)
    results = time_in_rounds(calls, options.rounds)
    for figures in results.values():
        if "failure" in figures:
            raise figures["failure"]
    synchronize()
    error = max(relative_error(as_tensors([tensors[name].cpu() for name in blank]), expected) for tensors in sets)
    return {"calls": results, "error": error}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.trt_api", description=__doc__)
    parser.add_argument("--model", default="resnet50", choices=MODELS)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--timing-cache", type=Path, help="where to remember kernel timings")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), help="folder for trt_api.json")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--small", action="store_true", help="few and narrow layers, to try the benchmark out")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        results = measure(options)
    base = results["calls"]["engine.run, fixed"]
    for name, figures in results["calls"].items():
        times = (f"{key} {figures[key]:.4f} ({figures[key] / base[key] - 1:+.1%})" for key in ("ms", "latency_ms"))
        print(f"{name:28}{'  '.join(times)}  host_ms {figures['host_ms']:.4f}")
    print(f"relative error against PyTorch: {results['error']:.2g}")
    card = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    about = report.describe_run("benchmarks.trt_api") | {"card": card, "method": METHOD}
    report.write_json(options.out / "trt_api.json", about | results)
    return 0 if results["error"] <= TOLERANCES["fp16"] else 1


if __name__ == "__main__":
    sys.exit(main())
