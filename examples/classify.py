"""Label photos with an ImageNet classifier that was trained as torchvision's are."""

import argparse
import sys
from pathlib import Path

import numpy as np

import tensorkiln as tk

IMAGENET = tk.ImageInput(
    "rgb", resize="crop", crop_fraction=224 / 256, antialias=True, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an ONNX file with one output, the logits")
    parser.add_argument("labels", type=Path, help="the classes' names, one a line")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device")
    arguments = parser.parse_args()

    labels = arguments.labels.read_text(encoding="utf-8-sig").splitlines()
    photos = tk.image_files(arguments.folder)
    with tk.build(arguments.model, precision="fp16", device=arguments.device, preprocess=IMAGENET) as engine:
        for photo, result in zip(photos, engine.map(photos, on_error="return"), strict=True):
            if isinstance(result, tk.Error):
                print(result, file=sys.stderr)
                continue
            (logits,) = result.values()
            powers = np.exp(logits.astype(np.float32).ravel() - logits.max())
            print(f"{powers.max() / powers.sum():6.1%}  {labels[powers.argmax()]:30}  {photo}")


if __name__ == "__main__":
    try:
        main()
    except (tk.Error, OSError) as error:
        sys.exit(f"error: {error}")
