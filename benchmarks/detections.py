"""How many of a YOLOX model's FP32 detections are left in 8 bits: `python -m benchmarks.detections`.

A detection is kept if the 8-bit engine has one of its class that overlaps it by half.
"""

import argparse
import json
from pathlib import Path

import numpy as np

import tensorkiln as tk
from benchmarks.accuracy import DATA, photos

SCORE = 0.3
# A detection just above the threshold crosses it at the slightest change, so it is looked for a little below.
SCORE_MARGIN = 0.05
SUPPRESSING_OVERLAP = 0.45
MATCHING_OVERLAP = 0.5
STRIDES = (8, 16, 32)
IMAGES = tk.ImageInput("bgr", pad=114, scale=1)


def overlaps(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Intersection over union, and 0 between classes. A row is left, top, right, bottom, score and class."""
    shared = (np.minimum(box[2:4], others[:, 2:4]) - np.maximum(box[:2], others[:, :2])).clip(0).prod(1)
    areas = (box[2:4] - box[:2]).prod() + (others[:, 2:4] - others[:, :2]).prod(1)
    return shared / (areas - shared) * (others[:, 5] == box[5])


def decoded(rows: np.ndarray, side: int) -> np.ndarray:
    cells = np.array([(x, y, s) for s in STRIDES for y in range(side // s) for x in range(side // s)])
    centres, sizes = (rows[:, :2] + cells[:, :2]) * cells[:, 2:], np.exp(rows[:, 2:4]) * cells[:, 2:]
    scores = rows[:, 4] * rows[:, 5:].max(1)
    boxes = np.column_stack([centres - sizes / 2, centres + sizes / 2, scores, rows[:, 5:].argmax(1)])
    boxes = boxes[scores > SCORE - SCORE_MARGIN]
    boxes, kept = boxes[np.argsort(-boxes[:, 4])], []
    while len(boxes):
        kept.append(boxes[0])
        boxes = boxes[1:][overlaps(boxes[0], boxes[1:]) < SUPPRESSING_OVERLAP]
    return np.array(kept).reshape(-1, 6)


def detect(engine: tk.Engine, paths: list[Path]) -> list[np.ndarray]:
    side, name = int(engine.inputs[0].shape[-1]), engine.outputs[0].name
    return [decoded(engine.run(path)[name][0], side) for path in paths]


def kept_share(expected: list[np.ndarray], actual: list[np.ndarray], least_score: float) -> float:
    found = [
        (overlaps(box, ours[ours[:, 4] > least_score]) >= MATCHING_OVERLAP).any()
        for theirs, ours in zip(expected, actual, strict=True)
        for box in theirs[theirs[:, 4] > SCORE]
    ]
    return float(np.mean(found))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.detections", description=__doc__)
    parser.add_argument("--model", type=Path, default=DATA / "onnx" / "yolox_nano.onnx")
    parser.add_argument("--photos", type=Path, default=DATA / "images" / "imagenet")
    parser.add_argument("--precision", choices=("int8", "fp8"), default="int8")
    parser.add_argument("--placed-for", choices=("cuda", "cpu"), default="cuda", help="whose Q/DQ graph to score")
    parser.add_argument("--device", default="cpu", help="where to score it")
    options = parser.parse_args()
    calibration, scored, _ = photos(options.photos)
    common = {"precision": options.precision, "preprocess": IMAGES}
    network = tk.quantize(options.model, calibration, device=options.placed_for, **common)
    expected = detect(tk.build(options.model, precision="fp32", device=options.device, preprocess=IMAGES), scored)
    actual = detect(tk.build(network, device=options.device, **common), scored)
    result = {
        "fp32_detections": sum(int((boxes[:, 4] > SCORE).sum()) for boxes in expected),
        "detections": sum(int((boxes[:, 4] > SCORE).sum()) for boxes in actual),
        "kept": kept_share(expected, actual, SCORE - SCORE_MARGIN),
        "kept_without_margin": kept_share(expected, actual, SCORE),
        **{key: (network.quantization or {})[key] for key in ("share", "errors", "moved")},
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
