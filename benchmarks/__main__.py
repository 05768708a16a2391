"""Check TensorKiln against PyTorch in FP32, then time it beside its peers. Exits 1 if it fails or is wrong."""

import argparse
import sys
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.case import TOLERANCES
from benchmarks.chart import draw_chart
from benchmarks.floor import WEIGHT_BYTES
from benchmarks.models import HEADLINE, MODELS, UNTUNED
from benchmarks.processes import run_cases
from benchmarks.timing import METHOD

GROUPS = {"headline": list(HEADLINE), "untuned": list(UNTUNED)}
USUAL_PEERS = ["eager", "graphs", "compile", "cudnn-fused", "tensorrt", "onnxruntime"]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1, not {text}")
    return int(text)


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__, epilog=METHOD)
    add = parser.add_argument
    add("--models", nargs="+", default=["headline"], choices=[*GROUPS, *HEADLINE, *UNTUNED])
    add("--batches", nargs="+", type=positive, help="default: each model's own, with 8 bits only at the largest")
    add("--precisions", nargs="*", default=["fp16"], choices=TOLERANCES, help="ours; none times only the peers")
    add("--peers", nargs="*", default=USUAL_PEERS, choices=[*USUAL_PEERS, "max-autotune"], help="the last is slow")
    add("--out", type=Path, default=Path("benchmark-results"), help="folder for results.json and chart.png")
    add("--profile", action="store_true", help="also time each of our kernels")
    add("--effort", type=int, help="passed to tk.build")
    add("--timing-cache", type=Path, help="passed to tk.build; default: an empty one for each build")
    add("--rounds", type=positive, default=7, help="turns that each contender gets")
    add("--timeout", type=positive, default=900, help="seconds for a case to get ready, and again to be measured")
    add("--device", default="cuda", choices=["cuda", "cpu", "emulator"], help="the last two only try the benchmark out")
    add("--small", action="store_true", help="few and narrow layers, to try the benchmark out")
    return parser.parse_args(arguments)


def options_for(name: str, batch: int, options: argparse.Namespace) -> argparse.Namespace:
    if options.batches or batch == max(MODELS[name].batches):
        return options
    precisions = [precision for precision in options.precisions if WEIGHT_BYTES[precision] > 1]
    return argparse.Namespace(**vars(options) | {"precisions": precisions})


def main() -> int:
    options = parse_options()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("The benchmarks need an NVIDIA GPU, and PyTorch sees none.")
    names = dict.fromkeys(name for choice in options.models for name in GROUPS.get(choice, [choice]))
    cases = [
        (name, batch, options_for(name, batch, options))
        for name in names
        for batch in options.batches or MODELS[name].batches
    ]
    options.out.mkdir(parents=True, exist_ok=True)
    results = report.describe_run("benchmarks") | {"card": None, "method": METHOD, "cases": []}
    for case in run_cases(cases):
        results["card"] = case.pop("card", results["card"])
        results["cases"].append(case)
        report.print_case(case)
        report.write_json(options.out / "results.json", results)  # a run that is cut short keeps what it has
    report.print_summary(results["cases"])
    print(f"{results['card']}; results in {options.out}", flush=True)
    draw_chart(options.out / "chart.png", results)
    return int(any(row["status"] != "ok" for _, row in report.our_rows(results["cases"])))


if __name__ == "__main__":
    sys.exit(main())
