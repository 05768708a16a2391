"""Find objects with a YOLOX model, and draw their boxes on the photo."""

import argparse
import sys
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageOps

import tensorkiln as tk

YOLOX = tk.ImageInput("bgr", resize="letterbox", pad=114, scale=1)
STRIDES = (8, 16, 32)
OVERLAP = 0.45
COLOUR = "#00e676"


def detections(rows: np.ndarray, height: int, width: int, threshold: float) -> tuple[np.ndarray, ...]:
    """Boxes in the model's pixels, scores and classes. YOLOX has one row for each cell of three grids."""
    cells = np.array([(x, y, s) for s in STRIDES for y in range(height // s) for x in range(width // s)])
    sizes = np.exp(rows[:, 2:4]) * cells[:, 2:]
    corners = (rows[:, :2] + cells[:, :2]) * cells[:, 2:] - sizes / 2
    scores, classes = rows[:, 4] * rows[:, 5:].max(1), rows[:, 5:].argmax(1)
    kept = list(cv2.dnn.NMSBoxesBatched(np.hstack([corners, sizes]), scores, classes, threshold, OVERLAP))
    return np.hstack([corners, corners + sizes])[kept], scores[kept], classes[kept]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="such as yolox_nano.onnx, from YOLOX's releases")
    parser.add_argument("photo", type=Path)
    parser.add_argument("--labels", type=Path, help="the classes' names, one a line")
    parser.add_argument("--output", "-o", type=Path, default=Path("detections.jpg"))
    parser.add_argument("--threshold", type=float, default=0.4)
    parser.add_argument("--device")
    parser.add_argument("--effort", type=int, default=2)
    arguments = parser.parse_args()

    engine = tk.build(
        arguments.model, precision="fp16", device=arguments.device, effort=arguments.effort, preprocess=YOLOX
    )
    result = engine.run(arguments.photo)
    (rows,) = result.values()
    boxes, scores, classes = detections(rows[0], *engine.inputs[0].shape[2:], arguments.threshold)
    boxes = result.transforms[0].boxes_to_source(boxes).round().astype(int).tolist()

    labels = arguments.labels.read_text(encoding="utf-8-sig").splitlines() if arguments.labels else None
    photo = ImageOps.exif_transpose(Image.open(arguments.photo)).convert("RGB")
    pen, size = ImageDraw.Draw(photo), max(min(photo.size) // 24, 10)
    for box, score, number in zip(boxes, scores, classes, strict=True):
        text = f"{labels[number] if labels else number} {score:.2f}"
        print(text, *box)
        pen.rectangle(box, outline=COLOUR, width=size // 6)
        corner = box[0] + size // 3, box[1] + size // 6
        pen.text(corner, text, COLOUR, font_size=size, stroke_width=size // 10, stroke_fill="black")
    photo.save(arguments.output)


if __name__ == "__main__":
    try:
        main()
    except (tk.Error, OSError) as error:
        sys.exit(f"error: {error}")
