"""Made-up images, and what OpenCV and Pillow make of them."""

import cv2
import numpy as np
from PIL import Image

import tensorkiln as tk
from tests.support import make_model

BATCH = {"N": tk.Range(1, 2, 16)}


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, 256, shape, np.uint8)


def photo(height, width, seed=0):
    """Smooth, as photos are."""
    return cv2.resize(noise(5, 7, 3, seed=seed), (width, height), interpolation=cv2.INTER_CUBIC)


def jpeg(height, width, seed=0):
    return cv2.imencode(".jpg", photo(height, width, seed))[1].tobytes()


def identity(shape="N,3,24,32", kind="float"):
    return make_model(f"g ({kind}[{shape}] x) => ({kind}[{shape}] y) {{ y = Identity(x) }}")


def levels_engine(device, shape="N,3,24,32", **options):
    """Its output is the resized image, in grey levels."""
    preprocess = tk.ImageInput(**{"model_channels": "bgr", "array_channels": "bgr", "scale": 1, **options})
    return tk.build(
        identity(shape), device=device, effort=0, preprocess=preprocess, shapes=BATCH if "N" in shape else None
    )


def expected_levels(bgr, transform, size=(24, 32), pad=0, antialias=False):
    """[channels, height, width], for an image with its channels in the model's order."""
    resized = transform.resized_width, transform.resized_height
    if antialias:
        pixels = np.asarray(Image.fromarray(bgr).resize(resized, Image.Resampling[antialias.upper()]))
    else:
        pixels = cv2.resize(bgr, resized, interpolation=cv2.INTER_LINEAR)
    pixels = pixels.reshape(*resized[::-1], -1)[max(-transform.top, 0) :, max(-transform.left, 0) :]
    canvas = np.empty((*size, pixels.shape[2]))
    canvas[...] = pad
    inside = canvas[max(transform.top, 0) :, max(transform.left, 0) :][: len(pixels), : pixels.shape[1]]
    inside[...] = pixels[: len(inside), : inside.shape[1]]
    return canvas.transpose(2, 0, 1)


def worst_difference(outputs, images, **options):
    pairs = zip(outputs["y"], images, outputs.transforms, strict=True)
    return max(np.abs(found - expected_levels(image, transform, **options)).max() for found, image, transform in pairs)
