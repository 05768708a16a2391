"""Time whole image pipelines against their peers. It makes its own models and JPEGs."""

import argparse
import json
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tensorkiln.runtime.workers import Worker

PARTS = ("frame", "overhead", "cpu", "folder")


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.images", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--small", action="store_true", help="few and narrow layers, to try the benchmark itself")
    parser.add_argument("--files", type=int, default=12288, help="JPEGs in the folder")
    parser.add_argument("--batch", type=int, default=64, help="for the folder")
    parser.add_argument("--effort", type=int, help="for tk.build. Default: its own, and 1 for the folder's model")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, the slowest to prepare")
    parser.add_argument("--timing-cache", type=Path)
    parser.add_argument("--json", type=Path, help="a file for all figures")
    return parser.parse_args()


def build(function: str, root: Path, options: argparse.Namespace) -> str:
    with Worker() as worker:
        return worker.call(f"benchmarks.images.material:{function}", root, options)


def main() -> None:
    options, started, results = read_options(), time.perf_counter(), {}
    parts = [part for part in PARTS if part in options.parts and (part != "overhead" or options.device == "cuda")]
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        with ThreadPoolExecutor(3) as builders:
            builds = []
            if {"frame", "overhead"} & set(parts):
                builds.append(builders.submit(build, "build_detector", root, options))
            if {"folder", "cpu"} & set(parts):
                builds.append(builders.submit(build, "build_classifier", root, options))
            if "folder" in parts:
                builds.append(builders.submit(build, "write_jpegs", root, options))
            # These take seconds to import, which the builds need not wait for.
            import torch

            from benchmarks.images import calls, folder, frame, material

            torch.set_grad_enabled(False)
            torch.backends.cudnn.benchmark = True
            detector = frame.PeerNetwork(options) if "frame" in parts else None
            print(f"Prepared the peers after {time.perf_counter() - started:.0f} s.", flush=True)
            for job in builds:
                print(job.exception() or job.result(), flush=True)
        card = torch.cuda.get_device_name() if options.device == "cuda" else "no GPU"
        print(f"Ready after {time.perf_counter() - started:.0f} s: {card}, {material.CORES} cores.", flush=True)
        measures = {
            "frame": lambda: frame.measure(root, detector),
            "overhead": lambda: calls.gpu_overhead(root),
            "folder": lambda: folder.measure(root, options),
            "cpu": lambda: calls.cpu_overhead(root),
        }
        for part in parts:
            try:
                results[part] = measures[part]()
            except Exception:
                traceback.print_exc()
            print(f"  (after {time.perf_counter() - started:.0f} s)", flush=True)
            if options.json:
                options.json.write_text(json.dumps({"card": card, "cores": material.CORES, **results}, indent=2))
    print(f"\nDone after {time.perf_counter() - started:.0f} s.")
    raise SystemExit(len(results) < len(parts))


if __name__ == "__main__":
    main()
