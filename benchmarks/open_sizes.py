"""What open sizes cost: an open batch beside a fixed one, and one BERT engine on lengths that it has not seen."""

import argparse
import functools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tensorkiln as tk
from benchmarks import peers, report
from benchmarks.__main__ import USUAL_PEERS, positive
from benchmarks.case import TOLERANCES, Case, as_tensors, build_cold, describe_failure, relative_error
from benchmarks.exports import export
from benchmarks.models import MODELS
from benchmarks.timing import METHOD, synchronize, time_in_rounds, time_single

Sample = dict[str, torch.Tensor]
SHORTEST, USUAL, LONGEST = 8, 128, 512
CHECKED_REQUESTS = LONGEST_REQUESTS = 20
RECURRING_LENGTHS = 80  # a few more than a context keeps, which is the hardest case


def model_and_batch(text: str) -> tuple[str, int]:
    name, _, batch = text.partition(":")
    if name not in MODELS:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(MODELS)}, not {name}")
    return name, positive(batch or "8")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.open_sizes", description=__doc__, epilog=METHOD)
    add = parser.add_argument
    add("--models", nargs="*", type=model_and_batch, default=[("resnet50", 8), ("bert", 8)], metavar="NAME:BATCH")
    add("--lengths", action="store_true", help="also feed BERT random lengths; a bare --models runs only this")
    add("--requests", type=positive, default=300, help="how many lengths, each of them once")
    add("--peers", nargs="*", default=USUAL_PEERS, choices=USUAL_PEERS, help="timed at the longest length")
    add("--out", type=Path, default=Path("benchmark-results"), help="folder for open_sizes.json")
    add("--effort", type=int, help="passed to tk.build")
    add("--timing-cache", type=Path, help="passed to tk.build; default: an empty one")
    add("--rounds", type=positive, default=7, help="turns that each contender gets")
    add("--device", default="cuda", choices=["cuda", "cpu"], help="cpu only tries the benchmark out")
    add("--small", action="store_true", help="few and narrow layers, to try the benchmark out")
    parser.set_defaults(precisions=[], profile=False)  # a Case then times only the peers
    return parser.parse_args()


def build(path: Path, shapes: Any, options: argparse.Namespace) -> tuple[tk.Engine, dict[str, Any]]:
    engine, seconds = build_cold(path, options, precision="fp16", shapes=shapes)
    figures = {"build_s": seconds, "kernels": len(engine.inspect()["kernels"])}
    print(f"  built {path.name} in {figures['build_s']:.1f} s: {figures['kernels']} kernels", flush=True)
    return engine, figures


def engine_call(engine: tk.Engine, sample: Sample, device: str) -> peers.Call:
    inputs = {name: tensor.cuda() if device == "cuda" else tensor.numpy() for name, tensor in sample.items()}
    return functools.partial(engine.run, inputs)


def error_of(call: peers.Call, network: torch.nn.Module, sample: Sample, device: str) -> float:
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    reference = network.to(device)(*(tensor.to(device) for tensor in sample.values()))
    outputs = call()
    synchronize()
    return relative_error(as_tensors(outputs), as_tensors(reference))


def open_batch(name: str, batch: int, options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    model = MODELS[name]
    network, sample = model.network(options.small), model.sample(batch, options.small)
    sizes = tk.Range(1, batch, 4 * batch)
    shapes = {"static": None, "open": {key: (sizes, *tensor.shape[1:]) for key, tensor in sample.items()}}
    rows, calls = {}, {}
    for kind in shapes:
        path = export(model, network, sample, folder / f"{kind}.onnx", open_sizes=kind == "open")
        engine, rows[kind] = build(path, shapes[kind], options)
        calls[kind] = engine_call(engine, sample, options.device)
    for kind, figures in time_in_rounds(calls, options.rounds).items():
        if "failure" in figures:
            raise figures["failure"]
        row = rows[kind] = rows[kind] | figures | {"error": error_of(calls[kind], network, sample, options.device)}
        print(f"  {kind}: {row['ms']:.4f} ms, latency {row['latency_ms']:.4f} ms, error {row['error']:.1e}")
    ratio = rows["open"]["ms"] / rows["static"]["ms"]
    print(f"  open over static: {ratio:.3f}", flush=True)
    return rows | {"open_over_static": ratio, "error": float(np.max([row["error"] for row in rows.values()]))}


def latencies(name: str, calls: list[peers.Call]) -> dict[str, Any]:
    """The first call, at the usual length, only warms up. Each later entry is called once."""
    for _ in range(10):
        calls[0]()
    host, total = np.array([time_single(call) for call in calls[1:]]).T
    row = {"mean_ms": total.mean(), "p99_ms": np.percentile(total, 99), "host_mean_ms": host.mean()}
    print(f"  {name}: " + ", ".join(f"{key} {value:.4f}" for key, value in row.items()), flush=True)
    return row | {"each_ms": total.tolist()}


def open_length(options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    model, device = MODELS["bert"], options.device
    unseen = np.setdiff1d(np.arange(SHORTEST, LONGEST + 1), [USUAL])
    lengths = np.random.default_rng(0).permutation(unseen)[: options.requests].tolist()
    samples = [model.sample(1, options.small, length, seed=length) for length in [USUAL, *lengths]]
    network = model.network(options.small)
    path = export(model, network, samples[0], folder / "lengths.onnx", open_sizes=True)
    engine, result = build(path, {"batch": 1, "sequence": tk.Range(SHORTEST, USUAL, LONGEST)}, options)

    half = peers.half_network(network, device)
    ours = [engine_call(engine, sample, device) for sample in samples]
    eager = [functools.partial(half, *(tensor.to(device) for tensor in sample.values())) for sample in samples]
    result |= {"lengths": lengths, "ours": latencies("ours", ours), "pytorch": latencies("PyTorch", eager)}
    # Libraries plan once for each shape, so the same requests again show PyTorch at its best.
    result |= {"ours_again": latencies("ours again", ours), "pytorch_again": latencies("PyTorch again", eager)}
    recurring = np.random.default_rng(0).choice(ours[:RECURRING_LENGTHS], 10 * len(lengths))
    result["ours_recurring"] = latencies("ours, recurring lengths", [ours[0], *recurring])
    longest = np.argsort(lengths)[-LONGEST_REQUESTS:]
    result["longest_mean_ms"] = np.take(result["ours"]["each_ms"], longest).mean()
    print(f"  ours from {lengths[longest[0]]} tokens up: mean_ms {result['longest_mean_ms']:.4f}", flush=True)
    checked = list(zip(ours, samples, strict=True))[:CHECKED_REQUESTS]
    result["error"] = float(np.max([error_of(call, network, sample, device) for call, sample in checked]))
    result["mean_over_pytorch"] = result["ours"]["mean_ms"] / result["pytorch"]["mean_ms"]
    print(f"  our mean over PyTorch's: {result['mean_over_pytorch']:.3f}; error {result['error']:.1e}", flush=True)

    result["peers"] = Case("bert", 1, options, folder, LONGEST).measure()["rows"]
    if timed := [row for row in result["peers"] if row["status"] == "ok"]:
        best = min(timed, key=lambda row: row["latency_ms"])
        result["p99_over_best_peer"] = result["ours"]["p99_ms"] / best["latency_ms"]
        print(f"  best peer at {LONGEST}: {best['contender']}, latency {best['latency_ms']:.4f} ms")
        print(f"  our p99 over that: {result['p99_over_best_peer']:.3f}", flush=True)
    return result


def main() -> int:
    options = parse_options()
    torch.set_grad_enabled(False)
    jobs: dict[str, Callable[..., dict[str, Any]]] = {
        f"{name} at {batch}": functools.partial(open_batch, name, batch) for name, batch in options.models
    }
    if options.lengths:
        jobs["bert on random lengths"] = open_length
    options.out.mkdir(parents=True, exist_ok=True)
    card = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    cases: dict[str, Any] = {}
    results = report.describe_run("benchmarks.open_sizes") | {"card": card, "method": METHOD, "cases": cases}
    for title, job in jobs.items():
        print(title, flush=True)
        try:
            with tempfile.TemporaryDirectory() as folder:
                case = job(options, Path(folder))
            cases[title] = case | {"status": "ok" if case["error"] <= TOLERANCES["fp16"] else "wrong"}
        except Exception as error:
            cases[title] = describe_failure(error)
        print(f"  {cases[title].get('traceback', cases[title]['status'])}", flush=True)
        report.write_json(options.out / "open_sizes.json", results)
    return int(any(case["status"] != "ok" for case in cases.values()))


if __name__ == "__main__":
    sys.exit(main())
