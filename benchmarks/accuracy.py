"""Top-1 in 8 bits against FP32, with published weights and default settings: `python -m benchmarks.accuracy`.

Every fifth photo calibrates, and the others are scored. The folder of photos has a labels.csv of file and class.
"""

import argparse
import csv
import json
import os
import time
from pathlib import Path
from typing import Any

import numpy as np

import tensorkiln as tk
from benchmarks.pretrained import CLASSIFIERS, export

DATA = Path(os.environ.get("TENSORKILN_DATA", "../shared/data"))
BATCH = 8
CALIBRATE_ONE_IN = 5


def photos(folder: Path) -> tuple[list[Path], list[Path], np.ndarray]:
    """Those to calibrate on, those to score, and the classes of the latter."""
    with (folder / "labels.csv").open(newline="") as file:
        rows = [(folder / name, int(label)) for name, label in list(csv.reader(file))[1:]]
    scored = [row for number, row in enumerate(rows) if number % CALIBRATE_ONE_IN]
    return (
        [path for path, _ in rows[::CALIBRATE_ONE_IN]],
        [path for path, _ in scored],
        np.array([n for _, n in scored]),
    )


def options_for(name: str) -> dict[str, Any]:
    mean, std = CLASSIFIERS[name].mean, CLASSIFIERS[name].std
    images = tk.ImageInput("rgb", resize="crop", crop_fraction=0.875, antialias=True, mean=mean, std=std)
    return {"preprocess": images, "shapes": {"batch": tk.Range(1, BATCH, BATCH)}}


def exported(name: str, folder: Path) -> Path:
    path = folder / f"{name}.onnx"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        export(name, path)
    return path


def logits(engine: tk.Engine, paths: list[Path]) -> np.ndarray:
    with engine:
        return np.concatenate([engine.run(paths[i : i + BATCH])["logits"] for i in range(0, len(paths), BATCH)])


def fp32_logits(name: str, model: Path, paths: list[Path], device: str) -> np.ndarray:
    """Kept beside the model, since they are the larger part of the work."""
    kept = model.with_suffix(f".{len(paths)}.npy")
    if not kept.exists() or kept.stat().st_mtime < model.stat().st_mtime:
        np.save(
            kept, logits(tk.build(model, precision="fp32", device=device, cache_dir=None, **options_for(name)), paths)
        )
    return np.load(kept)


def score(name: str, options: argparse.Namespace) -> dict[str, Any]:
    calibration, scored, labels = photos(options.photos)
    model = exported(name, options.models_dir)
    expected = fp32_logits(name, model, scored, options.device).argmax(1)
    started = time.perf_counter()
    network = tk.quantize(
        model, calibration, precision=options.precision, device=options.placed_for, **options_for(name)
    )
    seconds = time.perf_counter() - started
    engine = tk.build(network, precision=options.precision, device=options.device, **options_for(name))
    actual = logits(engine, scored).argmax(1)
    report = network.quantization or {}
    return {
        "model": name,
        "precision": options.precision,
        "placed_for": options.placed_for,
        "device": options.device,
        "fp32_top1": 100 * float(np.mean(expected == labels)),
        "top1": 100 * float(np.mean(actual == labels)),
        "same_answer": 100 * float(np.mean(actual == expected)),
        "quantize_seconds": round(seconds, 1),
        **{key: report[key] for key in ("share", "errors", "moved")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("models", nargs="*", default=list(CLASSIFIERS), help=", ".join(CLASSIFIERS))
    parser.add_argument("--photos", type=Path, default=DATA / "images" / "imagenet")
    parser.add_argument("--models-dir", type=Path, default=Path("build/pretrained"), help="missing ones need PyTorch")
    parser.add_argument("--precision", choices=("int8", "fp8"), default="int8")
    parser.add_argument("--placed-for", choices=("cuda", "cpu"), default="cuda", help="whose Q/DQ graph to score")
    parser.add_argument("--device", default="cpu", help="where to score it")
    options = parser.parse_args()
    for name in options.models:
        print(json.dumps(score(name, options)), flush=True)


if __name__ == "__main__":
    main()
