"""`tensorkiln build` and `tensorkiln inspect`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated, Any

import typer

import tensorkiln as tk
from tensorkiln.cli.commands import Json
from tensorkiln.cli.display import bytes_text, nodes_text, print_json, print_table, shape_text
from tensorkiln.cli.models import BuildFlags, Model, ModelOrEngine, is_engine

Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", metavar="FILE", help="Default: the model's name with .engine, in this folder."),
]
Arch = Annotated[str | None, typer.Option(metavar="sm_NN", help="Build for this kind of GPU, without one.")]


def build(model: Model, *, output: Output = None, arch: Arch = None, flags: BuildFlags, as_json: Json = False) -> None:
    """Compile a model into an engine file."""
    output = output or Path(f"{model.stem}.engine")
    if not output.parent.is_dir():
        raise tk.EngineFileError(f"The engine can't be saved as '{output}': there is no folder '{output.parent}'.")
    if output.is_dir():
        raise tk.EngineFileError(f"The engine can't be saved as '{output}': that is a folder.")
    if output.is_file() and output.stat().st_size and not is_engine(output):
        raise tk.EngineFileError(f"'{output}' exists and is no engine, so it is not overwritten.")
    started = time.perf_counter()
    with flags.build(model, arch) as engine:
        engine.save(output)
        report = {"file": str(output), "seconds": time.perf_counter() - started, **engine.inspect()}
    if as_json:
        print_json(report)
    else:
        print(f"Wrote {output} ({bytes_text(output.stat().st_size)}) in {report['seconds']:.1f} s.")
        _print_summary(report)


def inspect(model: ModelOrEngine, *, arch: Arch = None, flags: BuildFlags, as_json: Json = False) -> None:
    """Describe an engine: its inputs, outputs, memory and kernels. An engine file needs no GPU."""
    if is_engine(model) and arch is None:
        flags.refuse_for_engine(model)
        report = tk.inspect(model)
    else:
        with flags.build(model, arch) as engine:
            report = engine.inspect()
    if as_json:
        print_json(report)
        return
    _print_summary(report)
    if report["kernels"]:
        print()
        print_table(("Profile", "Kernel", "Precision", "Tactic", "Nodes"), map(_kernel_row, report["kernels"]))


def _kernel_row(kernel: dict[str, Any]) -> tuple[str, ...]:
    profile = " ".join([str(kernel["profile"]), *(f"{name}={size}" for name, size in kernel["tuned_for"].items())])
    return profile, kernel["name"], kernel["precision"], kernel["tactic"], nodes_text(kernel["nodes"])


def _print_summary(report: dict[str, Any]) -> None:
    target = report["target"]
    device = f"{target['arch']} {target['name']}".strip() if target else report["device"]
    facts = [f"{bytes_text(report['weight_bytes'])} of weights"]
    if report["device"] != "cpu":
        facts += [f"{bytes_text(report['arena_bytes'])} of activations", f"{len(report['kernels'])} kernel launches"]
    print(f"For {device}, in {report['precision']}: {', '.join(facts)}.\n")
    for name, options in report["images"].items():
        settings = " ".join(f"{key}={value}" for key, value in options.items() if value is not None)
        print(f"Input {name!r} takes images: {settings}.\n")
    if report["quantization"]:
        print(_quantization_text(report["quantization"]), end="\n\n")
    rows = (
        (side.title(), tensor["name"], tensor["dtype"], shape_text(tensor["shape"]), _ranges_text(tensor, side))
        for side in ("input", "output")
        for tensor in report[f"{side}s"]
    )
    print_table(("", "Name", "Type", "Shape", "Ranges (min:opt:max)"), rows)


def _quantization_text(found: dict[str, Any]) -> str:
    lines = ["The model came quantized."]
    if "layers" in found:
        share = "" if found["share"] is None else f", with {found['share']:.1%} of the multiplications"
        lines = [
            f"{len(found['layers'])} layers {'have weights' if found['weights_only'] else 'are'} in 8 bits{share}."
        ]
    if moved := found.get("moved"):
        lines += [f"Moved to floats for accuracy: {nodes_text(moved, most=8)}."]
    if missing := found.get("without_range"):
        lines += [f"{len(missing)} tensors have no range, and stay in floats: {nodes_text(missing)}."]
    if not found["checked"]:
        return "\n".join([*lines, "The accuracy is unchecked."])
    error, samples = max(found["errors"].values()), found["held_aside"]
    verdict = f"On {samples} samples held aside, the error is {error:.2g}; the tolerance is {found['tolerance']:g}."
    return "\n".join([*lines, verdict])


def _ranges_text(tensor: dict[str, Any], side: str) -> str:
    if side == "output" or all(isinstance(size, int) for size in tensor["shape"]):
        return ""
    return "  ".join(":".join("x".join(map(str, shape)) for shape in each.values()) for each in tensor["ranges"])
