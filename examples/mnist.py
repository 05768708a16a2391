"""Read a handwritten digit with a Caffe model, with the mean image subtracted inside the network.

The folder holds mnist.prototxt, mnist.caffemodel, mnist_mean.binaryproto and 0.pgm to 9.pgm, as TensorRT's sample
data does.
"""

import argparse
import random
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import tensorkiln as tk

DARK_TO_LIGHT = "@%#*+=-:. "
BAR_WIDTH = 40


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--digit", type=int, choices=range(10), default=random.randrange(10))
    parser.add_argument("--precision", choices=["fp32", "fp16", "int8"], default="fp32")
    parser.add_argument("--device")
    arguments = parser.parse_args()
    folder = arguments.folder

    digits = np.float32([Image.open(folder / f"{digit}.pgm").convert("L") for digit in range(10)])
    pixels = digits[arguments.digit]
    for row in pixels:
        print("".join(DARK_TO_LIGHT[int(value) * len(DARK_TO_LIGHT) // 256] for value in row))

    network = tk.from_caffe(folder / "mnist.prototxt", folder / "mnist.caffemodel", folder / "mnist_mean.binaryproto")
    calibration = digits[:, None] if arguments.precision == "int8" else None
    with tk.build(network, precision=arguments.precision, device=arguments.device, calibration=calibration) as engine:
        probabilities = engine.run(pixels[None, None])["prob"][0]

    for digit, probability in enumerate(probabilities):
        print(f"{digit} {probability:6.1%} {'#' * round(probability * BAR_WIDTH)}")
    print(f"It is a {probabilities.argmax()}.")


if __name__ == "__main__":
    try:
        main()
    except (tk.Error, OSError) as error:
        sys.exit(f"error: {error}")
