"""Ratios, printed rows and the JSON file."""

import importlib.metadata
import json
import math
import platform
import shlex
import sys
from pathlib import Path
from typing import Any

Record = dict[str, Any]

PACKAGES = {"tensorkiln", "torch", "torchvision", "transformers", "triton", "onnx", "cuda-bindings", "numpy"}
PACKAGE_FAMILIES = ("nvidia-cudnn", "nvidia-cublas", "onnxruntime", "tensorrt")
PROFILE_LINES = 25


def describe_run(module: str) -> Record:
    installed = {package.name.lower(): package.version for package in importlib.metadata.distributions()}
    names = [name for name in installed if name in PACKAGES or name.startswith(PACKAGE_FAMILIES)]
    versions = {name: importlib.metadata.version(name) for name in sorted(names)}
    command = shlex.join(["python", "-m", module, *sys.argv[1:]])
    return {"command": command, "versions": {"python": platform.python_version(), **versions}}


def write_json(path: Path, results: Record) -> None:
    # JSON has no NaN, so the error of an output that holds one becomes null.
    plain = json.loads(json.dumps(results, default=str), parse_constant=lambda _: None)
    path.write_text(json.dumps(plain, indent=1) + "\n", encoding="utf-8")


def add_ratios(rows: list[Record]) -> None:
    """Set each of our rows against the best peer. A contender with wrong outputs takes no part."""
    right = [row for row in rows if row["status"] == "ok"]
    peers = [row for row in right if "precision" not in row]
    for row in right:
        if peers and "precision" in row:
            best = min(peers, key=lambda peer: peer["ms"])
            row["best_peer"], row["best_peer_ms"] = best["contender"], best["ms"]
            row["ratio"] = best["ms"] / row["ms"]
            row["latency_ratio"] = min(peer["latency_ms"] for peer in peers) / row["latency_ms"]


def _label(model: str, batch: int, row: Record) -> str:
    return f"{model:<16}{batch:>4}  {row.get('contender', ''):<16}"


def _problem(row: Record) -> str:
    return f"{row['status'].upper()}: {' '.join(row['reason'].split())[:400]}"


def print_progress(model: str, batch: int, row: Record) -> None:
    if row["status"] in ("failed", "skipped"):
        text = _problem(row)
    else:
        text = f"checked: {row['status']}, error {row['error']:.1e}"
        if "build_s" in row:
            text += f", built in {row['build_s']:.1f} s, {row['kernels']} kernels"
    print(_label(model, batch, row) + text, flush=True)


def format_row(case: Record, row: Record) -> str:
    text = _label(case["model"], case["batch"], row)
    if row["status"] in ("failed", "skipped"):
        return text + _problem(row)
    text += f"{row['ms']:8.3f} ms  single {row['latency_ms']:7.3f}  host {row['host_ms']:6.3f}"
    text += f"  error {row['error']:.1e}"
    if row["status"] == "wrong":
        text += "  WRONG"
    if "precision" in row:
        text += f"  floor {max(row['floor_arithmetic_ms'], row['floor_bytes_ms']):.3f}"
        text += f"  arena {row['arena_over_live']:.3f}x live" if "arena_over_live" in row else ""
        text += "" if row["same_bits"] else "  BITS VARY"
    if "ratio" in row:
        text += f"  {row['ratio']:.2f}x {row['best_peer']} (single {row['latency_ratio']:.2f}x)"
    return text + (f"  {row['reason']}" if "reason" in row else "")


def print_case(case: Record) -> None:
    lines = []
    for row in case["rows"] or [case]:
        lines += row.get("traceback", "").splitlines()[-12:]
        if row["status"] != "skipped":
            lines.append(format_row(case, row))
        lines += _profile_lines(row.get("profile", []))
    print("\n".join(lines), flush=True)


def _profile_lines(kernels: list[Record]) -> list[str]:
    if not kernels:
        return []
    groups: dict[str, list[float]] = {}
    for kernel in kernels:
        groups.setdefault(f"{kernel['name']} {kernel.get('grid', '')}", []).append(kernel["ms"] * 1e3)
    slowest = sorted(groups.items(), key=lambda group: -sum(group[1]))[:PROFILE_LINES]
    heading = f"    {len(kernels)} kernels, {sum(kernel['ms'] for kernel in kernels):.3f} ms in sum; the slowest:"
    return [heading, *(f"    {sum(times):9.1f} us in {len(times):2}  {name[:110]}" for name, times in slowest)]


def our_rows(cases: list[Record]) -> list[tuple[Record, Record]]:
    """A case that failed as a whole stands in for its rows."""
    return [(case, row) for case in cases for row in case["rows"] or [case] if "precision" in row or row is case]


def print_summary(cases: list[Record]) -> None:
    print("\nTime per back-to-back call, and the best peer's time over ours; then the same for single calls.")
    ratios: dict[str, list[float]] = {}
    for case, row in our_rows(cases):
        print(format_row(case, row))
        if "ratio" in row:
            ratios.setdefault(row["precision"], []).append(row["ratio"])
    for precision, values in ratios.items():
        mean = math.prod(values) ** (1 / len(values))
        print(f"{precision}: geometric mean {mean:.2f}x, worst {min(values):.2f}x, over {len(values)} checked rows")
